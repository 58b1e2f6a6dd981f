"""A round trip of 256 MiB of weights in covey, FOBS, Flower and safetensors, each in a new process.

Usage: wire.py PYTHON, where PYTHON has the peers installed. It reads memory as Linux reports it.
"""

import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MIB = 2**20


def one_copy():
    return lambda weights: {name: array.copy() for name, array in weights.items()}


def covey():
    from covey import wire

    return lambda weights: wire.loads(wire.dumps(weights))


def covey_file():
    from covey import wire

    def round_trip(weights):
        with tempfile.TemporaryDirectory() as folder:
            wire.dump(weights, Path(folder, "weights"))
            return wire.load(Path(folder, "weights"))

    return round_trip


def fobs():
    from nvflare.app_common.decomposers.numpy_decomposers import NumpyArrayDecomposer
    from nvflare.fuel.utils import fobs

    fobs.register(NumpyArrayDecomposer)
    return lambda weights: fobs.loads(fobs.dumps(weights))


def flower():
    from flwr.app import Array, ArrayRecord
    from flwr.common.serde import array_record_from_proto, array_record_to_proto

    def round_trip(weights):
        proto = array_record_to_proto(ArrayRecord({k: Array(v) for k, v in weights.items()}))
        record = array_record_from_proto(type(proto).FromString(proto.SerializeToString()))
        return {name: array.numpy() for name, array in record.items()}

    return round_trip


def safetensors():
    from safetensors.numpy import load, save

    return lambda weights: load(save(weights))


WAYS = {
    "one copy": one_copy,
    "covey": covey,
    "covey, through a file": covey_file,
    "FOBS": fobs,
    "Flower": flower,
    "safetensors": safetensors,
}


def memory(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(way):
    round_trip = WAYS[way]()
    rng = np.random.default_rng(0)
    weights = {f"layer{i}": rng.random((1024, 1024), np.float32) for i in range(64)}
    before, seconds = memory("VmRSS"), []
    for _ in range(7):
        result = None
        start = time.perf_counter()
        result = round_trip(weights)
        seconds.append(time.perf_counter() - start)
    extra = memory("VmHWM") - before
    if any(not np.array_equal(result[name], array) for name, array in weights.items()):
        sys.exit(f"{way} changed the weights")
    print(json.dumps([statistics.median(seconds), extra / MIB]))


def main(peers):
    results = {}
    for way in WAYS:
        python = peers if way in ("FOBS", "Flower") else sys.executable
        results[way] = json.loads(subprocess.check_output([python, __file__, "--measure", way]))
    print("| way | milliseconds | times one copy | times covey | peak extra MiB |")
    print("| --- " * 5 + "|")
    for way, (seconds, extra) in results.items():
        ratios = (f"{seconds / results[base][0]:.2f}" for base in ("one copy", "covey"))
        print(f"| {way} | {seconds * 1e3:,.0f} | {' | '.join(ratios)} | {extra:,.0f} |")


if __name__ == "__main__":
    measure(sys.argv[2]) if sys.argv[1] == "--measure" else main(sys.argv[1])
