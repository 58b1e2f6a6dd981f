"""Trees, cross-validation and scoring at real sites with the default policy."""

import re
from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest
from boosting import INPUTS, patients, study_of
from deployment import covey, until
from studies import Hospitals, refusal, succeeding

import covey as cv
from covey.deploy.table_runs import scores_in
from covey.federation.messages import JobState

NAMES = ["0", "1", "2"]
ROWS = patients(1800, sites=3)
COLUMNS = {"age": "number", "dose": "number", "ward": "category", "ill": "number"}
COLUMNS["patient"] = "text"
TREES = {"kind": "trees", "columns": INPUTS, "group": "patient", "max_depth": 3}


@pytest.fixture(scope="module")
def hospitals(tmp_path_factory):
    tables = {
        "first": ROWS,
        "later": patients(900, 3, seed=1),
        "private": patients(9000, 3, seed=2),
    }
    with Hospitals(tmp_path_factory.mktemp("trees"), NAMES, **tables) as federation:
        yield federation


def test_trees_outlast_kills_and_are_then_scored_on_other_rows(hospitals, tmp_path):
    study = hospitals.study("first", COLUMNS, methods=["train"], wait=300)
    keys = TREES | {"rounds": 24, "folds": 2}
    with ThreadPoolExecutor(1) as threads:
        asked = threads.submit(study.train, "ill", **keys)
        id = until(lambda: (job := hospitals.latest_job()).rounds > 1 and job.id)
        for rounds, name in ((3, "coordinator"), (8, "1")):
            until(lambda n=rounds: hospitals.status(id).done >= n or asked.done())
            hospitals.kill(name)
            if name != "coordinator":
                out = tmp_path / "early"
                assert "stay in the coordinator" in refusal(
                    "jobs", "download", id, "--out", out, "--as", hospitals.alice
                )
            hospitals.start(name)
        run = asked.result()
    expected = study_of(ROWS, tmp_path, min_cell=5).train("ill", **keys)
    assert all(line["masked"] for line in run.history)
    for name, array in expected.weights.items():
        np.testing.assert_array_equal(run.weights[name], array, name)
    assert run.scores.table.equals(expected.scores.table)
    assert run.importance == expected.importance
    later = hospitals.study("later", COLUMNS, methods=["score"], by_site=True)
    found, at_hand = later.score(run, by_client=True), study_of(patients(900, 3, seed=1), tmp_path)
    assert found["auc"] == pytest.approx(at_hand.score(run)["auc"], abs=1e-4)
    assert [*found.by_site.index.unique(0)] == NAMES


@pytest.mark.slow
def test_leaving_sites_out_waits_for_owners_who_are_told_what_it_shows(hospitals):
    study, before = hospitals.study("first", COLUMNS, methods=["train"]), hospitals.latest_job().id
    with ThreadPoolExecutor(1) as threads:
        asked = threads.submit(study.train, "ill", columns=INPUTS, folds="sites", by_client=True)
        id = until(lambda: (job := hospitals.latest_job()).id != before and job.id)
        words = " ".join(hospitals.review("0", id).split())
        hospitals.approve(id)
    assert "Masks do not keep the coordinator from working out this site's own" in words
    assert "the study has no `by_site`" in words
    assert [*asked.result().scores.by_site.value.xs("rows", level=1)] == [600, 600, 600]


def test_noisy_scores_are_paid_from_a_sites_budget(hospitals, tmp_path):
    site = hospitals.root / "0"
    keys = msgspec.toml.decode((site / "site.toml").read_bytes())
    keys["data"]["private"] = {"file": "private.csv", "budget": {"epsilon": 3, "delta": 1e-9}}
    (site / "site.toml").write_bytes(msgspec.toml.encode(keys))
    hospitals.kill("0")
    hospitals.start("0")
    columns = {"age": {"range": [20, 90]}, "dose": {"range": [-13, 13]}}
    columns["ill"] = {"categories": [0, 1]}
    tables = {"columns": columns, "privacy": {"epsilon": 3}, "train": {"rounds": 2}}
    job = hospitals.file("private", data={"label": "ill"}, **tables)
    id = succeeding("jobs", "submit", job, "--as", hospitals.alice).split()[-1]
    cost = re.search(r"cost a row epsilon (\S+)", " ".join(hospitals.review("0", id).split()))
    assert float(cost[1]) == pytest.approx(3, rel=2e-3)
    hospitals.approve(id)
    assert hospitals.end_of(id).state is JobState.FINISHED
    run = cv.open_run(hospitals.run_folder(id))
    assert ["test_auc" in line for line in run.history] == [False, True]
    found = scores_in(run).table.loc["auc"]
    assert (
        found.lower < study_of(patients(9000, 3, seed=2), tmp_path).score(run)["auc"] < found.upper
    )
    assert found.error < 0.15
    assert f"has spent epsilon {cost[1]} of 3" in covey("history", site)[1]
