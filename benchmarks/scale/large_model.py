"""`covey rehearse` with its default settings on a large model, and each process's peak memory.

Two sites each add one to every weight, and the server takes the mean. The run folder, which is made
in the working directory, needs about ten times the model's size.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path

import psutil
from safetensors import safe_open

JOB = """
import jax, numpy as np, covey as cv

def move(weights, rows):
    return cv.mean(cv.map(lambda w: jax.tree.map(lambda x: x + 1, w), cv.broadcast(weights))), {{}}

weights = [np.zeros(2**24, "float32") for _ in range({arrays})]
job = cv.Job(cv.Algorithm(move, weights), cv.data.iid(np.ones(4), 2), {rounds})
"""


def watch(rehearsal):
    """Each process's peak, by its command, and the peak of their sum. Mapped files do not count."""
    peaks, together = {}, 0
    while rehearsal.poll() is None:
        now = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [rehearsal, *rehearsal.children(recursive=True)]:
                memory, name = process.memory_info(), " ".join(process.cmdline()[2:4])
                peaks[name] = max(peaks.get(name, 0), memory.rss - memory.shared)
                now += memory.rss - memory.shared
        together = max(together, now)
        time.sleep(0.05)
    return peaks | {"all at once": together}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gib", type=float, nargs="?", default=2.5)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        job = JOB.format(arrays=round(args.gib * 16), rounds=args.rounds)
        (Path(folder) / "job.py").write_text(job)
        start = time.perf_counter()
        command = [sys.executable, "-m", "covey", "rehearse", "job.py", "--out", "run"]
        peaks = watch(rehearsal := psutil.Popen(command, cwd=folder))
        if rehearsal.returncode:
            logs = (log.read_text() for log in sorted(Path(folder).glob("run/rehearsal/**/*.log")))
            sys.exit("\n".join(["The rehearsal failed. Its logs follow.", *logs]))
        print(f"{args.gib} GiB, {args.rounds} rounds: {time.perf_counter() - start:.0f} s")
        with safe_open(Path(folder) / "run" / "model.safetensors", "numpy") as saved:
            assert all(
                (saved.get_tensor(name) == args.rounds).all() for name in saved.offset_keys()
            )
    for name, peak in peaks.items():
        print(
            f"{name:30.30} {peak / 2**30:5.1f} GiB {peak / 2**30 / args.gib:4.1f} times the model"
        )


if __name__ == "__main__":
    main()
