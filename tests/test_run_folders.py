import json
import shutil
import signal
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import safetensors.numpy
from helpers import ROOT, assert_same_bits, classification, clients_of, linear_model, without_times
from msgspec.structs import replace
from resumable import make_job
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import covey as cv
from covey.runs.folder import RunFolder
from covey.runs.settings import continued

OLD_RUN = ROOT / "tests/stored/1/run"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    cv.simulate(make_job(), folder)
    return folder


def history_in(folder):
    return list(map(json.loads, (folder / "history.jsonl").read_text().splitlines()))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_same_run(folder, expected):
    assert without_times(history_in(folder)) == without_times(history_in(expected))
    assert contents(folder).keys() == contents(expected).keys()
    runs = cv.open_run(folder), cv.open_run(expected)
    assert_same_bits(*((run.state, dict(run.client_states)) for run in runs))
    ledgers = [cv.wire.load(f / "checkpoint.covey").ledger for f in (folder, expected)]
    assert ledgers == [[(1, 1, len(runs[1].history))]] * 2
    for name in ("model.safetensors", "best.safetensors"):
        assert_same_bits(*(safetensors.numpy.load_file(f / name) for f in (folder, expected)))


def with_fault(folder, fault, *numbers):
    command = [sys.executable, ROOT / "tests/resumable.py", folder, fault, *map(str, numbers)]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_run_resumes_to_more_rounds_with_the_same_bits(tmp_path, unbroken):
    cv.simulate(make_job(rounds=4), tmp_path)
    seen = []
    run = cv.simulate(make_job(), tmp_path, workers=1, on_round=lambda r: seen.append(r["round"]))
    assert seen == [5, 6, 7, 8, 9, 10]
    assert run.history == history_in(tmp_path)
    assert_same_run(tmp_path, unbroken)
    assert_same_bits(run.state, cv.simulate(make_job()).state)
    assert cv.simulate(make_job(), tmp_path, on_round=pytest.fail).history == run.history


def test_a_kill_at_any_step_of_saving_loses_only_the_round_in_progress(tmp_path, unbroken):
    """Operations 3 to 15 cover the start of a folder and the whole of its first commit."""
    job, numbers = make_job(), [*range(3, 16), 22, 40]
    assert with_fault(tmp_path, "kill", *numbers).stdout.split() == [f"{-signal.SIGKILL}"] * 15
    for number in numbers:
        folder = tmp_path / str(number)
        shown = history_in(folder) if (folder / "history.jsonl").exists() else []
        assert cv.simulate(job, folder).history[: len(shown)] == shown
        assert_same_run(folder, unbroken)
    assert len(shown) > 2


@pytest.mark.parametrize(
    ("limit", "name"), [(100, "states-1.log"), (600, "checkpoint.covey"), (1000, "history.jsonl")]
)
def test_a_full_disk_is_explained_and_the_run_resumes(tmp_path, unbroken, limit, name):
    assert f"CoveyError: cannot use {tmp_path / name}" in with_fault(tmp_path, "full", limit).stderr
    cv.simulate(make_job(), tmp_path)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "- seed: 0, now 1"),
        ({"cohort": 3}, "- cohort: 2, now 3\n  - the round's code"),  # which divides by it
        ({"rows": 21}, "- the clients' names or rows"),
        ({"start": 1.0}, "- the first weights"),
        ({"noise": 0.2}, "- the round's code"),
    ],
)
def test_a_different_job_is_refused_and_nothing_is_overwritten(unbroken, change, message):
    before = contents(unbroken)
    with pytest.raises(cv.CoveyError, match=f"These differ:\n  {message}.*\n  Use another"):
        cv.simulate(make_job(**change), unbroken)
    assert contents(unbroken) == before


def test_a_jobs_own_settings_are_recorded_and_must_stay(tmp_path):
    def job(**settings):
        counting = cv.Algorithm(lambda n, rows: (n + 1, {}), 0)
        return cv.Job(counting, cv.data.iid([1, 2], 2), 1, settings=settings)

    run = cv.simulate(job(alpha=np.float64(0.5), widths=(8, 4)), tmp_path)
    assert run.settings == cv.open_run(tmp_path).settings == {"alpha": 0.5, "widths": [8, 4]}
    with pytest.raises(cv.CoveyError, match=r"differ:\s+- alpha: 0.5, now 0.1\s+Use"):
        cv.simulate(job(alpha=0.1, widths=(8, 4)), tmp_path)
    assert job(clip=np.inf).settings == {"clip": "Infinity"}
    with pytest.raises(cv.CoveyError, match="`settings` cannot be recorded"):
        job(loss=print)


def test_fewer_rounds_than_are_done_are_refused(unbroken):
    with pytest.raises(cv.CoveyError, match="already has 10 rounds"):
        cv.simulate(make_job(rounds=9), unbroken)


def test_other_versions_resume_with_a_warning(tmp_path, unbroken):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    settings = json.loads((tmp_path / "run.json").read_text())
    settings["versions"]["jax"], settings["job"]["program"] = "0.1", "another hash"
    (tmp_path / "run.json").write_text(json.dumps(settings))
    with pytest.warns(cv.CoveyWarning, match="jax 0.1, so its code cannot be compared"):
        assert len(cv.simulate(make_job(rounds=11), tmp_path).history) == 11
    settings = json.loads((tmp_path / "run.json").read_text())
    assert [(e["through_round"], e["program"]) for e in settings["earlier"]] == [
        (10, "another hash")
    ]
    settings["versions"]["python"] = "3.11.0"  # which does not change what is traced
    (tmp_path / "run.json").write_text(json.dumps(settings))
    with pytest.raises(cv.CoveyError, match="the round's code"):
        cv.simulate(make_job(rounds=12, noise=0.2), tmp_path)


def test_other_frozen_weights_are_another_job_whatever_the_versions(tmp_path):
    def job(frozen):
        model = cv.models.from_python(np.zeros(2), lambda w, _: (w, {"loss": 0}), frozen=frozen)
        return cv.Job(cv.algorithms.fedavg(model), clients_of(4), 1)

    cv.simulate(job([np.ones(2)]), tmp_path)
    settings = json.loads((tmp_path / "run.json").read_text())
    settings["versions"]["optax"] = "0.1"
    (tmp_path / "run.json").write_text(json.dumps(settings))
    with pytest.raises(cv.CoveyError, match="- the frozen weights"):
        cv.simulate(job([np.zeros(2)]), tmp_path)
    with pytest.raises(cv.CoveyError, match="`frozen` must be arrays"):
        job("distilgpt2")


def test_another_way_of_scoring_is_another_job(tmp_path):
    def job(scale):
        model = cv.models.from_jax(1.0, lambda w, x: scale * w * x, optax.l2_loss)
        algorithm = cv.Algorithm(lambda s, rows: (s, {}), {"params": 1.0}, model=model)
        return cv.Job(algorithm, cv.data.iid(([2.0], [3.0]), 1), rounds=1, test=([2.0], [3.0]))

    cv.simulate(job(1), tmp_path)
    with pytest.raises(cv.CoveyError, match="the code that scores the model"):
        cv.simulate(job(2), tmp_path)


def test_files_of_others_are_not_overwritten(tmp_path):
    (tmp_path / "history.jsonl").write_text("mine")
    with pytest.raises(cv.CoveyError, match="left as it is"):
        cv.simulate(make_job(), tmp_path)
    assert (tmp_path / "history.jsonl").read_text() == "mine"


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("checkpoint.covey", None, "no checkpoint.covey"),
        ("checkpoint.covey", lambda data: data[:-20] + bytes(20), "checksum"),
        ("history.jsonl", lambda data: data[: len(data) // 2], "does not hold rounds 1 to 9"),
        ("history.jsonl", lambda data: b"x" + data, "cannot be read"),
        ("run.json", None, "run.json is missing"),
        ("run.json", lambda data: b'{"format": 2}', "needs a newer covey"),
    ],
)
def test_a_damaged_folder_is_refused_and_left_alone(tmp_path, unbroken, name, change, message):
    shutil.copytree(unbroken, tmp_path, dirs_exist_ok=True)
    path = tmp_path / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    before = contents(tmp_path)
    with pytest.raises(cv.CoveyError, match=message):
        cv.simulate(make_job(), tmp_path)
    assert contents(tmp_path) == before


def test_two_processes_cannot_share_a_folder_but_one_may_watch(tmp_path):
    def intrude(record):
        assert "another process is already running" in with_fault(tmp_path, "kill", 0).stderr
        assert cv.open_run(tmp_path).history == history_in(tmp_path) == [record]
        return True

    assert len(cv.simulate(make_job(), tmp_path, on_round=intrude).history) == 1


def test_ctrl_c_stops_cleanly_and_says_how_to_go_on(tmp_path):
    job = "from resumable import make_job\njob = make_job(rounds=10**6)"
    (tmp_path / "job.py").write_text(f"import sys\nsys.path.append({str(ROOT / 'tests')!r})\n{job}")
    as_in_a_terminal = (  # since a process in the background inherits no handler
        "import signal, covey.cli\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\ncovey.cli.main()"
    )
    command = [
        sys.executable,
        "-c",
        as_in_a_terminal,
        "simulate",
        tmp_path / "job.py",
        "--out",
        tmp_path,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        assert process.stdout.readline().startswith("round 1/")
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)
    assert (process.returncode, errors.strip()) == (130, "Stopped. Run the same command to go on.")
    rounds = len(cv.open_run(tmp_path).history) + 1
    assert_same_bits(
        cv.simulate(make_job(rounds), tmp_path).state, cv.simulate(make_job(rounds)).state
    )


def test_a_run_opens_with_no_job_and_holds_no_export(tmp_path):
    params = [{"w": jnp.ones((5, 3), jnp.bfloat16)}]
    loss = optax.softmax_cross_entropy_with_integer_labels
    model = cv.models.from_jax(params, lambda p, x: x @ p[0]["w"], loss)
    algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), server_optimizer=optax.adam(0.1))
    run = cv.simulate(cv.Job(algorithm, clients_of(4), rounds=2), tmp_path)
    opened = cv.open_run(tmp_path)
    assert opened.history == run.history
    assert_same_bits(opened.weights, run.weights)
    assert_same_bits(
        safetensors.numpy.load_file(tmp_path / "model.safetensors")["0.w"], run.weights[0]["w"]
    )
    assert opened.state["optimizer"][0]["count"] == 2
    assert not any(b"StableHLO" in data for data in contents(tmp_path).values())


def test_the_saved_model_holds_arrays_of_any_layout_and_name(tmp_path):
    transposed = cv.python("float32[2,2]", returns="float32[2,2]")(np.transpose)
    state = {"a.b": np.float32([[1, 2], [3, 4]]), "a": {"b": 5}, "note": "text"}
    algorithm = cv.Algorithm(lambda s, rows: (s | {"a.b": cv.map(transposed, s["a.b"])}, {}), state)
    cv.simulate(cv.Job(algorithm, clients_of(1), rounds=1), tmp_path)
    saved = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    assert {name: x.tolist() for name, x in saved.items()} == {"a.b": [[1, 3], [2, 4]], "a.b_": 5}
    assert cv.open_run(tmp_path).state["note"] == "text"


def test_early_stopping_keeps_the_best_model_and_survives_a_resume(tmp_path):
    x, y = classification(200, seed=9)
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.5))

    def job(rounds, **options):
        held = x, np.where(np.arange(200) % 3, y, 0)  # partly wrong, so the loss falls, then rises
        return cv.Job(algorithm, clients_of(30), rounds, validation=held, **options)

    losses = [record["validation_loss"] for record in cv.simulate(job(30)).history]
    best = 1 + int(np.argmin(losses))
    cv.simulate(job(best + 1), tmp_path)
    run = cv.simulate(job(30, patience=3), tmp_path)
    assert (1 < run.best_round == best, len(run.history)) == (True, best + 3)
    saved = safetensors.numpy.load_file(tmp_path / "best.safetensors")
    assert_same_bits(saved, cv.simulate(job(best)).weights)


def test_tensorboard_gets_each_round_once(tmp_path):
    cv.simulate(make_job(rounds=2), tmp_path, tensorboard=True)
    run = cv.simulate(make_job(rounds=4), tmp_path, tensorboard=True)
    events = EventAccumulator(str(tmp_path / "tensorboard/covey")).Reload().Tensors("visits")
    assert [(e.step, *e.tensor_proto.float_val) for e in events] == [
        (record["round"], record["visits"]) for record in run.history
    ]


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(cv.CoveyError, match="pip install tensorboard"):
        cv.simulate(make_job(), tmp_path, tensorboard=True)


def test_a_rehearsal_from_before_run_json_told_of_one_is_known_by_its_log(tmp_path):
    folder = shutil.copytree(OLD_RUN, tmp_path / "run")
    inside = shutil.copytree(OLD_RUN, folder / "real")
    (folder / "rehearsal").mkdir()
    (folder / "rehearsal/coordinator.log").touch()
    assert [RunFolder(x).settings().is_rehearsal for x in (folder, inside)] == [True, False]


@pytest.mark.parametrize(
    ("first", "then", "rounds", "expected"),
    [(True, False, 12, True), (False, True, 12, True), (False, True, 10, False)],
)
def test_a_run_is_a_rehearsal_if_any_round_was(unbroken, first, then, rounds, expected):
    stored = replace(RunFolder(unbroken).settings(), is_rehearsal=first)
    new = replace(stored, rounds=rounds, is_rehearsal=then)
    assert continued(stored, new, 10, "run").is_rehearsal is expected
