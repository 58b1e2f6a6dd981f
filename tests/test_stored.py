"""What earlier releases stored still opens, and their unfinished runs go on."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import msgspec
import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from deployment import Deployment, covey
from write_stored import (
    GRAPH_ROWS,
    MESSAGE,
    NOISE,
    ROUNDS,
    ROWS,
    TREES_JOB,
    add_sites,
    adding,
    known_key,
    remembering,
    simulate_table,
    simulated_clients,
    training,
)

import covey as cv
from covey.coordinator.jobs import accept
from covey.coordinator.store import Store
from covey.deploy.questions import OpenStudy
from covey.federation import records
from covey.federation.authority import Authority
from covey.federation.identity import Role
from covey.federation.messages import Bookmark
from covey.ir.interpreter import interpret
from covey.report import fits
from covey.report.descriptions import Description
from covey.report.meta_analyses import MetaAnalysis
from covey.report.survival_curves import SurvivalCurves
from covey.runtime.submission import read_submission
from covey.site.history import History
from covey.tabular import findings
from covey.tabular.prediction import load_model
from covey.tabular.question import Proposal, Question, decoded

pytestmark = pytest.mark.filterwarnings("ignore:.*was made with:covey.CoveyWarning")

STORED = Path(__file__).with_name("stored")
WHOLE = sorted(path.parent for path in STORED.glob("*/message.covey"))  # with every format
TOTAL = np.array([14, 26])  # of all rows


@pytest.fixture(params=WHOLE, ids=lambda p: p.name)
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


def test_training_goes_on_as_if_it_had_never_stopped(stored):
    resumed, unbroken = cv.simulate(training(4), stored / "training"), cv.simulate(training(4))
    np.testing.assert_allclose(resumed.weights["w"], unbroken.weights["w"], rtol=1e-5)


def test_a_clients_own_state_and_the_best_weights(tmp_path):
    folder = shutil.copytree(STORED / "4/remembering", tmp_path / "run")
    assert (cv.open_run(folder).weights, cv.open_run(folder).best_weights) == (6, 3)
    run = cv.simulate(remembering(4), folder, accept_changes=True)
    assert (run.weights, run.best_weights) == (10, 3)


def test_a_submitted_job_with_graphs_of_pytorch_still_trains_and_scores():
    accepted = accept(read_submission(STORED / "4/submission.covey"), {})
    job, rows, seed = accepted.job, [list(zip(*GRAPH_ROWS, strict=True))], np.uint64(0)
    state = job.state_after(interpret(job.plan.program, [*accepted.first_state, rows], [0], seed))
    assert state[0] == pytest.approx(0.04)  # the loss's slope is -4
    validation = job.evaluations[0]
    scores = validation.for_history(interpret(validation.plan.program, [*state, rows], [0], seed))
    assert scores["validation_loss"] == pytest.approx((0.08**2 + 0.84**2) / 2)
    assert (job.best, scores["validation_auc_mean"]) == ("max:validation_auc", 1)


@pytest.mark.parametrize(
    ("method", "stored", "result"),
    [
        ("describe", findings.Description, Description),
        ("glm", findings.Fit, fits.GlmFit),
        ("cox", findings.Fit, fits.CoxFit),
        ("mixed", findings.Fit, fits.MixedFit),
        ("kaplan_meier", findings.Curves, SurvivalCurves),
        ("meta_analysis", findings.SiteFits, MetaAnalysis),
    ],
)
def test_a_statistical_question_is_in_its_study_and_gets_its_stored_answer(method, stored, result):
    question, found = json.loads((STORED / "5/answers.json").read_bytes())[method]
    question = decoded(json.dumps(question).encode(), Question)
    proposal = decoded((STORED / "5/proposal.json").read_bytes(), Proposal)
    assert proposal.outside(msgspec.structs.replace(question, rules=proposal.rules)) == []
    study = cv.Study(STORED / "5/rows.data", "site", min_cell=5)
    again = study._place.answer(study._table, question).history[0]["statistics"]
    tables = (result(question, msgspec.convert(x, stored), []).table for x in (found, again))
    pd.testing.assert_frame_equal(*tables, rtol=1e-9)


def test_stored_trees_predict_go_on_and_are_scored(tmp_path):
    stored = shutil.copytree(STORED / "7", tmp_path / "7")
    expected = pd.read_csv(stored / "predictions.data")
    (stored / "trees.toml").write_text(TREES_JOB)
    assert covey("simulate", stored / "trees.toml", "--out", stored / "midway")[0] == 0
    for name in ("trees", "midway"):
        assert (
            covey("predict", stored / name, stored / "rows.data", "--out", stored / "p.csv")[0] == 0
        )
        pd.testing.assert_frame_equal(pd.read_csv(stored / "p.csv"), expected)
    assert covey("report", stored / "trees")[0] == 0
    assert "Calibration slope" in (stored / "trees/report.html").read_text()
    question = decoded((stored / "question.json").read_bytes(), Question)
    study = cv.Study(stored / "rows.data", "site")
    found = study._place.answer(study._table, question).history[0]["scores"]["estimates"]
    brier = ((expected.probability_1 - expected.ill) ** 2).mean()
    assert found["brier"]["value"] == pytest.approx(brier, abs=1e-6)


def test_a_tables_model_scores_and_its_report_is_made(stored):
    (stored / "new.csv").write_text("ward,dose\na,10\nb,20\n")
    model, out = stored / "table/model.safetensors", stored / "scores.csv"
    assert covey("predict", model, stored / "new.csv", "--out", out)[0] == 0
    scores = [float(row["prediction"]) for row in csv.DictReader(out.read_text().splitlines())]
    assert scores == pytest.approx([30, 70], abs=0.01)
    assert covey("report", stored / "table")[0] == 0
    assert "dose" in (stored / "table/report.html").read_text()


def test_a_tables_run_goes_on_with_the_rows_that_it_held_out(stored):
    # From version 3 on, the linear model is fitted in one round, and the logistic one is midway.
    name = "logistic" if (stored / "logistic").exists() else "table"
    before = cv.open_run(stored / name).history
    simulate_table(stored, name, rounds=3)
    assert cv.open_run(stored / name).history[:-1] == before


@contextmanager
def reopened(stored, **policy):
    """The stored federation with new certificates. Its processes are yet to start."""
    root = stored / "federation"
    for name in ("authority", "coordinator", "admin", *ROWS):
        known_key(root / name / "key.pem")
    with Deployment(stored / "unused") as federation:
        federation.root, federation.admin, authority = root, root / "admin", Authority(root)
        for name in (Role.COORDINATOR, "admin", *ROWS):  # which moves it to a free port
            port = federation.port if name == Role.COORDINATOR else None
            member = authority.renew(name, 1, port=port)
            authority.hand_out(member, root / name / "certificate.pem")
        add_sites(federation, **policy)
        yield federation


@pytest.mark.parametrize("stored", WHOLE[2:], indirect=True)
def test_a_study_keeps_its_approval_and_its_sites_remember_its_results(stored):
    with reopened(stored, approve_from=[]) as federation:
        for name in ("coordinator", *ROWS):
            federation.start(name)
        id = OpenStudy.titled(federation.ready().admin, "Doses").id
        with pytest.raises(cv.CoveyError, match="gave up"):
            cv.Study.connect(federation.admin, id, wait=10).where("dose > 0").count()
        assert "(stats for Doses)" in covey("history", federation.root / "north")[1]
        study = cv.Study.connect(federation.admin, id, wait=60)
        assert study.where("dose >= 10").count() == 60


@pytest.mark.parametrize("stored", [*WHOLE, STORED / "6"], indirect=True, ids=lambda p: p.name)
def test_a_federation_keeps_its_jobs_its_states_and_the_privacy_that_it_spent(stored):
    with reopened(stored) as federation:
        root = federation.root
        runs = (root / "coordinator/runs").iterdir()
        runs = [run for run in runs if "statistics" not in cv.open_run(run).history[0]]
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
        assert "The record is whole" in covey("releases", root / "north")[1]


@pytest.mark.parametrize("stored", [STORED / "6"], indirect=True)
def test_a_sites_record_is_whole_and_has_what_its_bookmark_says(stored):
    with closing(sqlite3.connect(stored / "federation/coordinator/coordinator.sqlite")) as database:
        (kept,) = database.execute("SELECT * FROM bookmarks WHERE site = 'north'").fetchall()
    bookmark = msgspec.json.decode(records.read(kept[-1], Bookmark).content)
    with closing(History(stored / "federation/north/state")) as history:
        assert history.record.faults() == []
        assert {"approved", "released"} <= {entry.event for entry in history.record.entries()}
        assert bookmark["entries"] > 0
        assert history.record.has(bookmark["entries"], bookmark["head"])


@pytest.mark.parametrize("stored", [STORED / "1"], indirect=True)
def test_shares_in_a_sites_ledger_are_counted_once_without_a_fellow_sites(stored):
    state = stored / "federation/north/state"
    with closing(sqlite3.connect(state / "site.sqlite")) as database, database:
        database.execute("INSERT INTO ledger VALUES ('rows', 2.0, 1.0, 3, 0)")
    for _ in range(2):
        with closing(History(state)) as history:
            assert history.spent("rows")[0].multiplier == pytest.approx(2**0.5, rel=1e-4)
            assert history.spent("pairs")[0].multiplier == NOISE["noise_multiplier"]


def later_database(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 9")


def editing(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new))


def later_program(path):
    program = cv.wire.load(path)
    with mock.patch("covey.ir.storage.FORMAT", 9):
        cv.wire.dump(program, path)


LATER = {
    "message.covey": (editing(b"covey\x01", b"covey\x09"), cv.wire.load),
    "program.covey": (later_program, cv.load_program),
    "run/run.json": (editing(b'"format": 1', b'"format": 9'), lambda p: cv.open_run(p.parent)),
    "table/model.safetensors": (editing(b'_format":"1', b'_format":"9'), load_model),
    "federation/north/state/site.sqlite": (later_database, lambda p: History(p.parent)),
    "federation/coordinator/coordinator.sqlite": (later_database, lambda p: Store(p.parent)),
}


@pytest.mark.parametrize("name", LATER)
def test_what_a_later_release_stored_is_refused_and_left_alone(stored, name):
    (make_later, read), path = LATER[name], stored / name
    make_later(path)
    content = path.read_bytes()
    with pytest.raises(cv.CoveyError, match="newer covey"):
        read(path)
    assert path.read_bytes() == content
