"""Time PyTorch modules in covey: converted beside pfl, and native beside a loop written by hand."""

import sys

from run import CORES, cell, options, times

TARGETS = {"linear": 15, "mlp": 5, "cnn": 1.8, "resnet": 1, "lstm": 1}  # times pfl
NATIVE_TARGET = 1.1  # the most that the native path may take, as a share of the loop's time


def main():
    args, commands = options(__doc__, list(TARGETS))
    commands = {name: commands[name] for name in ("pfl", "pfl processes")}
    ours = [sys.executable, "with_covey.py", "--model"]
    commands["covey"], commands["native"] = [[*ours, "pytorch"]], [[*ours, "native"]]
    commands["loop"] = [[sys.executable, "with_loop.py", "--threads", str(n)] for n in {1, CORES}]
    peers = "pfl, one process | pfl, a process a core"
    print(f"| workload | covey | {peers} | first round | native | loop | native / loop |")
    print("| --- " * 8 + "|")
    for workload in args.workloads:
        best, first = times(workload, commands, args.repeats)
        target, share = TARGETS[workload.removesuffix("-uneven")], best["native"] / best["loop"]
        cells = [
            workload,
            f"{best['covey'] * 1e3:,.0f}",
            *(cell(best[name], best["covey"], target) for name in ("pfl", "pfl processes")),
            f"{first:.1f} s",
            *(f"{best[name] * 1e3:,.0f}" for name in ("native", "loop")),
            f"{share:.2f}{', missed' * (share > NATIVE_TARGET)}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
