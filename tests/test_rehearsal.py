"""A rehearsal and a simulation of one job agree."""

import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import optax
import psutil
import pytest
import safetensors.numpy
from deployment import covey, is_alive, until
from helpers import (
    ROOT,
    assert_close,
    classification,
    clients_of,
    linear_model,
    slow_except,
    without_times,
)

import covey as cv
from covey.deploy.job_files import load_job
from covey.deploy.pickled_jobs import write_job
from covey.ir.storage import identity_hash

HEAD = """
import numpy as np, optax, covey as cv
from helpers import classification, clients_of, linear_model
"""
PYTORCH = """
import torch
torch.manual_seed(0)
nn = torch.nn
module = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))
module[0].bias.requires_grad_(False)
model = cv.models.from_torch(module, nn.functional.cross_entropy, native={native})
algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), batch_size=4)
"""
CONVERTED = "a converted module with random transforms"
JOBS = {
    "fedavg in PyTorch": PYTORCH.format(native=False)
    + "job = cv.Job(algorithm, clients_of(8, 6), rounds=3, test=classification(9))",
    "installed code": PYTORCH.format(native=True)
    + """
top = {"top": lambda outputs, y: outputs.max(1)}
job = cv.Job(algorithm, clients_of(8), rounds=2, test=classification(9), metrics=top)""",
    "ragged rows and validation": """
import torch
from recipes import Items, PackedLSTM, sentence, with_lengths

torch.manual_seed(0)
module, items = PackedLSTM(), Items((sentence(50), i % 2) for i in range(40))
module.head = torch.nn.Sequential(torch.nn.Dropout(), module.head)
train, held = cv.data.iid(items, 2, collate=with_lengths).split(0.4)
model = cv.models.from_torch(module, torch.nn.functional.cross_entropy)
optimizer = lambda round: torch.optim.AdamW(module.parameters(), 0.01 / round, eps=1e-3)
algorithm = cv.algorithms.fedprox(model, optimizer, batch_size=5, max_grad_norm=1)
job = cv.Job(algorithm, train, 3, validation=held, test=items, score_every=2, best="validation_auc")
""",
    CONVERTED: PYTORCH.format(native=None)
    + """
class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + torch.randn(5), y

dataset = Noisy(*map(torch.from_numpy, classification(16)))
job = cv.Job(algorithm, cv.data.iid(dataset, 1), rounds=2).for_sites()""",
    "a function with a state": """
def train(weights, data, client, state):
    state["seen"] = [*state.get("seen", []), client]
    return weights + len("".join(state["seen"])), {"loss": len(state["seen"])}

clients = cv.data.from_clients({"north": np.ones(5), "up": np.ones(7)})
job = cv.Job(cv.algorithms.fedavg(cv.models.from_python(np.zeros(2), train)), clients, 3)""",
    "random transforms": """
import torch

class Noisy(torch.utils.data.TensorDataset):
    def __getitem__(self, i):
        x, y = super().__getitem__(i)
        return x + torch.randn(5), y

dataset = Noisy(*map(torch.from_numpy, classification(24)))
train, test = cv.data.iid(dataset, 2).split(0.25)
algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1), batch_size=4, epochs=2)
job = cv.Job(algorithm, train, rounds=3, test=test)""",
    "aggregators": """
from covey import aggregators as a

class Halves(a.Codec):
    def encode(self, vector, shared, own):
        return {"halves": vector.astype("float16")}

    def decode(self, message, size, shared):
        return message["halves"]

def one_round(state, rows):
    update = cv.sequence_sum(rows) - a.quantize(8).broadcast(state.w)
    sparse = a.chain(a.top_k(0.3), a.quantize(4, rotate=True), a.adaptive_clip())(update)
    robust = a.chain(a.clip(2), a.sparsify(0.5), Halves(), a.median())(update)
    return {"w": state.w + sparse + robust + a.chain(a.mindspore())(update)}, {}

clients = cv.data.iid(classification(3, features=50)[0], 3)
job = cv.Job(cv.Algorithm(one_round, {"w": np.zeros(50, "float32")}), clients, rounds=3)""",
    "two exchanges": """
def one_round(state, rows):
    total = cv.sequence_sum(rows)
    wanted = cv.select(state, cv.map(lambda t: t.astype("int32")[None] % 4, total))
    gap = total - cv.broadcast(cv.mean(total)) + cv.map(lambda w: w[0], wanted)
    noise = cv.map(lambda key: (key[0] % 7).astype("int32"), cv.key(cv.CLIENTS))
    return state + cv.mean(gap * gap), {"draws": cv.sum(noise)}

clients = cv.data.from_clients({"St. Mary's": np.float32([1, 2]), "../b": np.float32([6])})
job = cv.Job(cv.Algorithm(one_round, np.arange(4, dtype="float32")), clients, rounds=3)""",
}
COUNTING = "job = cv.Job(cv.Algorithm(lambda s, r: (s + 1, {{}}), 0), {}, {})"
SCAFFOLD = """
algorithm = cv.algorithms.scaffold(linear_model(), optax.sgd(0.1), batch_size=4)
train = cv.data.at_sites("scans", like=clients_of(8, 0, 4))
job = cv.Job(algorithm, train, rounds={rounds}, cohort=2, test=clients_of(4, 4))
"""


def written(tmp_path, text):
    for name in ("helpers.py", "recipes.py"):
        shutil.copy(ROOT / "tests" / name, tmp_path)
    (tmp_path / "job.py").write_text(HEAD + text)
    return tmp_path / "job.py"


def assert_agree(file, folder):
    simulated = folder.with_name("simulated")
    expected, found = cv.simulate(load_job(file), simulated), cv.open_run(folder)
    assert_close(without_times(found.history), without_times(expected.history))
    assert_close(found.state, cv.open_run(simulated).state)
    for path in simulated.glob("*.safetensors"):
        ours, theirs = (safetensors.numpy.load_file(f / path.name) for f in (folder, simulated))
        assert {n: x.dtype for n, x in ours.items()} == {n: x.dtype for n, x in theirs.items()}
        assert_close(ours, theirs)
    names = [{path.name for path in each.iterdir()} for each in (folder, simulated)]
    assert names[0] == names[1] - {"states-1.log"} | {"rehearsal"}  # sites keep their own states


@pytest.mark.parametrize(
    "name", slow_except(JOBS, {"fedavg in PyTorch", "a function with a state", "two exchanges"})
)
def test_a_rehearsal_agrees_with_the_simulation(name, tmp_path):
    before = set(psutil.Process().children())
    code, out = covey("rehearse", file := written(tmp_path, JOBS[name]), "--out", tmp_path / "run")
    assert set(psutil.Process().children()) <= before
    assert (code, "Finished at round" in out) == (0, True), out
    assert_agree(file, tmp_path / "run")


def defined(text):
    """A job as a notebook has it, with no file."""
    exec(compile(HEAD + text, "cell", "exec"), names := {"__name__": "__main__"})
    return names["job"], names


FROM_A_NOTEBOOK = """
import torch
torch.manual_seed(0)
module = torch.nn.Linear(5, 3)

def train(weights, data):
    return {name: x + 1 + data[0].mean() for name, x in weights.items()}, {}

def predict(weights, x):
    return torch.func.functional_call(module, weights, x)

scoring = {"predict": predict, "loss": lambda out, y: (out.mean() - 2).abs(), "metrics": ()}
model = cv.models.from_python(module.state_dict(), train, **scoring)
job = cv.Job(cv.algorithms.fedavg(model), clients_of(12), 4, validation=classification(9))
"""


@pytest.mark.parametrize("name", slow_except([*JOBS, "scored in Python"], {"scored in Python"}))
def test_a_job_with_no_file_is_rehearsed_to_the_weights_of_its_simulation(name):
    (job, names), seen = defined(JOBS.get(name, FROM_A_NOTEBOOK)), []
    run, expected = cv.rehearse(job, on_round=seen.append), cv.simulate(job)
    assert seen == run.history
    assert_close(without_times(run.history), without_times(expected.history))
    assert run.best_round == expected.best_round
    for found, wanted in (run.weights, expected.weights), (run.best_weights, expected.best_weights):
        assert jax.tree.map(type, found) == jax.tree.map(type, wanted)
        assert_close(found, wanted)
        if "module" in names:
            names["module"].load_state_dict(found)


def test_a_converted_module_with_random_transforms_is_copied_whole(tmp_path):
    job, _ = defined(JOBS[CONVERTED])
    write_job(job, tmp_path / "job.py")
    copy = load_job(tmp_path / "job.py")
    assert identity_hash(copy.plan.program) == identity_hash(job.plan.program)
    assert_close(copy.clients[0], job.clients[0])


def test_python_that_cannot_be_copied_asks_for_a_file(tmp_path):
    text = FROM_A_NOTEBOOK.replace("return {name", "return log and {name")
    job, names = defined("log = (line for line in [])" + text)
    with pytest.raises(cv.CoveyError, match=r'(?s)cannot be copied.*generator.*rehearse\("job.py'):
        cv.rehearse(job, tmp_path)
    assert not (tmp_path / "rehearsal/scratch").exists()
    with pytest.raises(cv.CoveyError, match="a job's file, not a Model"):
        cv.rehearse(names["model"])


@pytest.mark.slow
def test_scaffold_agrees_with_scores_at_sites_and_resumes_to_more_rounds(tmp_path):
    for rounds in (2, 5):
        file = written(tmp_path, SCAFFOLD.format(rounds=rounds))
        code, out = covey("rehearse", file, "--out", tmp_path / "run")
        assert code == 0, out
    assert_agree(file, tmp_path / "run")
    assert json.loads((tmp_path / "run/run.json").read_text())["job"]["place"] == "sites"
    assert (
        "place: simulation, now sites"
        in covey("rehearse", file, "--out", tmp_path / "simulated")[1]
    )
    assert "place: sites, now simulation" in covey("simulate", file, "--out", tmp_path / "run")[1]


SECURE = """
from covey.aggregators import chain, secure

def one_round(state, rows):
    value = cv.sequence_sum(rows)
    in_the_clear = cv.max(cv.value(7, cv.CLIENTS))
    return state, {"mean": chain(secure(8.0, threshold=2))(value, value), "seven": in_the_clear}

job = cv.Job(cv.Algorithm(one_round, 0), cv.data.from_clients(list(np.float32([[4], [1], [3]]))), 2)
"""
KILL_THE_FIRST_SITE = """
import os, sys

def once_it_has_shared_its_secrets(event, args, downloads=[]):
    if event == "open" and ".download." in str(args[0]):
        downloads.append(args[0])
        if len(downloads) == 3 and not os.path.exists(__file__ + ".done"):
            open(__file__ + ".done", "w").close()
            os.kill(os.getpid(), 9)

if sys.orig_argv[-2] == "site" and sys.orig_argv[-1].endswith("/0"):
    sys.addaudithook(once_it_has_shared_its_secrets)
"""


def test_a_secure_sum_is_right_though_a_site_is_killed_in_the_middle(tmp_path, monkeypatch):
    """Cases 8 and 9."""
    (tmp_path / "sitecustomize.py").write_text(KILL_THE_FIRST_SITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    code, out = covey(
        "rehearse", file := written(tmp_path, SECURE), "--out", tmp_path / "run", "--quorum", 2
    )
    assert (code, "  masked" in out) == (0, True), out
    first, second = cv.open_run(tmp_path / "run").history
    assert (first["mean"], first["reasons"]) == (10 / 4, {"interrupted: it was stopped": ["0"]})
    simulated = cv.simulate(load_job(file)).history
    assert without_times([second]) == without_times([simulated[1] | {"masked": True}])
    assert (second["mean"], "summed without masks" in covey("simulate", file)[1]) == (26 / 8, True)


PRIVATE = """
privacy = cv.algorithms.dp_sgd(1.0, sample_rate=0.5, noise_multiplier=1.0, epsilon=7, delta=1e-5)
options = {"privacy": privacy, "aggregator": cv.aggregators.secure(8.0)}
algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.5), **options)
job = cv.Job(algorithm, clients_of(200, 200), rounds=9, test=classification(200))
"""


def test_a_private_job_has_the_simulations_epsilon_and_other_noise(tmp_path):
    code, out = covey("rehearse", file := written(tmp_path, PRIVATE), "--out", tmp_path / "run")
    assert (code, "with the privacy budget spent" in out) == (0, True), out
    real, simulated = cv.open_run(tmp_path / "run"), cv.simulate(load_job(file))
    assert [r["epsilon"] for r in real.history] == [r["epsilon"] for r in simulated.history]
    assert 1e-4 < abs(real.weights["w"] - simulated.weights["w"]).max() < 0.2


def test_a_rehearsal_that_is_killed_leaves_no_process(tmp_path):
    file = written(tmp_path, COUNTING.format("clients_of(1)", 10**9))
    command = [sys.executable, "-m", "covey", "rehearse", file, "--out", tmp_path / "run"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as rehearsal:
        assert rehearsal.stdout.readline().startswith(b"round 1/")
        children = psutil.Process(rehearsal.pid).children(recursive=True)
        rehearsal.kill()
    assert len(children) == 3
    until(lambda: not any(map(is_alive, children)))


def test_what_cannot_run_here_says_why(tmp_path):
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1))
    remote = cv.data.at_sites("scans", like=classification(2))
    job = cv.Job(algorithm, remote, rounds=1, cohort=10, test=classification(4))
    assert "each client receives" in cv.explain(job)
    for attempt in (lambda: cv.simulate(job), lambda: remote[0], lambda: remote.sizes):
        with pytest.raises(cv.CoveyError, match="the rows of `scans` are at the sites"):
            attempt()
    with pytest.raises(cv.CoveyError, match="cannot split rows that are at real sites"):
        cv.data.at_sites("scans", like=clients_of(4)).split(0.5)
    with pytest.raises(cv.CoveyError, match="a different name for each"):
        cv.data.at_sites("scans", like=np.ones(2), sites=["a", "a"])

    file = written(tmp_path, COUNTING.format("cv.data.iid(np.ones(10**5), 10**5)", 1))
    assert "Rehearse with fewer clients" in covey("rehearse", file)[1]
    file = written(tmp_path, COUNTING.format("clients_of(1, 1)", 1))
    assert "cannot be met by a round of 2 sites" in covey("rehearse", file, "--quorum", 3)[1]
    assert "--deadline" in covey("rehearse", file, "--deadline", 0)[1]
