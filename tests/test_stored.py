"""What earlier releases stored still opens, and their unfinished runs go on."""

import csv
import json
import re
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from deployment import Deployment, covey
from write_stored import (
    MESSAGE,
    NOISE,
    ROUNDS,
    ROWS,
    add_sites,
    adding,
    known_key,
    simulated_clients,
)

import covey as cv
from covey.federation.authority import Authority
from covey.federation.certificates import Role

pytestmark = pytest.mark.filterwarnings("ignore:.*was made with:covey.CoveyWarning")

TOTAL = np.array([14, 26])  # of all rows


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_a_message(stored):
    np.testing.assert_equal(cv.wire.load(stored / "message.covey"), MESSAGE)


def test_a_saved_program(stored):
    assert cv.load_program(stored / "program.covey")([1.0, 2.0]) == 3


def test_a_run_opens_and_goes_on(stored):
    run = cv.open_run(stored / "run")
    assert (len(run.history), run.client_states["north"].tolist()) == (2, [8, 12])
    (saved,) = safetensors.numpy.load_file(stored / "run/model.safetensors").values()
    assert saved.tolist() == run.state.tolist() == (2 * TOTAL).tolist()
    resumed = cv.simulate(adding(simulated_clients(), 5), stored / "run")
    assert resumed.history[:2] == run.history
    assert resumed.state.tolist() == (5 * TOTAL).tolist()


def test_a_tables_model_scores_and_its_report_is_made(stored):
    (stored / "new.csv").write_text("ward,dose\na,10\nb,20\n")
    model, out = stored / "table/model.safetensors", stored / "scores.csv"
    assert covey("predict", model, stored / "new.csv", "--out", out)[0] == 0
    scores = [float(row["prediction"]) for row in csv.DictReader(out.read_text().splitlines())]
    assert scores == pytest.approx([30, 70], abs=0.01)
    assert covey("report", stored / "table")[0] == 0
    assert "dose" in (stored / "table/report.html").read_text()


def test_a_federation_keeps_its_jobs_its_states_and_the_privacy_that_it_spent(stored):
    root = stored / "federation"
    for name in ("authority", "coordinator", "admin", *ROWS):
        known_key(root / name / "key.pem")
    with Deployment(stored / "unused") as federation:
        federation.root, federation.admin, authority = root, root / "admin", Authority(root)
        for name in (Role.COORDINATOR, "admin", *ROWS):  # which moves it to a free port
            port = federation.port if name == Role.COORDINATOR else None
            member = authority.renew(name, 1, port=port)
            authority.hand_out(member, root / name / "certificate.pem")
        add_sites(federation)
        runs = (root / "coordinator/runs").iterdir()
        private, stopped = sorted(
            runs, key=lambda run: "epsilon" not in cv.open_run(run).history[0]
        )
        before = cv.open_run(stopped).history
        assert len(before) < ROUNDS
        for name in ("coordinator", *ROWS):
            federation.start(name)
        run = federation.ready().finished(stopped.name)
        assert run.history[: len(before)] == before
        assert run.state.tolist() == (ROUNDS * TOTAL).tolist()
        epsilon = cv.privacy.epsilon(steps=2, sample_rate=0.5, **NOISE)
        assert federation.finished(private.name).history[-1]["epsilon"] == pytest.approx(epsilon)
        assert f"has spent epsilon {epsilon:.4g} of 9" in covey("preflight", root / "north")[1]
        assert private.name in covey("history", root / "north")[1]
        assert any(private.name in entry.what for entry in federation.audit())


def test_what_a_later_release_stored_is_refused_and_left_alone(stored):
    message, settings = stored / "message.covey", stored / "run/run.json"
    message.write_bytes(re.sub(rb"(?s)^(\x89covey)..", rb"\1cc", message.read_bytes()))
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"format": 99}))
    for read, path in ((cv.wire.load, message), (cv.open_run, settings.parent)):
        with pytest.raises(cv.CoveyError, match=r"(?i)newer covey|upgrade"):
            read(path)
    site = stored / "federation/north"
    (site / "site.toml").touch()
    with closing(sqlite3.connect(site / "state/site.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    assert "needs a newer covey" in covey("history", site)[1]
