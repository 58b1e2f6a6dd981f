"""Time the codecs on one core, MindSpore's mask, and a round with each chain beside a plain one."""

import os
import statistics
import subprocess
import sys
import time

if sys.argv[1:] == ["codecs"]:  # before XLA counts the cores
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

import jax
import numpy as np
from job import job

import covey as cv
from covey.aggregators import (
    adaptive_clip,
    compress,
    median,
    mindspore,
    multi_krum,
    quantize,
    sparsify,
    top_k,
)

CODECS = "sparsify(0.1)", "top_k(0.01)", "quantize(8)", "quantize(2, rotate=True)"
STEPS = {
    "compress()": compress(),
    "sparsify(0.1)": sparsify(0.1),
    "top_k(0.01)": top_k(0.01),
    "quantize(8)": quantize(8),
    "quantize(2, rotate=True)": quantize(2, rotate=True),
    "mindspore(0.4)": mindspore(0.4),
    "adaptive_clip()": adaptive_clip(),
    "median()": median(),
    "multi_krum(2)": multi_krum(2),
}


def seconds(function, *args):
    """The median of eleven calls, after one that compiles."""
    ends = [(jax.block_until_ready(function(*args)), time.perf_counter())[1] for _ in range(12)]
    return statistics.median(np.diff(ends))


def codecs():
    print("| millions of parameters a second | encode | decode | both | both, of 10 million |")
    print("| --- " * 5 + "|")
    key = jax.random.PRNGKey(0)
    for name in CODECS:
        rates = []
        for size in (199_210, 10**7):
            codec, vector = STEPS[name], jax.random.normal(key, (size,))
            with jax.enable_x64(True):
                encode, decode = jax.jit(codec.encode), jax.jit(codec.decode, static_argnums=1)
                message = encode(vector, key, key)
                times = seconds(encode, vector, key, key), seconds(decode, message, size, key)
            rates += [size / each / 1e6 for each in (*times, sum(times))]
        print(f"| `{name}` |", *(f"{rate:,.0f} |" for rate in (*rates[:3], rates[-1])), flush=True)
    start, mask = time.perf_counter(), cv.compression.mindspore.mask
    mask(1, 0.4, 10**7)
    first, later = time.perf_counter() - start, seconds(mask, 2, 0.4, 10**7)
    print(f"\nMindSpore's mask of 10 million: {first:.2f} s, and {later:.2f} s once compiled\n")


def rounds():
    def one(**options):
        history = cv.simulate(job(0, rounds=16, test=False, **options)).history
        return statistics.median(record["seconds"] for record in history[1:])

    print("| aggregator | round | plain round | ratio |\n| --- | --- | --- | --- |")
    for name, step in STEPS.items():
        ours, plain = one(aggregator=step), one()
        cells = f"{ours * 1e3:.0f} ms | {plain * 1e3:.0f} ms | {ours / plain:.2f}"
        print(f"| `{name}` | {cells} |", flush=True)


def memory():
    """The peak that a combiner adds for 40 clients with 2 million weights."""
    peaks = {}
    for name in ("mean()", "median()", "multi_krum(2)"):
        child = subprocess.Popen([sys.executable, __file__, "combine", name])
        peaks[name] = os.wait4(child.pid, 0)[2].ru_maxrss * 1024
        print(f"`{name}` adds {(peaks[name] - peaks['mean()']) / 3.2e8:.1f} times the updates")


def combine():
    aggregator = cv.aggregators.chain(STEPS.get(sys.argv[2], cv.aggregators.mean()))

    def one_round(state, rows):
        return aggregator(cv.broadcast(state) + cv.sequence_sum(rows)), {}

    algorithm = cv.Algorithm(one_round, np.zeros(2_000_000, "float32"))
    cv.simulate(cv.Job(algorithm, cv.data.iid(np.ones(40, "float32"), 40), 2))


if sys.argv[1:]:
    globals()[sys.argv[1]]()
else:
    subprocess.run([sys.executable, __file__, "codecs"], check=True)
    memory()
    rounds()
