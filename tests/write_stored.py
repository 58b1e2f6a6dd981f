"""Writes a small file of every stored format: `python tests/write_stored.py tests/stored/2`.

Do that when a format gets a new version. A folder that is there already never changes.
"""

import contextlib
import datetime
import hashlib
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import optax
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from deployment import Deployment, covey, until

import covey as cv
from covey.federation import authority, identity
from covey.federation.identity import Role

MESSAGE = {
    "weights": np.arange(6, dtype="float32").reshape(2, 3),
    "plain": [None, True, 2**70, 0.5, "é", b"\0", (1, 2), {3: {4}}, datetime.date(2026, 1, 2)],
    "long": "x" * 4096,
}
ROWS = {"north": [[1, 2], [3, 4]], "south": [[10, 20]]}
ROUNDS = 12
NOISE = {"noise_multiplier": 2.0, "delta": 1e-5}
TABLE = "ward,dose,cost\n" + "".join(
    f"{'ab'[i % 2]},{i},{3 * i + 10 * (i % 2)}\n" for i in range(40)
)
TABLE_JOB = (
    '[data]\nfiles.north = "table.csv"\nlabel = "cost"\n[model]\nkind = "linear"\nl2 = 0\n[train]\n'
)
_LEFT_OUT = [
    *("key.pem", "request.pem", "report.html", "*lock", "exchanges", "admin"),
    *("*.npy", "*.npz", "*.toml", "*.csv", *(f"{name}.log" for name in ("coordinator", *ROWS))),
]


def adding(clients, rounds):
    """Each client adds up its rows again in every round, and the server has the total of all."""

    def one_round(total, own, rows):
        own = cv.reduce(jnp.add, own, rows)
        return cv.sum(own), own, {}

    zeros = np.zeros(2, "float32")
    return cv.Job(cv.Algorithm(one_round, zeros, client_state=zeros), clients, rounds)


def training(rounds):
    """A job whose states have an optimizer's moments, an aggregator's memory and clients' own."""
    x = np.arange(24, dtype="float32").reshape(12, 2) / 24
    model = cv.models.from_jax(
        {"w": np.zeros(2, "float32")}, lambda p, x: x @ p["w"], optax.l2_loss
    )
    aggregator = cv.aggregators.chain(cv.aggregators.adaptive_clip(), cv.aggregators.top_k(0.5))
    algorithm = cv.algorithms.fedadam(model, optax.sgd(0.1), batch_size=4, aggregator=aggregator)
    return cv.Job(algorithm, cv.data.iid((x, x.sum(1)), 3), rounds)


def simulated_clients():
    return cv.data.from_clients({name: np.float32(rows) for name, rows in ROWS.items()})


def known_key(path):
    """A key that follows from its owner's name, so that none need be kept with the files."""
    number = int.from_bytes(hashlib.sha256(path.parent.name.encode()).digest()[:31])
    key = ec.derive_private_key(number, ec.SECP256R1())
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    return key


def add_sites(federation, **policy):
    """Each has the rows to add, and others that have a budget."""
    for name, rows in ROWS.items():
        budget = {"file": "pairs.npz", "budget": {"epsilon": 9, "delta": NOISE["delta"]}}
        folder = federation.add_site(name, rows, policy, data={"rows": "rows.npy", "pairs": budget})
        np.savez(folder / "pairs.npz", x=np.float32(rows), y=np.ones(len(rows), "float32"))


def private_job():
    model = cv.models.from_jax(np.zeros(2, "float32"), lambda w, x: x @ w, optax.l2_loss)
    privacy = cv.algorithms.dp_sgd(1.0, sample_rate=0.5, **NOISE)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), steps=1, privacy=privacy)
    like = np.ones((2, 2), "float32"), np.ones(2, "float32")
    return cv.Job(algorithm, cv.data.at_sites("pairs", like, sites=list(ROWS)), 2)


def write_federation(root):
    """A private job that is finished, and one with clients' states that is stopped midway."""
    with contextlib.ExitStack() as stack:
        for module in (authority, identity):
            stack.enter_context(mock.patch.object(module, "new_key", known_key))
        stack.enter_context(mock.patch.object(authority, "DAYS", 20 * 365))
        federation = stack.enter_context(Deployment(root))
        for name in ROWS:
            federation.enrol(name, Role.SITE, authority.DAYS)
        add_sites(federation, min_seconds_between=1)
        for name in ("coordinator", *ROWS):
            federation.start(name)
        federation.finished(federation.submit(private_job()))
        id = federation.submit(adding(cv.data.at_sites("rows", simulated_clients()), ROUNDS))
        until(lambda: federation.status(id).done >= 2)
        for process in federation.processes.values():
            process.terminate()
            process.wait()


def write_all():
    cv.wire.dump(MESSAGE, "message.covey")
    cv.federated("{float32}@CLIENTS")(lambda x: cv.mean(x * 2)).save("program.covey")
    cv.simulate(adding(simulated_clients(), 2), "run")
    cv.simulate(training(2), "training")
    Path("table.csv").write_text(TABLE)
    Path("table.toml").write_text(TABLE_JOB + "rounds = 2\n")
    assert covey("simulate", "table.toml", "--out", "table")[0] == 0
    write_federation(Path("federation").absolute())


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_all()
        shutil.copytree(".", out, ignore=shutil.ignore_patterns(*_LEFT_OUT))
