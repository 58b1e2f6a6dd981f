"""What a study's report says in plain words, and what it says of curves that are coarse."""

import datetime

import docx
import msgspec
import numpy as np
import pytest
from bs4 import BeautifulSoup
from clinical import pooled_glm, study_of, trial
from matplotlib.figure import Figure
from sklearn.metrics import roc_auc_score
from studies import succeeding

from covey.report import scores
from covey.report.figures import draw_scores
from covey.report.results import condition_in_words, section_of
from covey.tabular.findings import CalibrationGroup, Estimate, Scores, Segment

FRAME = trial(7, (80, 150, 300))


def test_a_studys_report_opens_in_plain_words_on_the_page_and_in_word(tmp_path):
    FRAME.to_csv(tmp_path / "rows.csv", index=False)
    about = {"title": "A trial", "purpose": "To learn.", "until": datetime.date(2099, 1, 1)}
    keys = {
        "study": about | {"methods": ["cox", "train"]},
        "data": {"file": "rows.csv", "client": "site"},
        "columns": dict.fromkeys(["age", "days", "event", "died"], "number") | {"sex": "category"},
        "privacy": {"min_cell": 5},
        "analysis": {
            "older": {"method": "count", "where": "age >= 60"},
            "hazard": {"method": "cox", "formula": "Surv(days, event) ~ age"},
            "model": {"method": "train", "label": "died", "columns": ["age", "sex"]},
        },
    }
    (path := tmp_path / "trial.toml").write_bytes(msgspec.toml.encode(keys))
    succeeding("study", "run", path, "--out", out := tmp_path / "out")
    page, model = (
        BeautifulSoup((x / "report.html").read_text(), "html.parser") for x in (out, out / "model")
    )
    word = " ".join(each.text for each in docx.Document(out / "report.docx").paragraphs)
    for text in (page.main.text, word):
        assert "==" not in text
        for words in (
            f"rest on {sum(FRAME.age >= 60)} to 530 rows",
            "3 simulated sites, whose files were at hand: 0, 1 and 2.",
            "whoever ran it could read every row",
            "fewer than 5 rows",
            "keeps to the rows where age \u2265 60.",
            "This asks how age goes with days until event is 1.",
            "A number's hazard ratio is for one unit more of it.",
            "to predict whether died is 1",
        ):
            assert words in text
    assert model.h1.text == "A trial: predicting died"
    assert model.select("#columns th")[-1].text == "Mean (SD), or each category's rows"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return study_of(tmp_path_factory.mktemp("trial"), FRAME)


def test_an_association_is_told_only_if_its_interval_supports_it(study):
    formula = "died ~ age + sex + bmi + treated"
    text = section_of(study.glm(formula, "binomial"), "").opening
    expected, told = pooled_glm(formula, FRAME, "binomial"), []
    compared = {x: f"one unit more of {x}" for x in ("age", "bmi", "treated")}
    for name, words in (compared | {"sex[T.M]": "sex being M rather than F"}).items():
        low, high = expected.conf_int().loc[name]
        told.append(low * high > 0)
        way = "higher" if low > 0 else "lower"
        assert (f"With {words}, the odds are {way}: odds ratio" in text) == told[-1]
        assert (words in text.partition("no clear association")[2]) != told[-1]
    assert set(told) == {True, False}


@pytest.mark.parametrize("terms", ["age + I(age^2)", "age * sex", "ns(age, df=2)", "0 + sex"])
def test_a_term_that_means_nothing_alone_is_not_read_alone(study, terms):
    text = section_of(study.glm(f"pressure ~ {terms}"), "").opening
    assert ("With " in text, "only together with others" in text) == (False, True)


def test_an_inverse_link_turns_the_direction_round(study):
    fit = study.glm("pressure ~ age", "gamma")
    assert fit.params["age"] < 0 < FRAME.pressure.corr(FRAME.age)
    assert "the mean is higher" in section_of(fit, "").opening


def test_a_quoted_value_keeps_its_signs():
    assert condition_in_words("`a==b` != '>=1' and c == 2") == "`a==b` is not '>=1' and c is 2"


def scored(risks, y, edges):
    places = np.digitize(risks, edges)
    segments = [
        Segment(edge, *np.bincount(y[places == i], minlength=2).tolist())
        for i, edge in enumerate([0, *edges])
    ]
    groups = [CalibrationGroup(9, 0.5, Estimate(0.5, 0.2, 0.8))] * min(len(segments), 10)
    auc = {"auc": Estimate(roc_auc_score(y, risks))}
    return Scores("rows", "y", ["0", "1"], 3, len(y), auc, None, segments, groups, least=5)


def test_curves_that_merging_has_made_coarse_say_so():
    risks, chances = np.random.default_rng(0).random((2, 1000))
    y = (chances < risks) * 1
    (note,) = scores.notes_on(coarse := scored(risks, y, [0.5]))
    assert f"drawn ROC curve is {roc_auc_score(y, risks >= 0.5):.3f}" in note
    assert all("merged" in curve.remark for curve in scores.curves_of(coarse))
    draw_scores(figure := Figure(), scores.curves_of(coarse))
    assert "merged" in figure.get_supxlabel()
    assert "there are no curves" in scores.notes_on(scored(risks, y, []))[0]
    fine, tied = scored(risks, y, np.arange(1, 40) / 40), scored(risks.round(), y, [0.5])
    assert scores.notes_on(fine) == scores.notes_on(tied) == []
