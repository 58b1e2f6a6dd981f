"""What the sandbox and proxies that end TLS each add to a round of three sites on loopback.

The federations take turns, and each time is the median round of all its jobs.
"""

import argparse
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import jax.numpy as jnp
import msgspec
import numpy as np
import optax

import covey as cv

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from deployment import OPEN_POLICY, Deployment, free_port
from servers import inspecting_proxy, reverse_proxy

SITES = ["north", "south", "east"]
WAYS = ["no sandbox", "sandbox", "sandbox, behind nginx", "sandbox, one site behind mitmproxy"]


def job(hidden, rows, rounds):
    rng = np.random.default_rng(0)
    params = [
        rng.normal(0, 0.05, shape).astype("float32") for shape in ((784, hidden), (hidden, 10))
    ]
    loss = optax.softmax_cross_entropy_with_integer_labels
    model = cv.models.from_jax(params, lambda w, x: jnp.tanh(x @ w[0]) @ w[1], loss)
    like = np.zeros((2, 784), "float32"), np.zeros(2, "int32")
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), batch_size=32)
    return cv.Job(algorithm, cv.data.at_sites(f"rows{rows}", like, sites=SITES), rounds)


def started(stack, way, sizes):
    root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    federation, rng = stack.enter_context(Deployment(root)), np.random.default_rng(0)
    options, settings = ["--tunnels"], {name: {} for name in SITES}
    if "nginx" in way:
        options += ["--port", inner := free_port()]
        os.environ["SSL_CERT_FILE"] = str(
            stack.enter_context(reverse_proxy(root, federation.port, inner))
        )
    if "mitmproxy" in way:
        authority = root / "authority/certificate.pem"
        settings["east"] = stack.enter_context(inspecting_proxy(root / "proxy", authority))
    federation.start("coordinator", *options)
    for name in SITES:
        folder = federation.enrol(name)
        for rows in sizes:
            x, y = rng.random((rows, 784), "float32"), rng.integers(0, 10, rows, "int32")
            np.savez(folder / f"{rows}.npz", x=x, y=y)
        keys = {"data": {f"rows{rows}": f"{rows}.npz" for rows in sizes}, "policy": OPEN_POLICY}
        keys |= {"engine": {"sandbox": way != "no sandbox"}, **settings[name]}
        (folder / "site.toml").write_bytes(msgspec.toml.encode(keys))
        federation.start(name)
    return federation.ready()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    workloads = {"an MLP on 15,000 rows a site": (200, 15_000, 8), "next to no work": (2, 32, 20)}
    with ExitStack() as stack:
        sizes = [rows for _, rows, _ in workloads.values()]
        federations = {way: started(stack, way, sizes) for way in WAYS}
        print(f"| a masked round | {' | '.join(WAYS)} |\n{'| --- ' * (1 + len(WAYS))}|")
        for name, settings in workloads.items():
            seconds = {way: [] for way in WAYS}
            for _ in range(repeats):
                for way, federation in federations.items():
                    history = federation.finished(federation.submit(job(*settings))).history
                    assert all(line["masked"] for line in history)
                    seconds[way] += [line["seconds"] for line in history[2:]]
            times = (f"{1000 * statistics.median(each):.0f} ms" for each in seconds.values())
            print(f"| {name} | {' | '.join(times)} |", flush=True)


if __name__ == "__main__":
    main()
