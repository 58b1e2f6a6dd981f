"""Tables at real sites: what a site checks, what leaves it, and the four hospitals."""

import asyncio
import json
import re
import subprocess
import sys
import tomllib
import urllib.request
from contextlib import suppress

import msgspec
import numpy as np
import pandas as pd
import pytest
from bench import Bench
from browser import opened, rows_of
from deployment import Deployment, covey, until
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from studies import heart_disease, job_file, pooled_model, split, visits

import covey as cv
from covey.federation.messages import Cause, Failure
from covey.site.data_sets import read_table
from covey.site.orders import Context, Release
from covey.site.settings import DataSet, PrivacyBudget
from covey.tabular.cells import HELD_OUT, TALLY
from covey.tabular.readings import Survey, decode_reading
from covey.tabular.schema import Column, Notation, Schema
from covey.tabular.study import Study

BUDGET = {"epsilon": 9, "delta": 1e-6}


@pytest.fixture
def federation(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """A job that asks for the texts of a column."""
    path = tmp_path_factory.mktemp("survey") / "visits.toml"
    path.write_text('[data]\nfiles.north = "-"\n[columns]\nward = "category"')
    jobs = []
    with suppress(TypeError):
        Study(path, False, print).statistics(jobs.append)
    return jobs[0]


@pytest.mark.parametrize(
    ("data_set", "cause", "words"),
    [
        ({"file": "lost.csv"}, Cause.DONE, "the texts that at least 5 rows have in 'ward'"),
        ({"file": "a", "fields": ["Ward"]}, Cause.DONE, "It reads the columns 'ward'"),
        ({"file": "a", "fields": ["age"]}, Cause.ROW_TYPE, "which `fields` lacks"),
        ({"file": "rows.npy"}, Cause.ROW_TYPE, "wants a table"),
        ({"file": "a", "budget": BUDGET}, Cause.UNPROTECTED, "counts texts"),
    ],
    ids=["open", "fields", "other fields", "arrays", "budget"],
)
def test_what_a_site_makes_of_a_reading(federation, survey, data_set, cause, words):
    bench = Bench(federation, data={"visits": data_set})
    assert asyncio.run(bench.offer(survey)) is cause
    assert words in covey("review", bench.settings.folder)[1]


def test_a_review_tells_the_owner_what_does_not_fit_the_file_or_the_budget(federation, tmp_path):
    (tmp_path / "visits.toml").write_text(
        '[data]\nfiles.north = "-"\nlabel = "ill"\npositive = 1\n[privacy]\nepsilon = 4\n'
        "[columns]\nage = { range = [20, 80] }\nsex = { range = [0, 1] }\n"
        'ward = { categories = ["eye"] }'
    )
    (tmp_path / "a").write_text("age,sex,ward,ill\n580,M,eye,yes\n30,F,ear,no\n?,1,eye,\n")
    job = Study(tmp_path / "visits.toml", False, print).job(None)
    budget = {"epsilon": 2, "delta": 1e-6}
    data = {"visits": {"file": str(tmp_path / "a"), "budget": budget}, "again": str(tmp_path / "a")}
    bench = Bench(federation, data=data)
    assert asyncio.run(bench.offer(job)) is Cause.DONE
    review = covey("review", bench.settings.folder)[1]
    for words in (
        "2 of the rows have a `sex` that is no number",
        "1 of the rows have a `age` outside 20 to 80",
        "1 of the rows have a `ward` that is none of its categories",
        "0 of 2 labelled rows have a `ill` among ['1']",
        "has spent epsilon 0 of 2",
    ):
        assert words in review
    assert "however few" not in review

    def epsilon(rounds):
        noise = {"noise_multiplier": job.guarantee.budget.multiplier, "sample_rate": 0.1}
        return cv.privacy.epsilon(delta=1e-6, steps=5 * rounds, **noise)

    fitting = int(re.search(r"Only (\d+) of the job's 30 further rounds fit", review)[1])
    assert epsilon(fitting) <= 2 < epsilon(fitting + 1)
    bench.history.spend("visits", Release(job.guarantee.budget.multiplier, 0.1, 5, True))
    review = covey("review", bench.settings.folder)[1]
    assert f"has spent epsilon {epsilon(1):.4g} of 2" in review
    assert f"Only {fitting - 1} of" in review
    found = covey("preflight", bench.settings.folder)[1]
    assert f"has spent epsilon {epsilon(1):.4g} of 2" in found
    assert "`again` has the rows of `visits`" in found


def test_an_approval_says_when_the_policy_still_refuses(federation, survey):
    bench = Bench(federation, data={"visits": "a"}, policy={"metrics": []})
    assert asyncio.run(bench.offer(survey)) is Cause.METRICS
    assert (
        "does not override the policy" in covey("approve", bench.settings.folder, bench.job.id)[1]
    )


def test_a_sites_own_code_keeps_rare_texts_and_hashes_from_the_plan(tmp_path):
    rows = [("north", "common", n) for n in range(5)] + [
        ("North ", "rare", 9),
        ("south", "common", 9),
    ]
    pd.DataFrame(rows, columns=["site", "ward", "id"]).to_csv(tmp_path / "a", index=False)
    schema = Schema({"ward": Column("category"), "id": Column("text")})
    data_set, reading = DataSet(str(tmp_path / "a"), client="site"), Survey(schema, distinct=["id"])
    for least, texts in ((5, [b"common"]), (1, [b"common", b"rare"])):
        table, count = read_table(data_set, reading, Context("north", {}, {}, 0, least))
        _, digests, roles, words, _ = table.columns
        assert count == 6
        assert [word.tobytes().strip(b"\0") for word in words[roles == TALLY]] == texts
        assert digests.any() == (least == 1)


def test_a_site_takes_the_decimal_sign_that_a_job_gives_for_it(tmp_path):
    (tmp_path / "a").write_text("x\ty\n1,016\ta\n")
    reading = Survey(
        Schema({"x": Column("number")}, Notation(decimal={"North": ",", "south": "."}))
    )
    for site, value in (("north", 1.016), ("south", 1016)):
        table, _ = read_table(DataSet(str(tmp_path / "a")), reading, Context(site, {}, {}, 0, 5))
        assert table.columns[0].tolist() == [[value]]


def test_a_job_cannot_rename_columns_to_get_past_fields(tmp_path):
    (tmp_path / "a").write_text("salary,age\n9000,30\n")
    reading = Survey(Schema({"age": Column("number")}, Notation(header=["age", "x"])))
    data_set, context = DataSet(str(tmp_path / "a"), ["age"]), Context("north", {}, {}, 0, 5)
    assert read_table(data_set, reading, context)[0].columns[0].tolist() == [[30]]


def test_a_job_cannot_rename_columns_to_get_at_another_sites_rows(tmp_path):
    (tmp_path / "a").write_text("site,sent to,age\nnorth,south,30\nsouth,north,60\n")
    reading = Survey(Schema({"age": Column("number")}, Notation(header=["p", "site", "q"])))
    data_set, context = DataSet(str(tmp_path / "a"), client="site"), Context("north", {}, {}, 0, 5)
    assert read_table(data_set, reading, context)[0].columns[0].tolist() == [[30]]


def test_one_decimal_sign_for_all_sites_is_not_the_owners_word(tmp_path):
    (tmp_path / "a").write_text("x\ty\n1,016\ta\n")
    reading = Survey(Schema({"x": Column("number")}, Notation(decimal=",")))
    context = Context("north", {}, {}, 0, 5)
    with pytest.raises(Failure) as caught:
        read_table(DataSet(str(tmp_path / "a")), reading, context)
    assert "may be a fraction or thousands" in caught.value.detail.reveal()
    table, _ = read_table(DataSet(str(tmp_path / "a"), decimal="."), reading, context)
    assert table.columns[0].tolist() == [[1016]]


def test_a_job_may_pass_over_a_subheader_but_not_under_a_budget(tmp_path):
    (tmp_path / "a").write_text("x,y\nkg,Response\n1,a\n2,a\n")
    reading = Survey(Schema({"x": Column("number")}, Notation(subheader=["kg"])))
    for limits, rows in (({"fields": ["x"]}, 2), ({"budget": PrivacyBudget(9, 1e-6)}, 3)):
        data_set = DataSet(str(tmp_path / "a"), **limits)
        assert read_table(data_set, reading, Context("north", {}, {}, 0, 5))[1] == rows


def test_a_job_that_covey_0_1_stored_keeps_its_held_out_rows(tmp_path):
    (tmp_path / "a").write_text("y\n" + "".join(f"{i * 7 % 20}\n" for i in range(20)))
    reading = decode_reading(
        b'{"type":"examples","preparation":{"schema":{"columns":{"y":{"kind":"number"}}},'
        b'"label":"y","scales":{"y":{"center":0,"spread":1}}},"split":{"share":0.2}}'
    )
    table, _ = read_table(DataSet(str(tmp_path / "a")), reading, Context("north", {}, {}, 0, 5))
    (roles,) = (column for column in table.columns if column.dtype == np.int8)
    assert np.flatnonzero(roles == HELD_OUT).tolist() == [2, 4, 6, 19]  # as that release gives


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
    table = rows_of(opened(tmp_path / "run/report.html"), "clients")
    assert table[0][:6] == ["Site", "Test rows", "AUC", "alone", "Accuracy", "alone"]
    assert [row[0] for row in table[1:]] == [*data["files"], "All together"]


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
        msgspec.toml.encode(job | {"train": {"rounds": 2}})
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

    viewer, submit = start("jobs", "view"), start("jobs", "submit", path)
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
    assert "the statistics lack west: data error: it cannot read its data" in said
    covey("approve", south, unapproved())
    assert federation.finished(out.strip()).history[-1]["clients"] == 2
    assert [row[0] for row in rows_of(opened(f"{url}/{out.strip()}"), "clients")[1:3]] == [
        "north",
        "south",
    ]

    assert (
        "row 5, column `age`: 'Mrs Secret' is not" in covey("history", federation.root / "west")[1]
    )
    assert covey("jobs", "download", out.strip(), *member, "--out", tmp_path / "run")[0] == 0
    assert "rows unlisted or hidden" in (page := (tmp_path / "run/report.html").read_text())
    assert "Secret" not in page + said + federation.log("coordinator")
    assert "is no survey of these" in covey("stats", path, *member, "--survey", first)[1]
    stats = start("stats", path, "--json")
    covey("approve", south, unapproved())
    age = json.loads(stats.communicate()[0])["columns"]["age"]
    assert age["mean"] == pytest.approx(frame.age[frame.hospital != "west"].mean())
    assert "min" not in age
