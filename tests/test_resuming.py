"""A resumed simulation keeps to its code and its noise, and leaves nothing of the user's behind."""

import argparse
import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import textwrap

import numpy as np
import optax
import pytest
import safetensors
import torch
from deployment import covey
from helpers import ROOT, assert_same_bits, clients_of, linear_model

import covey as cv
from covey.aggregators import chain, clip, gaussian, secure
from covey.report.runs import RunReport
from covey.runs.folder import RunFolder

JOB = """
import numpy as np, covey as cv
import neighbour

log, RATES, counts = [], [1.0], {"calls": 0}

class Config:
    scale = 1.0
    def shift(self):
        return 0.0

config = Config()

def step(weights):
    import late
    return weights + RATES[0] * config.scale * neighbour.factor() * late.FACTOR + config.shift()

def train(weights, data):
    "One step."
    log.append(len(data))
    counts["calls"] += 1
    return step(weights), {"loss": 0.0}  # a remark

def load(client):
    return np.ones(1 + client, "float32"), np.ones(1 + client, "float32")

model = cv.models.from_python(
    np.zeros(1, "float32"), train, predict=lambda w, x: w * x, loss=lambda z, y: abs(z - y)
)
def make(rounds):
    return cv.Job(
        cv.algorithms.fedavg(model), cv.data.from_function(load, 2), rounds, test=load(0),
        cohort=lambda round: ["0"], metrics={"own": lambda z, y: z + 0},
    )
job = make(3)
"""
FILES = {"job": JOB, "neighbour": "def factor(): return 1.0", "late": "FACTOR = 1.0"}


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Writes the job's files with one edit, and gives its `make` as a new process would have it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        assert sum(old in text for text in FILES.values()) == (1 if old else 3)
        for name, text in FILES.items():
            (tmp_path / f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        return __import__("job").make

    yield load
    for name in FILES:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("return step(weights)", "return 2 * step(weights)", r"train\(\)"),
        ("weights + RATES", "weights - RATES", r"step\(\)"),
        ("[1.0]", "[2.0]", "RATES"),
        ("scale = 1.0", "scale = 2.0", "Config.scale"),
        ("return 0.0", "return 1.0", r"shift\(\)"),
        ("factor(): return 1.0", "factor(): return 2.0", r"factor\(\)"),
        ("FACTOR = 1.0", "FACTOR = 2.0", "late"),
        ("w * x", "w + x", "<lambda>"),
        ("z + 0", "z + 1", "<lambda>"),
        ('round: ["0"]', 'round: ["0" if round < 3 else "1"]', "<lambda>"),
        ("return np.ones(1 + client", "return np.ones(1 + 2 * client - client", r"load\(\)"),
    ],
)
def test_an_edit_to_any_python_that_the_job_runs_is_refused(make, tmp_path, old, new, name):
    cv.simulate(make()(2), out := tmp_path / "run")
    with pytest.raises(cv.CoveyError, match=rf"Python: `{name}(.|\n)*accept_changes=True"):
        cv.simulate(make(old, new)(3), out)
    assert len(cv.open_run(out).history) == 2


def test_remarks_layout_and_what_the_run_itself_changes_are_no_edit(make, tmp_path):
    same = make()
    for rounds in (1, 2, 2):
        cv.simulate(same(rounds), out := tmp_path / "run")
    cv.simulate(make("# a remark", "# another\n\n")(3), out)
    assert cv.simulate(make("One step", "A step")(4), out).weights == 4
    assert json.loads((out / "run.json").read_text())["earlier"] == []


def test_a_change_that_is_meant_goes_on_and_is_on_record(make, tmp_path):
    cv.simulate(make()(2), out := tmp_path / "run")
    edited = make("[1.0]", "[10.0]")
    assert covey("simulate", tmp_path / "job.py", "--out", out, "--accept-changes")[0] == 0
    assert cv.simulate(edited(4), out).weights == 22
    (earlier,) = json.loads((out / "run.json").read_text())["earlier"]
    assert earlier["through_round"] == 2


def test_accepting_changes_covers_traced_code_and_not_the_data(tmp_path):
    def job(rate, rows, rounds):
        return cv.Job(
            cv.algorithms.fedavg(linear_model(), optax.sgd(rate)), clients_of(rows), rounds
        )

    cv.simulate(job(0.1, 4, 1), tmp_path)
    assert len(cv.simulate(job(0.2, 4, 2), tmp_path, accept_changes=True).history) == 2
    with pytest.raises(cv.CoveyError, match="names or rows"):
        cv.simulate(job(0.2, 5, 3), tmp_path, accept_changes=True)


def test_an_edit_to_a_module_that_runs_in_pytorch_is_refused(tmp_path):
    def run(rounds, power):
        class Module(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) ** power

        torch.manual_seed(0)
        model = cv.models.from_torch(Module(5, 3), torch.nn.CrossEntropyLoss(), native=True)
        job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.1)), clients_of(4), rounds)
        return cv.simulate(job, tmp_path)

    assert [len(run(rounds, 1).history) for rounds in (1, 2)] == [1, 2]
    with pytest.raises(cv.CoveyError, match="`power`"):
        run(3, 2)


def test_another_setting_of_a_librarys_layer_is_refused_though_its_repr_omits_it(tmp_path):
    def run(rounds, norm_first):
        torch.manual_seed(0)
        layer = torch.nn.TransformerEncoderLayer(5, 1, 4, batch_first=True, norm_first=norm_first)
        module = torch.nn.Sequential(torch.nn.Unflatten(1, (1, 5)), layer, torch.nn.Flatten())
        model = cv.models.from_torch(module, torch.nn.CrossEntropyLoss(), native=True)
        job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.1)), clients_of(4), rounds)
        return cv.simulate(job, tmp_path)

    assert [len(run(rounds, False).history) for rounds in (1, 2)] == [1, 2]
    with pytest.raises(cv.CoveyError, match=r"`module\.1\.norm_first`"):
        run(3, True)


def test_a_module_with_hooks_is_the_same_when_it_is_built_again(tmp_path):
    def run(rounds, factor, seed=0, out=tmp_path):
        torch.manual_seed(seed)
        module = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(5, 3))
        module.register_forward_hook(lambda module, x, output: output * factor)
        model = cv.models.from_torch(module, torch.nn.CrossEntropyLoss(), native=True)
        algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), steps=2)
        return cv.simulate(cv.Job(algorithm, clients_of(4), rounds, seed=seed), out)

    assert [len(run(rounds, 1).history) for rounds in (1, 2)] == [1, 2]
    with pytest.raises(cv.CoveyError, match="`factor`"):
        run(3, 2)
    assert cv.compare([tmp_path, run(2, 1, 1, None)], mean=True).table["seeds"].tolist() == [2]
    facts = RunReport.of(RunFolder(tmp_path)).facts
    assert (facts["steps"], "epochs" in facts) == ("2", False)
    assert f"torch {importlib.metadata.version('torch')}" in facts["versions"]


class Erasing(torch.utils.data.Dataset):
    def __init__(self, root, share):
        self.root, self.share = root, share

    def __len__(self):
        return 8

    def __getitem__(self, at):
        return torch.ones(5) * (torch.rand(()) > self.share) * bool(self.root), at % 3


def test_a_rare_transform_may_not_change_unseen_but_the_rows_may_move(tmp_path):
    def run(rounds, root, share, **options):
        algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1))
        job = cv.Job(algorithm, cv.data.iid(Erasing(root, share), 2), rounds)
        return len(cv.simulate(job, tmp_path, **options).history)

    assert (run(1, "/scratch/1", 1e-6), run(2, "/scratch/2", 1e-6)) == (1, 2)
    with pytest.raises(cv.CoveyError, match="Python: the data set or its transforms"):
        run(3, "/scratch/2", 2e-6)
    assert (run(3, "/scratch/2", 2e-6, accept_changes=True), run(4, "/a", 2e-6)) == (3, 4)


def test_another_batch_size_is_named(tmp_path):
    def run(size):
        algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1), batch_size=size)
        cv.simulate(cv.Job(algorithm, clients_of(4), 1), tmp_path)

    run(2)
    with pytest.raises(cv.CoveyError, match="- batch_size: 2, now 3"):
        run(3)


def adding(read):
    def train(weights, data):
        return weights + np.float32(read()), {"loss": 0.0}

    return cv.algorithms.fedavg(cv.models.from_python(np.zeros(1, "float32"), train))


def held_by(value):
    return lambda: len([value])


@pytest.mark.parametrize(
    "made_with",
    [
        lambda n: {n: 0.1},
        lambda n: torch.optim.SGD([torch.ones(1)], n),
        lambda n: torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], 1), n),
        lambda n: torch.utils.data.DataLoader([0], batch_size=n),
        lambda n: optax.adam(optax.linear_schedule(0, 1, n)),
    ],
)
def test_an_edit_to_a_setting_that_an_object_holds_is_refused(made_with, tmp_path):
    def run(rounds, setting):
        job = cv.Job(adding(held_by(made_with(setting))), clients_of(4), rounds)
        return cv.simulate(job, tmp_path)

    assert [run(rounds, 1).weights for rounds in (1, 2)] == [1, 2]
    with pytest.raises(cv.CoveyError, match="`value"):
        run(3, 2)


def test_the_rounds_in_a_configuration_may_change_unless_the_code_reads_them(tmp_path):
    def run(rounds, folder):
        args, config = argparse.Namespace(rate=1, rounds=rounds), {"rate": 1, "n_rounds": rounds}
        read = {"a": lambda: args.rate * config["rate"], "b": lambda: config["n_rounds"]}[folder]
        return cv.simulate(cv.Job(adding(read), clients_of(4), rounds), tmp_path / folder).weights

    assert (run(1, "a"), run(2, "a"), run(1, "b")) == (1, 2, 1)
    with pytest.raises(cv.CoveyError, match="`config`"):
        run(2, "b")


NOISE = {"noise_multiplier": 1.0, "delta": 1e-5}
PRIVATE = {
    "rows": {"privacy": cv.algorithms.dp_sgd(1.0, sample_rate=0.5, **NOISE)},
    "central": {"aggregator": chain(clip(1.0), gaussian(**NOISE))},
    "bands": {"aggregator": chain(clip(1.0), gaussian(**NOISE, bands=2))},
    "shares": {"aggregator": chain(clip(1.0), gaussian(**NOISE), secure())},
}


def private(kind, rounds, **options):
    chosen = PRIVATE[kind] if isinstance(kind, str) else kind
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1), **chosen)
    return cv.Job(algorithm, clients_of(*[4] * 6), rounds, cohort=3, **options)


@pytest.mark.parametrize("kind", PRIVATE)
def test_with_no_seed_the_noise_is_new_each_time_and_a_resumed_run_keeps_to_it(kind, tmp_path):
    job = private(kind, 1)
    runs = [cv.simulate(job, tmp_path / "a"), cv.simulate(job), cv.simulate(job, eager=True)]
    runs.append(cv.simulate(private(kind, 1, seed=0)))
    assert len({run.weights["w"].tobytes() for run in runs}) == 4
    assert (tmp_path / "a/noise.key").stat().st_mode & 0o777 == 0o600
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    longer = private(kind, 3)
    assert_same_bits(*(cv.simulate(longer, tmp_path / name).weights for name in "ab"))
    assert not any(b"protects nobody" in file.read_bytes() for file in (tmp_path / "a").iterdir())


def test_poisson_sampling_that_earns_credit_does_not_follow_the_default_seed():
    job = private("central", 20, sampling="poisson")
    assert len({tuple(r["clients"] for r in cv.simulate(job).history) for _ in range(2)}) == 2


def test_with_a_seed_it_repeats_and_every_output_says_that_it_protects_nobody(tmp_path):
    run = cv.simulate(job := private("rows", 1, seed=0), tmp_path)
    assert_same_bits(run.weights, cv.simulate(job).weights)
    with safetensors.safe_open(tmp_path / "model.safetensors", "numpy") as model:
        outputs = [repr(run), cv.explain(job), str(model.metadata())]
    outputs += [(tmp_path / n).read_text() for n in ("history.jsonl", "run.json", "report.html")]
    assert ["protects nobody" in text for text in outputs] == [True] * 6
    assert "protects nobody" in cv.simulate(private("rows", 2), tmp_path).history[1]["privacy"]


def test_a_secret_run_does_not_go_on_with_a_seed_or_without_its_correlated_noise(tmp_path):
    cv.simulate(private("bands", 1), tmp_path)
    with pytest.raises(cv.CoveyError, match="the source of the noise"):
        cv.simulate(private("bands", 2, seed=0), tmp_path)
    (tmp_path / "noise.key").unlink()
    with pytest.raises(cv.CoveyError, match=r"has lost its noise\.key"):
        cv.simulate(private("bands", 2), tmp_path)


def test_the_key_is_deleted_once_the_budget_is_spent(tmp_path):
    job = private({"aggregator": chain(clip(1.0), gaussian(epsilon=3, delta=1e-5))}, 2)
    for _ in range(2):
        assert len(cv.simulate(job, tmp_path).history) == 2
        assert not (tmp_path / "noise.key").exists()


def in_new_process(code, cache):
    environment = {name: value for name, value in os.environ.items() if "JAX" not in name}
    environment |= {"XDG_CACHE_HOME": str(cache), "PYTHONPATH": str(ROOT / "tests")}
    start = "import jax, numpy as np, optax, covey as cv\nfrom helpers import *\n"
    command = [sys.executable, "-c", start + textwrap.dedent(code)]
    return subprocess.check_output(command, env=environment, text=True)


def test_no_array_of_the_users_is_cached_and_their_jax_is_as_it_was(tmp_path):
    (tmp_path / "covey").mkdir()
    (tmp_path / "covey/jit_loop-0-cache").write_text("an array")
    code = """
        from pathlib import Path
        import os
        def files():
            return {path for path in Path(os.environ["XDG_CACHE_HOME"]).rglob("*-cache")}
        def simulate(apply, **options):
            model = cv.models.from_jax(linear_model().params, apply, linear_model().losses)
            algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1))
            cv.simulate(cv.Job(algorithm, clients_of(4), 1), **options)

        secret, before = np.float32([1, 2, 3]), dict(jax.config.values)
        traced = []
        own = jax.jit(lambda x: traced.append(1) or x + secret)
        own(1.0)
        simulate(lambda p, x: linear(p, x) + secret)
        simulate(jax.jit(lambda p, x: linear(p, x) * secret))
        assert not files()
        simulate(linear)
        kept = files()
        simulate(linear, on_round=lambda line: jax.jit(lambda x: x * secret)(1.0))
        jax.jit(lambda x: x - secret)(1.0)
        own(1.0)
        assert (files(), dict(jax.config.values), traced) == (kept, before, [1])
        print(len(kept))
    """
    assert int(in_new_process(code, tmp_path)) > 0
    assert (tmp_path / "covey/code").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_memory_stays_flat_over_many_jobs(tmp_path):
    code = """
        import psutil
        for i in range(30):
            algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1 + i / 100))
            cv.simulate(cv.Job(algorithm, clients_of(4, 4), 2, test=classification(8)))
            print(psutil.Process().memory_info().rss)
    """
    used = list(map(int, in_new_process(code, tmp_path).split()))
    assert max(used[4:]) < 1.1 * used[4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a round takes at most 10,000,000 clients"),
        ({"cohort": 2**39, "sampling": "poisson"}, "a round takes at most"),
        ({"cohort": 2, "faults": cv.aggregators.faults(0.1, "nan")}, "`faults` goes through"),
        ({"cohort": 2, "test": "all"}, "`test` goes through"),
        ({"cohort": 2, "durations": {"0": 1}}, "`durations` must give"),
    ],
)
def test_what_would_go_through_a_huge_population_is_refused(options, message):
    clients = cv.data.from_function(lambda i: np.ones(1), 2**40)
    options = {name: clients if x == "all" else x for name, x in options.items()}
    with pytest.raises(cv.CoveyError, match=message):
        cv.Job(cv.Algorithm(lambda n, rows: (n, {}), 0), clients, 1, **options)


def test_a_run_from_before_its_codec_was_damped_goes_on(tmp_path, monkeypatch):
    def job(rounds):
        codec = cv.aggregators.sparsify(0.2)
        algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.1), aggregator=codec)
        return cv.Job(algorithm, clients_of(4, 4), rounds)

    with monkeypatch.context() as earlier:
        earlier.setattr("covey.aggregators.memory.has_room", lambda: False)
        earlier.setattr("covey.runs.settings.__version__", "0.1.0")
        before = cv.simulate(job(2), tmp_path)
    with pytest.warns(cv.CoveyWarning, match="was made with covey 0.1.0"):
        run = cv.simulate(job(3), tmp_path)
    assert ("aggregator" in before.state, "aggregator" in run.state) == (False, True)
    assert (run.history[:2], run.state["round"]) == (before.history, 4)
