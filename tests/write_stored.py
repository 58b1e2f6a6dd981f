"""Writes a small file of every stored format: `python tests/write_stored.py tests/stored/3`.

Do that when a format gets a new version. A folder that is there already never changes. With the
further argument `pytorch`, it writes only what PyTorch's graphs and validation rows added, with
`statistics` what the statistical methods did, and with `federation` only a federation's folders.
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
import msgspec
import numpy as np
import optax
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from deployment import Deployment, covey, submission, until

import covey as cv
from covey.deploy.job_files import load_table
from covey.federation import authority, identity
from covey.federation.identity import Role
from covey.runs.folder import RunFolder
from covey.runs.progress import progress_of
from covey.simulator.questions import AtHand
from covey.tabular.pool import Rules
from covey.tabular.prediction import load_model
from covey.tabular.question import Proposal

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
TABLE_JOBS = {
    "table": 'label = "cost"\n[model]\nkind = "linear"\nl2 = 0\n',
    "logistic": 'label = "ward"\n[model]\nkind = "logistic"\n',
}
STUDY = """
study = { title = "Doses", purpose = "To count.", until = 2099-01-01, methods = ["stats"] }
data = { name = "doses" }
columns = { ward = "category", dose = "number" }
"""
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
    """Each has the rows to add, others that have a budget, and a table."""
    for name, rows in ROWS.items():
        budget = {"file": "pairs.npz", "budget": {"epsilon": 9, "delta": NOISE["delta"]}}
        data = {"rows": "rows.npy", "pairs": budget, "doses": "table.csv"}
        folder = federation.add_site(name, rows, policy, data=data)
        (folder / "table.csv").write_text(TABLE)
        np.savez(folder / "pairs.npz", x=np.float32(rows), y=np.ones(len(rows), "float32"))


def private_job():
    model = cv.models.from_jax(np.zeros(2, "float32"), lambda w, x: x @ w, optax.l2_loss)
    privacy = cv.algorithms.dp_sgd(1.0, sample_rate=0.5, **NOISE)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), steps=1, privacy=privacy)
    like = np.ones((2, 2), "float32"), np.ones(2, "float32")
    return cv.Job(algorithm, cv.data.at_sites("pairs", like, sites=list(ROWS)), 2)


def approved(federation, id):
    for name in ROWS:
        until(lambda name=name: covey("approve", federation.root / name, id)[0] == 0, pause=0.2)
    return id


def write_federation(root):
    """A finished private job, a study with one result, and a job with states, stopped midway."""
    with contextlib.ExitStack() as stack:
        for module in (authority, identity):
            stack.enter_context(mock.patch.object(module, "new_key", known_key))
        stack.enter_context(mock.patch.object(authority, "DAYS", 20 * 365))
        federation = stack.enter_context(Deployment(root))
        for name in ROWS:
            federation.enrol(name, Role.SITE, authority.DAYS)
        add_sites(federation, min_seconds_between=1, approve_from=[])
        for name in ("coordinator", *ROWS):
            federation.start(name)
        federation.finished(approved(federation, federation.submit(private_job())))
        (file := root / "study.toml").write_text(STUDY)
        id = covey("study", "propose", file, "--as", federation.admin)[1].split()[-1]
        cv.Study.connect(federation.admin, approved(federation, id)).stats()
        id = federation.submit(adding(cv.data.at_sites("rows", simulated_clients()), ROUNDS))
        approved(federation, id)
        until(lambda: federation.status(id).done >= 2)
        for process in federation.processes.values():
            process.terminate()
            process.wait()


def simulate_table(folder, name, rounds):
    (folder / "table.csv").write_text(TABLE)
    job = f'[data]\nfiles.north = "table.csv"\n{TABLE_JOBS[name]}[train]\nrounds = {rounds}\n'
    (folder / "table.toml").write_text(job)
    assert covey("simulate", folder / "table.toml", "--out", folder / name)[0] == 0


def remembering(rounds):
    """Each client adds the number of rounds that it has seen to the weight, which is best at 3."""

    def train(weights, data, state):
        state["seen"] = state.get("seen", 0) + 1
        return weights + state["seen"], {}

    rows = np.ones(2, "float32"), np.full(2, 3, "float32")
    scoring = {"predict": np.multiply, "loss": lambda outputs, y: (outputs - y) ** 2}
    model = cv.models.from_python(np.float32(0), train, metrics=[], **scoring)
    return cv.Job(cv.algorithms.fedavg(model), cv.data.iid(rows, 2), rounds, validation=rows)


GRAPH_ROWS = np.float32([[1], [2]]), np.float32([[0], [1]])


def write_pytorch():
    import torch

    module = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1))
    torch.nn.utils.vector_to_parameters(torch.tensor([0.0, 2.0, 0.0]), module.parameters())
    module[1].requires_grad_(False)
    model = cv.models.from_torch(module, torch.nn.MSELoss(), native=True)
    algorithm = cv.algorithms.fedavg(model, torch.optim.SGD(module.parameters(), 0.01))
    clients = cv.data.at_sites("pairs", cv.data.from_clients({"north": GRAPH_ROWS}))
    job = cv.Job(algorithm, clients, 2, validation=clients, test=GRAPH_ROWS, best="validation_auc")
    with Deployment(Path("keys").absolute()) as federation:
        cv.wire.dump(submission(job, federation.admin), "submission.covey")
    shutil.rmtree("keys")
    cv.simulate(remembering(3), "remembering")


def write_statistics():
    """A study's proposal, and for each statistical method a question with its stored answer."""
    from clinical import study_of, trial

    study = study_of(Path(), trial(0, (60, 80, 100)))
    asked, answer = [], study._place.answer
    study._place.answer = lambda table, question: asked.append(question) or answer(table, question)
    weights = study.glm("treated ~ ns(age, df=2) + sex", "binomial").propensity_weights()
    results = {
        "describe": study.describe(["age", "stage"], by="treated", weights=weights),
        "glm": study.glm("visits ~ age * sex + offset(log(years))", "poisson", cov_type="HC0"),
        "cox": study.cox("Surv(days, event) ~ age + strata(sex)", "breslow"),
        "mixed": study.mixed("pressure ~ age"),
        "kaplan_meier": study.kaplan_meier("Surv(days, event) ~ sex", times=[30]),
        "meta_analysis": study.meta_analysis("cost ~ age"),
    }
    stored = {n: [q, x._found] for (n, x), q in zip(results.items(), asked[1:], strict=True)}
    about = "To learn.", datetime.date(2099, 1, 1), [*results], study._table.everything()
    Path("rows.csv").rename("rows.data")
    Path("answers.json").write_bytes(msgspec.json.encode(stored))
    Path("proposal.json").write_bytes(msgspec.json.encode(Proposal(*about, Rules(3), True)))


TREES_JOB = """
data = { file = "rows.data", client = "site", label = "ill", ignore = ["stage", "cost"] }
model = { kind = "trees", max_depth = 2 }
train = { rounds = 4, folds = 2, group = "patient" }
"""


def write_trees():
    """A finished run of trees with its predictions, one that stopped midway, and a question."""
    from boosting import patients

    patients(300).to_csv("rows.data", index=False)
    (job := Path("trees.toml")).write_text(TREES_JOB)
    assert covey("simulate", job, "--out", "trees")[0] == 0
    assert covey("predict", "trees", "rows.data", "--out", "predictions.data")[0] == 0
    table, folder = load_table(job, True, print), RunFolder("midway")
    two_rounds = progress_of(lambda line: line["round"] == 2, False)
    AtHand().prepared(table, table.train(table.spec)).run(folder, two_rounds)
    question = table.score(load_model(Path("trees")), None, table.spec.train)
    Path("question.json").write_bytes(msgspec.json.encode(question))


def write_all():
    cv.wire.dump(MESSAGE, "message.covey")
    cv.federated("{float32}@CLIENTS")(lambda x: cv.mean(x * 2)).save("program.covey")
    cv.simulate(adding(simulated_clients(), 2), "run")
    cv.simulate(training(2), "training")
    for name in TABLE_JOBS:
        simulate_table(Path(), name, rounds=2)
    write_federation(Path("federation").absolute())


if __name__ == "__main__":
    out = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        writers = {
            "pytorch": write_pytorch,
            "statistics": write_statistics,
            "federation": lambda: write_federation(Path("federation").absolute()),
            "trees": write_trees,
            "all": write_all,
        }
        writers[sys.argv[2] if sys.argv[2:] else "all"]()
        shutil.copytree(".", out, ignore=shutil.ignore_patterns(*_LEFT_OUT))
