"""A study on files at hand, in a rehearsal and at real sites, with one approval."""

import asyncio
import datetime
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from deployment import until
from studies import Hospitals, job_file, refusal, succeeding, visits

import covey as cv
from covey.deploy.job_files import load_table

SITES = ["north", "south", "east"]
COLUMNS = {"age": "number", "dose": "number", "ward": "category", "outcome": "category"}
FRAME = visits(900)[20:].drop(columns="hospital").assign(site=np.arange(880) % 3)


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    with Hospitals(tmp_path_factory.mktemp("sites"), SITES, visits=FRAME) as hospitals:
        yield hospitals


@pytest.fixture
def at_hand(tmp_path):
    FRAME.to_csv(tmp_path / "all.csv", index=False)
    others = ["patient id", "year", "cost", "stage"]
    return cv.Study(file=tmp_path / "all.csv", client="site", min_cell=5, ignore=others)


def ten_answers(study):
    older = study.where("age >= 40").derive(high="dose > 1200", band="cut(age, [0, 60, inf])")
    return [
        study.count(),
        study.stats(),
        older.count(),
        older.stats(["high", "band"]),
        older.where("ward == 'B'").count(),
        study.stats("age", quantiles=[0.5]),
        study.stats(["age", "dose"], correlations=True),
        study.where("outcome == 'ill'").stats("dose"),
        older.train("outcome", columns=["age", "high"], held_out=0).weights["weights_0"].tolist(),
        study.train("age", kind="linear", held_out=0).weights["weights_0"].tolist(),
    ]


def assert_alike(found, expected):
    texts = [json.dumps(each) for each in (found, expected)]
    numbers = [list(map(float, re.findall(NUMBER, text))) for text in texts]
    assert re.sub(NUMBER, "", texts[0]) == re.sub(NUMBER, "", texts[1])
    assert numbers[0] == pytest.approx(numbers[1], rel=1e-9, abs=1e-12)


NUMBER = r"-?\d[\d.]*(?:e-?\d+)?"


def test_ten_questions_take_three_approvals_and_equal_those_at_hand(sites, at_hand):
    id = sites.propose("visits", COLUMNS)
    review = sites.review("south", id)
    headings = re.findall(r"(?m)^  (\w.*):$", review)
    assert headings == [
        "Who asks, and why",
        "Which columns",
        "Which rows",
        "What leaves",
        "Who can see it",
        "Until when",
    ]
    for words in ("alice, who has signed it", "To learn.", "'dose' (number)", "2099-01-01"):
        assert words in review.partition("Its hash is")[0]
    sites.approve(id)
    found = ten_answers(cv.Study.connect(sites.alice, id, wait=30))
    assert_alike(found, ten_answers(at_hand))
    assert (found[0], found[2]) == (880, (FRAME.age >= 40).sum())
    assert found[1]["columns"]["dose"]["mean"] == pytest.approx(FRAME.dose.mean(), abs=1e-9)
    assert found[5]["columns"]["age"]["quantiles"] == {"0.5": FRAME.age.median()}


@pytest.mark.slow
def test_a_rehearsal_gives_the_same_answers_and_refuses_what_would_wait(at_hand, tmp_path):
    with at_hand.rehearse() as rehearsed:
        assert_alike(ten_answers(rehearsed), ten_answers(at_hand))
        with pytest.raises(cv.CoveyError, match="could give those rows away"):
            rehearsed.where(f"missing(dose) or dose < {FRAME.dose.max()}").count()
        assert rehearsed.count() == 880
        rehearsed.train("outcome", columns=["age"], out=tmp_path / "model")
    assert "rehearsal on one machine" in (tmp_path / "model/report.html").read_text()


@pytest.mark.parametrize(
    ("ask", "why"),
    [
        (lambda study: study.where("cost > 5000").count(), "columns do not include `cost`"),
        (
            lambda study: study.train("outcome", held_out=0),
            "`train` is not among the study's methods",
        ),
    ],
    ids=["column", "method"],
)
def test_a_question_outside_the_study_waits_and_says_why_to_both_sides(sites, caplog, ask, why):
    study = sites.study("visits", COLUMNS, methods=["stats"])
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(ask, study)
        job = until(lambda: "outside the study" in (job := sites.latest_job()).note and job)
        assert why in caplog.text
        assert why in sites.review("east", job.id)
        assert not answer.done()
        sites.approve(job.id)
        assert answer.result(60)


def test_an_owner_withdraws_at_any_time_even_from_a_notebook(sites):
    sites.approve(id := sites.propose("visits", COLUMNS, data={"where": "age >= 40"}))

    async def in_a_notebook():
        return cv.Study.connect(sites.alice, id, wait=30).count()

    assert asyncio.run(in_a_notebook()) == (FRAME.age >= 40).sum()
    succeeding("decline", sites.root / "east", id)
    with pytest.raises(cv.CoveyError, match="east: its owner has declined"):
        asyncio.run(in_a_notebook())
    succeeding("jobs", "cancel", id, "--as", sites.alice)
    with pytest.raises(cv.CoveyError, match="is cancelled"):
        cv.Study.connect(sites.alice, id)


ANALYSES = {
    "older": {"method": "stats", "where": "age >= 40", "columns": ["age", "ward"]},
    "all": {"method": "count"},
    "model": {"method": "train", "label": "outcome", "columns": ["age"], "held_out": 0},
    "few": {"method": "count", "where": f"dose == {FRAME.dose.max()}"},
}


def test_a_study_runs_into_a_report_and_tables_at_sites_as_at_hand(sites, tmp_path):
    FRAME.to_csv(tmp_path / "all.csv", index=False)
    data = {"file": str(tmp_path / "all.csv"), "client": "site"}
    sites.approve(
        sites.propose("visits", COLUMNS, data=data, analysis=ANALYSES, privacy={"min_cell": 5})
    )
    for name, flags in {"here": [], "there": ["--as", sites.alice]}.items():
        out = refusal("study", "run", sites.root / "visits.toml", "--out", tmp_path / name, *flags)
        assert "there is no result for few" in out
    names = sorted(path.name for path in (tmp_path / "there").glob("*.csv"))
    assert names == [
        "all.count.csv",
        "model.scores.csv",
        "model.weights.csv",
        "older.categories.csv",
        "older.numbers.csv",
    ]
    for name in names:
        here, there = (pd.read_csv(tmp_path / place / name) for place in ("here", "there"))
        pd.testing.assert_frame_equal(here, there, rtol=1e-9)
    assert there["mean"].tolist() == pytest.approx([FRAME.age[FRAME.age >= 40].mean()])
    page = (tmp_path / "there/report.html").read_text()
    assert all(words in page for words in ("To learn.", "880 rows", "fewer than 5 rows"))
    assert "is not empty" in refusal(
        "study", "run", sites.root / "visits.toml", "--out", tmp_path / "here"
    )
    path = sites.root / "visits.toml"
    path.write_text(path.read_text().replace("age >= 40", "agee >= 40"))
    out = refusal("study", "propose", path, "--as", sites.alice)
    assert "`agee` is not under [columns]. Did you mean `age`?" in out


def test_a_categorys_weight_is_its_log_odds_ratio_against_the_first(tmp_path):
    frame = visits().query("ward != 'D'")
    study = {"title": "T", "purpose": "P", "until": datetime.date(2099, 1, 1), "methods": ["train"]}
    fit = {"method": "train", "columns": ["ward"], "l2": 0, "held_out": 0}
    path = job_file(tmp_path, frame, study=study, columns=COLUMNS, analysis={"a": fit})
    succeeding("study", "run", path, "--out", tmp_path / "out")
    found = dict(pd.read_csv(tmp_path / "out/a.weights.csv").to_numpy())
    odds = (counts := pd.crosstab(frame.ward, frame.outcome)).well / counts.Ill
    ratios = {f"ward = {ward}, against A": np.log(odds[ward] / odds.A) for ward in "BC"}
    assert found == pytest.approx(ratios, abs=1e-6)


def test_a_question_about_another_column_leaves_the_study_as_it_was(tmp_path):
    (path := tmp_path / "rows.toml").write_text('[data]\nname = "rows"\n[columns]\nage = "number"')
    table = load_table(path, False, print)
    table.stats(table.spec.stats, ["sex"])
    assert table.where("sex == 'F'").count().selection.schema.columns["sex"].kind == "category"


def test_a_files_text_stays_text_in_a_notebook_a_report_and_a_spreadsheet(tmp_path):
    frame = visits().assign(ward=["=1+1", "<script>x</script>"] * 200)
    study = {
        "title": "<b>T",
        "purpose": "<i>",
        "until": datetime.date(2099, 1, 1),
        "methods": ["stats"],
    }
    path = job_file(
        tmp_path, frame, study=study, columns=COLUMNS, analysis={"a": {"method": "stats"}}
    )
    succeeding("study", "run", path, "--out", tmp_path / "out")
    assert "'=1+1" in pd.read_csv(tmp_path / "out/a.categories.csv").category.tolist()
    own = cv.Study(tmp_path / "visits.csv", "hospital").where("ward != '<b>'")
    pages = [
        own._repr_html_(),
        own.stats()._repr_html_(),
        (tmp_path / "out/report.html").read_text(),
    ]
    assert [re.findall("<(?:script|b|i)>", page) for page in pages] == [[]] * 3
    assert all("&lt;" in page for page in pages)
    assert "test_auc" in own.train("outcome", columns="age")._repr_html_()


def test_files_at_hand_hide_nothing_and_tell_what_sites_would(tmp_path, caplog):
    FRAME.to_csv(tmp_path / "all.csv", index=False)
    study = cv.Study(tmp_path / "all.csv", "site")
    assert study.where(f"dose == {FRAME.dose.max()}").count() == 1
    assert "at sites with the default rules, the question would fail" in caplog.text
    assert study.stats("age")["columns"]["age"]["max"] == FRAME.age.max()


def test_a_rehearsal_tells_what_default_sites_would_refuse(tmp_path):
    frame = visits().query("hospital != 'west'")
    frame = frame[(frame.hospital == "north") | (frame.groupby("hospital").cumcount() < 8)]
    out = succeeding("stats", job_file(tmp_path, frame), "--rehearse")
    assert "north, south would refuse the job: its quorum is 2, and min_quorum is 3" in out
    assert "south would refuse the job: it has 8 rows, and min_rows is 10" in out


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda study: study.stats(quantile=[0.5]), "no setting `quantile`. There are quantiles,"),
        (lambda study: study.stats(bins="ten"), "Expected `int | null`, got `str` - at `bins`"),
        (lambda study: study.train(), "name the column to predict"),
        (
            lambda study: study.train("outcome", kind="forest"),
            '"logistic", "linear", "mlp" or "trees"',
        ),
        (lambda study: study.derive(age="dose"), "there is a column `age` already"),
        (lambda study: cv.Study("a.csv"), "needs the `client` column"),
    ],
)
def test_mistakes_name_the_way_out(at_hand, ask, words):
    with pytest.raises(cv.CoveyError) as caught:
        ask(at_hand)
    assert words in str(caught.value)
