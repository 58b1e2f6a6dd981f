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
    compress,
    faults,
    median,
    mindspore,
    multi_krum,
    quantize,
    sparsify,
    top_k,
)

# Each is a line in the plot.
CODECS = {
    "compress": {"compress()": compress(), "compress(150)": compress(150)},
    "mindspore": {f"mindspore({rate})": mindspore(rate) for rate in (0.4, 0.08)},
    "quantize": {"quantize(2)": quantize(2)},
    "sparsify": {"sparsify(0.1)": sparsify(0.1)},
    "top_k": {"top_k(0.012)": top_k(0.012)},
}
ROBUST = {
    "mean()": None,
    "adaptive_clip(quantile=0.5)": adaptive_clip(quantile=0.5),
    "median()": median(),
    "multi_krum(3)": multi_krum(3),
}


def measure(**options):
    """Accuracy in percent for each seed, and the bytes of one upload."""
    histories = [cv.simulate(job(seed, **options)).history for seed in range(args.seeds)]
    accuracy = [100 * np.mean([r["test_accuracy"] or 0 for r in h[-10:]]) for h in histories]
    first = histories[0][0]
    return accuracy, first["bytes_up"] / first["clients"]


def shown(accuracy):
    return f"{np.mean(accuracy):.2f} ({min(accuracy):.1f} to {max(accuracy):.1f})"


def codecs():
    print("| aggregator | bytes up | times fewer | accuracy (range) |\n" + "| --- " * 4 + "|")
    plain, whole = measure()
    print(f"| none | {whole:,.0f} | 1 | {shown(plain)} |", flush=True)
    lines = {"uncompressed": [(whole, np.mean(plain))]}
    for family, steps in CODECS.items():
        for name, step in steps.items():
            accuracy, up = measure(aggregator=step)
            print(f"| `{name}` | {up:,.0f} | {whole / up:.1f} | {shown(accuracy)} |", flush=True)
            lines.setdefault(family, []).append((up, np.mean(accuracy)))
    if args.plot:
        plot(lines)


def plot(lines):
    import matplotlib.pyplot as plt

    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "covey"}
    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    axes.axhline(lines["uncompressed"][0][1], color="gray", linewidth=0.7)
    for (name, points), marker in zip(lines.items(), "s*o^vD", strict=True):
        axes.plot(
            *np.transpose(points), marker=marker, markersize=6 + 8 * (marker == "*"), label=name
        )
    axes.set(xscale="log", xlabel="bytes of one upload", ylabel="test accuracy (%)")
    axes.legend()
    figure.savefig(args.plot, metadata={"Date": None})


def small():
    print("\n| aggregator | LeNet's accuracy (range) |\n| --- | --- |")
    for name, step in ({"none": None} | CODECS["compress"]).items():
        accuracy, _ = measure(aggregator=step, small=True)
        print(f"| `{name}` | {shown(accuracy)} |", flush=True)


def robust():
    print("\n| aggregator | accuracy (range) when a fifth lie |\n| --- | --- |")
    for name, step in ROBUST.items():
        accuracy, _ = measure(aggregator=step, faults=faults(0.2, "flip", scale=10))
        print(f"| `{name}` | {shown(accuracy)} |", flush=True)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["codecs", "small", "robust"])
parser.add_argument("--seeds", type=int, default=3)
parser.add_argument("--plot", help="an SVG file to write, with matplotlib")
args = parser.parse_args()
warnings.simplefilter("ignore", cv.CoveyWarning)  # a ruined run has many
for part in args.parts:
    {"codecs": codecs, "small": small, "robust": robust}[part]()
