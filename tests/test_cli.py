import contextlib
import importlib.metadata
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy
from helpers import ROOT

COVEY = str(Path(sys.executable).with_name("covey"))

JOB = """
import optax, covey as cv
from helpers import classification, clients_of, linear_model
algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd({rate}), batch_size=4)
job = cv.Job(algorithm, clients_of(8, 4), rounds=3, test=classification(20))
"""


def covey(*args, **options):
    return subprocess.run([COVEY, *map(str, args)], capture_output=True, text=True, **options)


@pytest.fixture
def job_file(tmp_path):
    (tmp_path / "helpers.py").write_text((ROOT / "tests/helpers.py").read_text())
    (tmp_path / "job.py").write_text(JOB.format(rate=0.1))
    return tmp_path / "job.py"


def test_an_example_is_written_but_never_over_a_file(tmp_path):
    done = covey("example", "heart_disease.toml", cwd=tmp_path)
    assert "covey stats heart_disease.toml" in done.stdout
    file = tmp_path / "heart_disease.toml"
    assert "[data]" in file.read_text()
    file.write_text("mine")
    assert "here already" in covey("example", file.name, cwd=tmp_path).stderr
    assert file.read_text() == "mine"
    assert "Choose one of digits.py, " in covey("example", "../errors.py", cwd=tmp_path).stderr


@pytest.mark.parametrize(
    ("name", "weight", "shape"),
    [("digits.py", "output", (64, 10)), ("digits_cnn.py", "6.weight", (10, 512))],
)
def test_the_digits_examples_learn(name, weight, shape, tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS", raising=False)  # so that it is compiled as for a user
    assert f"covey simulate {name}" in covey("example", name, cwd=tmp_path).stdout
    done = covey("simulate", tmp_path / name, "--out", out := tmp_path / "run")
    assert (done.returncode, done.stderr) == (0, "")
    history = list(map(json.loads, (out / "history.jsonl").read_text().splitlines()))
    assert [record["round"] for record in history] == list(range(1, 61))
    assert history[-1]["test_accuracy"] > 0.94
    assert f"test_accuracy {history[-1]['test_accuracy']:.4g}" in done.stdout.splitlines()[59]
    assert "\x1b" not in done.stdout
    assert safetensors.numpy.load_file(out / "model.safetensors")[weight].shape == shape


def test_a_second_run_compiles_nothing(job_file, tmp_path):
    environment = {name: value for name, value in os.environ.items() if "JAX" not in name}
    environment |= {"XDG_CACHE_HOME": str(tmp_path), "JAX_EXPLAIN_CACHE_MISSES": "true"}
    first, second = (covey("simulate", job_file, env=environment) for _ in range(2))
    assert "COMPILATION CACHE MISS" in first.stderr
    assert "COMPILATION CACHE MISS" not in second.stderr
    assert "Finished" in second.stdout
    assert second.stdout == first.stdout
    assert list(tmp_path.glob("covey/code/*-cache"))


def test_a_terminal_gets_a_live_bar(job_file):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen([COVEY, "simulate", job_file], stdout=theirs, env=environment) as process:
        os.close(theirs)
        screen = b""
        with contextlib.suppress(OSError):  # Linux reports the end of a terminal as an error
            while chunk := os.read(ours, 4096):
                screen += chunk
    os.close(ours)
    assert process.returncode == 0
    assert all(part in screen.decode() for part in ("━", "3/3", "train_loss", "test_accuracy"))


def test_help_does_not_import_jax():
    done = covey("--help", env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert "simulate" in done.stdout
    assert "typer" in done.stderr
    assert "jax" not in done.stderr


def test_version():
    assert covey("--version").stdout == f"covey {importlib.metadata.version('covey')}\n"


def test_an_error_in_a_jobs_file_shows_the_users_lines_alone(job_file):
    job_file.write_text("def rows():\n    return {}['x']\nrows()")
    done = covey("simulate", job_file)
    assert re.findall(r'File ".*?([^/]*)", line (\d)', done.stderr) == [
        ("job.py", "3"),
        ("job.py", "2"),
    ]
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "  KeyError: 'x'")


def test_explain(job_file):
    assert "each client receives 72 bytes and sends 80 bytes" in covey("explain", job_file).stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "there is no file"),
        ("x = 1", "does not define `job`"),
        ("import covey as cv\ncv.data.iid([1], 2)", "job.py:2: cannot deal 1 rows to 2 clients"),
        (JOB.format(rate="float('nan')"), "every round was skipped"),
    ],
)
def test_failures_are_plain_and_exit_with_1(job_file, text, message):
    job_file.write_text(text) if text else job_file.unlink()
    done = covey("simulate", job_file)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
