"""Jobs on a cluster of two Ray nodes, one of which is killed. Run it with no network but loopback.

It prints a line for each check that has passed.
"""

import contextlib
import os
import secrets
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import optax
import psutil
from deployment import until
from helpers import assert_same_bits, classification, clients_of, linear_model, without_times

import covey as cv

ADDRESS, FOLDER = "127.0.0.1:6390", Path(sys.argv[1])


def processes_of(node):
    roots = [
        psutil.Process(each.process.pid) for kind in node.all_processes.values() for each in kind
    ]
    return [*roots, *(child for root in roots for child in root.children(recursive=True))]


def agree(name, job, **options):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", cv.CoveyWarning)
        there = cv.simulate(job, ray=ADDRESS, **options)
        (FOLDER / "hold").unlink(missing_ok=True)
        here = cv.simulate(job, **options)
    assert not any("runs here and not on Ray" in str(warning.message) for warning in said)
    assert_same_bits(*((run.state, dict(run.client_states)) for run in (there, here)))
    assert without_times(there.history) == without_times(here.history)
    print(name, flush=True)
    return "".join(str(warning.message) for warning in said)


def own_loop(weights, data):
    if len(data[1]) == 5:
        raise KeyError("age")
    return weights + data[0].mean(0), {"loss": 0}


def in_pytorch():
    """A module that cannot be exported, with dropout, random transforms and a schedule."""
    import torch

    class Noisy(torch.utils.data.TensorDataset):
        def __getitem__(self, i):
            return self.tensors[0][i] + torch.randn(5), self.tensors[1][i]

    module = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(5, 3))
    model = cv.models.from_torch(
        module, lambda out, y: torch.nn.functional.cross_entropy(out.view(len(y), 3), y)
    )
    algorithm = cv.algorithms.fedprox(model, lambda r: torch.optim.SGD(module.parameters(), 1 / r))
    clients = cv.data.iid(Noisy(*map(torch.from_numpy, classification(90))), 9)
    return cv.Job(algorithm, clients, 2, validation=clients_of(4, 4))


def held_up(client):
    """While the file `hold` exists, a worker says where it is and waits."""
    if client and (FOLDER / "hold").exists():
        (FOLDER / f"pid {os.getpid()}").touch()
        while (FOLDER / "hold").exists():
            time.sleep(0.05)
    return classification(8, seed=client)


def kill_mid_round(second):
    pids = lambda: {int(path.name[4:]) for path in FOLDER.glob("pid *")}  # noqa: E731
    until(lambda: pids() & {process.pid for process in processes_of(second)})
    for process in processes_of(second):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    (FOLDER / "hold").unlink()


def check(second):
    model, sgd = linear_model(), optax.sgd(0.1)
    clients = clients_of(*range(23))
    scaffold = cv.algorithms.scaffold(model, sgd, batch_size=4)
    agree("states", cv.Job(scaffold, clients, 3, cohort=19, test=clients_of(4, 4)))

    secure = cv.algorithms.fedavg(model, sgd, aggregator=cv.aggregators.secure(4.0))
    agree("masking", cv.Job(secure, clients_of(8, 8, 8), 1), masking=True)

    python = cv.algorithms.fedavg(cv.models.from_python(np.zeros(5, "float32"), own_loop))
    said = agree("python", cv.Job(python, clients_of(4, 5, 6, 7), 3, buffer=2))
    assert said.count('raise KeyError("age")') == 2

    np.save(FOLDER / "x.npy", classification(900)[0])
    mapped = cv.data.iid(np.load(FOLDER / "x.npy", mmap_mode="r"), 90)
    moments = cv.analytics.algorithm(lambda rows: {"x": cv.analytics.moments(rows)})
    agree("two exchanges", cv.Job(moments, mapped, 1))

    agree("PyTorch", in_pytorch())

    job = cv.Job(scaffold, cv.data.from_function(held_up, 1000), 2, cohort=300)
    (FOLDER / "hold").touch()
    threading.Thread(target=kill_mid_round, args=[second], daemon=True).start()
    assert "a Ray worker was lost" in agree("a lost node", job)


if __name__ == "__main__":
    os.environ |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory() as scratch:  # whose path is short enough for sockets
        os.environ["RAY_TMPDIR"] = scratch
        cluster, each = Cluster(), {"num_cpus": 1, "object_store_memory": 2 * 10**8}
        try:
            cluster.add_node(**each, gcs_server_port=6390, include_dashboard=False)
            check(cluster.add_node(**each))
        finally:
            cluster.shutdown()
