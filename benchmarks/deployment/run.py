"""Time rounds across real processes over TLS on loopback, in covey and in Flower."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from sizes import LARGE, TINY
from with_covey import measure

from covey.federation import authority

HERE = Path(__file__).resolve().parent
MIB = 2**20


def flower(args, way, floats, rounds):
    with tempfile.TemporaryDirectory() as folder:
        authority.create(Path(folder), ["127.0.0.1", "localhost"], 1)
        command = [args.isolate, args.peers, HERE / "with_flower.py", way, floats, rounds, folder]
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if not (found := re.search(r"RESULT (\S+)", done.stdout)):
            log = (Path(folder) / "log").read_text()
            sys.exit("\n".join(text[-3000:] for text in (done.stdout, done.stderr, log)))
        return float(found[1])


def speed(args):
    print("| 4 sites | covey | Flower's SuperLink | Flower's deprecated `start_server` |")
    print("| --- " * 4 + "|")
    for name, floats, quick, slow in (("1,000 weights", TINY, 100, 6), ("256 MiB", LARGE, 4, 4)):
        ours, _ = measure(floats, quick)
        peers = flower(args, "superlink", floats, slow), flower(args, "legacy", floats, quick)
        cells = " | ".join(f"{theirs * 1e3:,.0f} ms ({theirs / ours:.1f}x)" for theirs in peers)
        print(f"| {name} | {ours * 1e3:,.0f} ms | {cells} |", flush=True)


def memory(args):
    seconds, constant = measure(TINY, 100, "fedavg")
    print(f"FedAvg, 1,000 weights: {seconds * 1e3:.0f} ms a round, peak {constant / MIB:.0f} MiB")
    for work, sites, crowds in (("fedavg", 4, 0), ("move", 4, 0), ("move", 12, 1)):
        _, peak = measure(LARGE, 3, work, sites, crowds)
        beyond = f"{(peak - constant) / (4 * LARGE):.2f} times the model beyond that"
        print(f"{work}, 256 MiB, {sites} sites: peak {peak / MIB:.0f} MiB, {beyond}", flush=True)


def crowd(args):
    seconds, peak = measure(TINY, 10, sites=1000, crowds=2)
    print(
        f"1,000 light sites, all in each round: {seconds:.2f} s a round, peak {peak / MIB:.0f} MiB"
    )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", default=["speed", "memory", "crowd"])
parser.add_argument("--peers", type=os.path.abspath, help="a Python with Flower installed")
parser.add_argument(
    "--isolate",
    type=os.path.abspath,
    default=HERE.parent / "simulator" / "offline",
    help="a wrapper that leaves a command no network but loopback",
)
args = parser.parse_args()
for part in args.parts:
    {"speed": speed, "memory": memory, "crowd": crowd}[part](args)
    print()
