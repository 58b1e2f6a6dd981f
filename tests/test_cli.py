import contextlib
import json
import os
import pty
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


@pytest.mark.slow
def test_the_digits_example_learns(tmp_path, monkeypatch):
    monkeypatch.delenv("XLA_FLAGS")  # so that it is compiled as for a user
    done = covey("simulate", ROOT / "examples/digits.py", "--out", tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    history = list(map(json.loads, (tmp_path / "history.jsonl").read_text().splitlines()))
    assert [record["round"] for record in history] == list(range(1, 61))
    assert history[-1]["test_accuracy"] > 0.94
    assert f"test_accuracy {history[-1]['test_accuracy']:.4g}" in done.stdout.splitlines()[59]
    assert "\x1b" not in done.stdout
    assert safetensors.numpy.load_file(tmp_path / "model.safetensors")["output"].shape == (64, 10)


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
@pytest.mark.slow
def test_failures_are_plain_and_exit_with_1(job_file, text, message):
    job_file.write_text(text) if text else job_file.unlink()
    done = covey("simulate", job_file)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr
