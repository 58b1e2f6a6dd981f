"""Accuracy against bytes for each codec, and against faulty clients for each robust step.

A figure is the mean test accuracy of the last ten of 100 rounds, over three seeds.
"""

import argparse
import warnings

import numpy as np
from job import job

import covey as cv
from covey.aggregators import (
    adaptive_clip,
    adaptive_zero,
    chain,
    compress,
    faults,
    krum,
    median,
    mindspore,
    multi_krum,
    quantize,
    sparsify,
    top_k,
    trimmed_mean,
)

# Each is a line in the plot.
CODECS = {
    "quantize": {f"quantize({bits})": quantize(bits) for bits in (8, 2, 1)},
    "sparsify": {f"sparsify({keep})": sparsify(keep) for keep in (0.3, 0.1, 0.05)},
    "top_k": {f"top_k({keep})": top_k(keep) for keep in (0.05, 0.012, 0.003)},
    "mindspore": {f"mindspore({rate})": mindspore(rate) for rate in (0.4, 0.2, 0.08)},
    "compress": {"compress()": compress()},
}
ROBUST = {
    "mean()": None,
    "chain(adaptive_zero(), adaptive_clip())": chain(adaptive_zero(), adaptive_clip()),
    "adaptive_clip(quantile=0.5)": adaptive_clip(quantile=0.5),
    "median()": median(),
    "trimmed_mean(0.3)": trimmed_mean(0.3),
    "krum(3)": krum(3),
    "multi_krum(3)": multi_krum(3),
}


def measure(**options):
    """Accuracy in percent for each seed, and the bytes of one upload and one download."""
    histories = [cv.simulate(job(seed, **options)).history for seed in range(args.seeds)]
    accuracy = [100 * np.mean([r["test_accuracy"] or 0 for r in h[-10:]]) for h in histories]
    first = histories[0][0]
    return accuracy, first["bytes_up"] / first["clients"], first["bytes_down"] / first["clients"]


def shown(accuracy):
    return f"{np.mean(accuracy):.2f} ({min(accuracy):.1f} to {max(accuracy):.1f})"


def codecs():
    print("| aggregator | bytes up | times fewer | accuracy (range) |\n" + "| --- " * 4 + "|")
    plain, whole, down = measure()
    print(f"| none | {whole:,.0f} | 1 | {shown(plain)} |", flush=True)
    lines = {"uncompressed": [(whole, np.mean(plain))]}
    for family, steps in CODECS.items():
        for name, step in steps.items():
            accuracy, up, _ = measure(aggregator=step)
            print(f"| `{name}` | {up:,.0f} | {whole / up:.1f} | {shown(accuracy)} |", flush=True)
            lines.setdefault(family, []).append((up, np.mean(accuracy)))
    accuracy, _, less = measure(aggregator=compress(), download=quantize(8))
    print(
        f"\nWith download=quantize(8) too: {down / less:.2f} times fewer down, {shown(accuracy)}\n"
    )
    if args.plot:
        plot(lines)


def plot(lines):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "covey"}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.axhline(lines["uncompressed"][0][1], color="gray", linewidth=0.7)
    for (name, points), marker in zip(lines.items(), "so^vD*", strict=True):
        axes.plot(
            *np.transpose(points), marker=marker, markersize=6 + 8 * (marker == "*"), label=name
        )
    axes.set(xscale="log", xlabel="bytes of one upload", ylabel="test accuracy (%)")
    axes.legend()
    figure.savefig(args.plot, metadata={"Date": None})


def robust():
    print("| aggregator | no faults | a fifth send -10 times their update |\n" + "| --- " * 3 + "|")
    for name, step in ROBUST.items():
        runs = (
            measure(aggregator=step, faults=f)[0] for f in (None, faults(0.2, "flip", scale=10))
        )
        print(f"| `{name}` | {' | '.join(map(shown, runs))} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["codecs", "robust"])
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--plot", help="an SVG file to write, with matplotlib")
args = parser.parse_args()
warnings.simplefilter("ignore", cv.CoveyWarning)  # a ruined run has many
for part in args.parts:
    {"codecs": codecs, "robust": robust}[part]()
