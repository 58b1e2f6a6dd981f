"""What the sandbox and proxies that end TLS each add to a round of three sites on loopback.

Each federation runs one long job. They take turns of a few rounds, while the others' processes are
suspended, so that the machine's slow spells hit all alike.
"""

import argparse
import json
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
import psutil
import scipy.stats

import covey as cv
from covey.deploy.submitting import cancel

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from deployment import OPEN_POLICY, Deployment, free_port, until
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


def signal_all(federation, method):
    for process in (psutil.Process(each.pid) for each in federation.processes.values()):
        for each in (process, *process.children(recursive=True)):
            method(each)


def turn(federation, id, rounds):
    """The median of the job's next whole rounds."""
    path = federation.run_folder(id) / "history.jsonl"

    def lines():
        return path.read_text().split("\n")[:-1] if path.exists() else []

    start = len(lines()) + 1  # after the round that was suspended
    signal_all(federation, psutil.Process.resume)
    until(lambda: len(lines()) >= start + rounds, pause=0.05)
    signal_all(federation, psutil.Process.suspend)
    records = list(map(json.loads, lines()[start:]))
    assert all(record["masked"] for record in records)
    return statistics.median(record["seconds"] for record in records)


def added(times, base):
    """The mean ratio of paired turns, with its 95% interval."""
    ratios = np.log(times) - np.log(base)
    low, high = np.expm1(scipy.stats.ttest_1samp(ratios, 0).confidence_interval())
    return f"{np.expm1(ratios.mean()):+.0%} ({low:+.0%} to {high:+.0%})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=16)
    turns = parser.parse_args().turns
    workloads = {"an MLP on 15,000 rows a site": (200, 15_000, 3), "next to no work": (2, 32, 8)}
    with ExitStack() as stack:
        sizes = [rows for _, rows, _ in workloads.values()]
        federations = {way: started(stack, way, sizes) for way in WAYS}
        print(f"| a masked round | {' | '.join(WAYS)} |\n{'| --- ' * (1 + len(WAYS))}|")
        for name, (hidden, rows, rounds) in workloads.items():
            ids = {}
            for way, federation in federations.items():
                ids[way] = federation.submit(job(hidden, rows, 10_000))
                turn(federation, ids[way], rounds)
                stack.callback(signal_all, federation, psutil.Process.resume)
            times = [[turn(federations[w], ids[w], rounds) for w in WAYS] for _ in range(turns)]
            plain, sandbox, *proxies = np.transpose(times)
            cells = [f"{1000 * np.median(plain):.0f} ms", added(sandbox, plain)]
            cells += [added(each, sandbox) for each in proxies]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
            for way, federation in federations.items():
                signal_all(federation, psutil.Process.resume)
                cancel(federation.admin, ids[way])
                federation.end_of(ids[way])


if __name__ == "__main__":
    main()
