"""Tables at real sites: what a site checks, what leaves it, and the four hospitals."""

import asyncio
import json
import re
import shutil
import subprocess
import sys
import tomllib
import urllib.request

import msgspec
import numpy as np
import pandas as pd
import pytest
from bench import Bench
from browser import opened, rows_of
from deployment import Deployment, covey, until
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from studies import heart_disease, job_file, pooled_model, question_offer, split, visits

import covey as cv
from covey.deploy.questions import question_in
from covey.federation.messages import Cause, Failure
from covey.site.orders import Release
from covey.site.settings import DataSet, PrivacyBudget
from covey.site.tables import Tables
from covey.tabular.cells import Split
from covey.tabular.schema import Column, Notation, Schema

BUDGET = {"epsilon": 9, "delta": 1e-6}


@pytest.fixture
def federation(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def question(tmp_path_factory):
    """A job that asks for the texts of a column."""
    path = tmp_path_factory.mktemp("question") / "visits.toml"
    path.write_text('[data]\nfiles.north = "-"\n[columns]\nward = "category"')
    return question_offer(path)


@pytest.mark.parametrize(
    ("data_set", "cause", "words"),
    [
        ({"file": "lost.csv"}, Cause.DONE, "No result rests on fewer than 5 rows of this site"),
        ({"file": "a", "fields": ["Ward"]}, Cause.DONE, "'ward' (category)"),
        ({"file": "a", "fields": ["age"]}, Cause.ROW_TYPE, "which `fields` lacks"),
        ({"file": "rows.npy"}, Cause.ROW_TYPE, "wants a table"),
        ({"file": "a", "budget": BUDGET}, Cause.UNPROTECTED, "sums without noise"),
    ],
    ids=["open", "fields", "other fields", "arrays", "budget"],
)
def test_what_a_site_makes_of_a_question(federation, question, data_set, cause, words):
    bench = Bench(federation, data={"visits": data_set})
    assert asyncio.run(bench.ask_question(question)) is cause
    assert words in covey("review", bench.settings.folder)[1]


def test_a_review_tells_the_owner_what_does_not_fit_the_file_or_the_budget(federation, tmp_path):
    (tmp_path / "visits.toml").write_text(
        '[data]\nfiles.north = "-"\nlabel = "ill"\npositive = 1\n[privacy]\nepsilon = 4\n'
        "[columns]\nage = { range = [20, 80] }\nsex = { range = [0, 1] }\n"
        'ward = { categories = ["eye"] }'
    )
    (tmp_path / "a").write_text("age,sex,ward,ill\n580,M,eye,yes\n30,F,ear,no\n?,1,eye,\n")
    offer = question_offer(tmp_path / "visits.toml", "train")
    multiplier = question_in(offer).rules.noise.multiplier
    budget = {"epsilon": 2, "delta": 1e-6}
    data = {"visits": {"file": str(tmp_path / "a"), "budget": budget}, "again": str(tmp_path / "a")}
    bench = Bench(federation, data=data)
    assert asyncio.run(bench.ask_question(offer)) is Cause.DONE
    review = covey("review", bench.settings.folder)[1]
    for words in (
        "2 of the rows have a `sex` that is no number",
        "1 of the rows have a `age` outside 20 to 80",
        "1 of the rows have a `ward` that is none of its categories",
        "0 of 2 labelled rows have a `ill` among ['1']",
        "has spent epsilon 0 of 2",
    ):
        assert words in review

    def epsilon(rounds):
        noise = {"noise_multiplier": multiplier, "sample_rate": 0.1}
        return cv.privacy.epsilon(delta=1e-6, steps=5 * rounds, **noise)

    fitting = int(re.search(r"Only (\d+) of the job's 30 further rounds fit", review)[1])
    assert epsilon(fitting) <= 2 < epsilon(fitting + 1)
    bench.history.spend("visits", Release(multiplier, 0.1, 5, True))
    review = covey("review", bench.settings.folder)[1]
    assert f"has spent epsilon {epsilon(1):.4g} of 2" in review
    assert f"Only {fitting - 1} of" in review
    found = covey("preflight", bench.settings.folder)[1]
    assert f"has spent epsilon {epsilon(1):.4g} of 2" in found
    assert "`again` has the rows of `visits`" in found


def test_an_approval_says_when_the_policy_still_refuses(federation, question):
    bench = Bench(federation, data={"visits": "a"}, policy={"metrics": []})
    assert asyncio.run(bench.ask_question(question)) is Cause.METRICS
    assert (
        "does not override the policy" in covey("approve", bench.settings.folder, bench.job.id)[1]
    )


def read(tmp_path, content, column, site="north", own=(), **notation):
    """A number column as a site reads it. `own` has its owner's settings."""
    (tmp_path / "a").write_text(content)
    schema = Schema({column: Column("number")}, Notation(**notation))
    cells = Tables(site).read(DataSet(str(tmp_path / "a"), **dict(own)), tmp_path / "a", schema)[1]
    return np.asarray(cells.numbers[column]).tolist()


def test_a_site_takes_the_decimal_sign_that_a_job_gives_for_it(tmp_path):
    signs = {"North": ",", "south": "."}
    for site, value in (("north", 1.016), ("south", 1016)):
        assert read(tmp_path, "x\ty\n1,016\ta\n", "x", site, decimal=signs) == [value]


def test_a_job_cannot_rename_columns_to_get_past_fields(tmp_path):
    own = {"fields": ["age"]}
    assert read(tmp_path, "salary,age\n9000,30\n", "age", own=own, header=["age", "x"]) == [30]


def test_a_job_cannot_rename_columns_to_get_at_another_sites_rows(tmp_path):
    content = "site,sent to,age\nnorth,south,30\nsouth,north,60\nNorth ,south,40\n"
    assert read(tmp_path, content, "age", own={"client": "site"}, header=["p", "site", "q"]) == [
        30,
        40,
    ]


def test_one_decimal_sign_for_all_sites_is_not_the_owners_word(tmp_path):
    with pytest.raises(Failure) as caught:
        read(tmp_path, "x\ty\n1,016\ta\n", "x", decimal=",")
    assert "may be a fraction or thousands" in caught.value.detail.reveal()
    assert read(tmp_path, "x\ty\n1,016\ta\n", "x", own={"decimal": "."}, decimal=",") == [1016]


def test_a_job_may_pass_over_a_subheader_but_not_under_a_budget(tmp_path):
    for own, rows in (({"fields": ["x"]}, 2), ({"budget": PrivacyBudget(9, 1e-6)}, 3)):
        assert (
            len(read(tmp_path, "x,y\nkg,Response\n1,a\n2,a\n", "x", own=own, subheader=["kg"]))
            == rows
        )


def test_a_run_that_covey_0_1_stored_keeps_its_held_out_rows():
    is_held = Split(0.2, 0, "position").held_out(np.zeros(20), np.ones(20, bool))
    assert np.flatnonzero(is_held).tolist() == [2, 4, 6, 19]  # as that release gives


def test_four_hospitals_get_the_pooled_model_through_secure_sums(shared, tmp_path):
    path = heart_disease(shared, tmp_path)
    code, out = covey("rehearse", path, "--out", tmp_path / "run")
    assert code == 0, out
    data = tomllib.loads(path.read_text())["data"]
    marks = {
        name: ["?"] + [0] * (name in ("cholesterol", "blood pressure")) for name in data["header"]
    }
    frame = pd.concat(
        [
            pd.read_csv(tmp_path / file, names=data["header"], na_values=marks).assign(site=site)
            for site, file in data["files"].items()
        ],
        ignore_index=True,
    )
    categories = ["chest pain", "ECG", "ST slope", "thallium"]
    numbers = [name for name in data["header"][:-1] if name not in categories]
    train, test = split(frame, "site", "disease", numbers, categories)
    model = pooled_model(LogisticRegression(tol=1e-8, max_iter=1000), numbers, categories)
    model.fit(train, train.disease > 0)
    accuracy = model.score(test, test.disease > 0)
    area = roc_auc_score(test.disease > 0, model.decision_function(test))
    last = cv.open_run(tmp_path / "run").history[-1]
    print("covey", last["test_accuracy"], last["test_auc"], "pooled", accuracy, area)
    assert (last["masked"], last["clients"]) == (True, 4)
    assert (last["test_accuracy"], last["test_auc"]) == pytest.approx((accuracy, area), abs=0.002)
    assert "round 1/25 " in out  # Newton's most, which is known only once the columns are
    shutil.rmtree(tmp_path / "run/rehearsal")  # as in a copy for a colleague
    assert covey("report", tmp_path / "run")[0] == 0
    page = opened(tmp_path / "run/report.html")
    assert rows_of(page, "site-scores")[0][:3] == ["Site", "Rows", "AUC"]
    assert [name.text for name in page.select("#sharing bdi")] == ["All together", *data["files"]]
    assert "rehearsal on one machine" in page.select_one("#seen").text
    counts = pd.crosstab(test.site, test.disease > 0)
    assert counts.loc["Switzerland"].min() < 5  # and Long Beach is hidden to cover it
    shown = {site: counts.loc[site].tolist() for site in ("Cleveland", "Budapest")}
    assert last["scores"]["classes_by_site"] == shown


@pytest.mark.slow
def test_a_rehearsal_on_one_file_equals_a_simulation_and_resumes(tmp_path):
    frame = visits().query("hospital != 'west'")
    for rounds in (2, 4):
        path = job_file(tmp_path, frame, train={"rounds": rounds})
        code, out = covey("rehearse", path, "--out", tmp_path / "rehearsed")
        assert code == 0, out
    assert covey("simulate", path, "--out", tmp_path / "simulated")[0] == 0
    rehearsed, simulated = (cv.open_run(tmp_path / name) for name in ("rehearsed", "simulated"))
    np.testing.assert_allclose(
        rehearsed.weights["weights_0"], simulated.weights["weights_0"], atol=1e-4
    )
    assert rehearsed.by_client["north"] == pytest.approx(simulated.by_client["north"], abs=1e-3)


@pytest.mark.slow
def test_a_federation_with_no_file_at_hand_and_its_live_view(federation, tmp_path):
    frame = visits()
    frame.loc[frame.index[frame.hospital == "north"][:2], "ward"] = "Secret ward"
    files = {name: rows.astype({"age": object}) for name, rows in frame.groupby("hospital")}
    files["west"].iloc[3, 1] = "Mrs Secret"
    federation.start("coordinator")
    for name, rows in files.items():
        policy = {"approve_from": []} if name == "south" else {}
        rows.to_csv(
            federation.add_site(name, data={"visits": "v.txt"}, policy=policy) / "v.txt", sep=";"
        )
        federation.start(name)
    job = {"data": {"label": "outcome"}, "columns": {"age": "number", "ward": "category"}}
    (path := tmp_path / "visits.toml").write_bytes(
        msgspec.toml.encode(job | {"train": {"rounds": 2}, "privacy": {"secure": False}})
    )
    member, south = ("--as", federation.admin), federation.root / "south"
    until(lambda: covey("jobs", "sites", *member)[1].count("visits") == 3, pause=0.5)
    assert "has 20 rows of patient id, age" in covey("preflight", federation.root / "west")[1]

    def start(*args):
        command = [sys.executable, "-m", "covey", *map(str, (*args, *member))]
        pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
        federation.enter_context(process := subprocess.Popen(command, text=True, **pipes))
        federation.callback(process.kill)
        return process

    def unapproved():
        out = until(
            lambda: "covey approve" in (out := covey("review", south)[1]) and out, pause=0.5
        )
        return out.split("covey approve")[1].split()[1]

    viewer, submit = start("jobs", "view"), start("jobs", "submit", path, "--quorum", 2)
    url, first = viewer.stdout.readline().strip(), unapproved()
    until(lambda: "not approved" in federation.status(first).note, pause=0.5)
    assert rows_of(opened(url), "jobs")[1][-1] == "south"
    assert rows_of(opened(f"{url}/{first}"), "sites")[1][:2] == [
        "south",
        "its owner has not approved the job",
    ]
    with pytest.raises(urllib.error.HTTPError, match="404") as refusal:
        urllib.request.urlopen(url.replace("/view", "x/view"))
    refusal.value.close()
    covey("approve", south, first)
    out, said = submit.communicate()
    said += covey("jobs", "watch", first, *member)[1]
    assert "left out west: data error: it cannot read its data" in said
    assert "`ward` is left out of the model" in said
    assert federation.finished(out.strip()).history[-1]["clients"] == 2
    page = opened(f"{url}/{out.strip()}")
    assert [name.text for name in page.select("#sharing bdi")[1:3]] == ["north", "south"]
    assert page.select("svg[tabindex]")  # so the script ran, under the relay's policy

    assert (
        "row 5, column `age`: 'Mrs Secret' is not" in covey("history", federation.root / "west")[1]
    )
    assert covey("jobs", "download", out.strip(), *member, "--out", tmp_path / "run")[0] == 0
    assert "rows unlisted or hidden" in (page := (tmp_path / "run/report.html").read_text())
    assert "Secret" not in page + said + federation.log("coordinator")
    assert "is not of these columns" in covey("stats", path, *member, "--survey", first)[1]
    stats = start("stats", path, "--json", "--quorum", 2)
    covey("approve", south, unapproved())
    age = json.loads(stats.communicate()[0])["columns"]["age"]
    assert age["mean"] == pytest.approx(frame.age[frame.hospital != "west"].mean())
    assert "min" not in age
