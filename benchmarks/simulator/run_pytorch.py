"""Time PyTorch modules in covey, beside pfl and the best loop written by hand."""

import sys

from run import CORES, cell, options, times
from workloads import WORKLOADS

TARGETS = {"linear": 15, "mlp": 5, "cnn": 1.8, "resnet": 1.2, "lstm": 1.2}  # times pfl
LOOP_TARGET = 1.1  # the most that a round may take, as a share of the loop's time
FIRST_TARGET = 10  # the most seconds that the first round may take beyond a later one
# The others get the allocator's settings that covey chooses for itself.
MALLOC = ["env", f"MALLOC_MMAP_THRESHOLD_={2**25}", f"MALLOC_TRIM_THRESHOLD_={2**28}"]


def main():
    args, commands = options(__doc__, [*TARGETS, "resnet-augmented", "resnet-uneven"])
    peers = {n: [[*MALLOC, *each] for each in commands[n]] for n in ("pfl", "pfl processes")}
    loop = [*MALLOC, sys.executable, "with_loop.py", "--channels-last"]
    ours = {
        "covey": [[sys.executable, "with_covey.py", "--model", "pytorch"]],
        "loop": [[*loop, option, str(CORES)] for option in ("--threads", "--workers")],
    }
    print(
        "| workload | covey | pfl, one process | pfl, a process a core | best loop | first round |"
    )
    print("| --- " * 6 + "|")
    for name in args.workloads:
        workload = WORKLOADS[name]
        best, first = times(name, ours if workload.augmented else ours | peers, args.repeats)
        seconds, target = best["covey"], TARGETS[workload.model]
        share = seconds / best["loop"]
        beside_loop = f"covey takes {share:.2f}{', missed' * (share > LOOP_TARGET)}"
        cells = [
            name,
            f"{seconds * 1e3:,.0f}",
            *(cell(best[peer], seconds, target) if peer in best else "" for peer in peers),
            f"{best['loop'] * 1e3:,.0f} ({beside_loop})",
            f"{first:.1f} s{', missed' * (first - seconds > FIRST_TARGET)}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
