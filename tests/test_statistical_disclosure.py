"""The disclosure rules for regressions, first tables and curves."""

import msgspec
import numpy as np
import pandas as pd
import pytest
from clinical import assert_fit, pooled_glm, study_of, trial
from msgspec.structs import replace

import covey as cv
from covey.tabular.arguments import PropensityWeights
from covey.tabular.methods.regression import design
from covey.tabular.question import Question, decoded
from covey.tabular.sums import summed_exactly

FRAME = trial(5, (60, 100, 140, 200))
PLACE = np.arange(len(FRAME))
FRAME = FRAME.assign(
    hiv=np.where(PLACE < 2, "yes", "no"),
    flag=1 * (PLACE == 0),
    twin=np.where(PLACE < 3, 1 - FRAME.treated, FRAME.treated),
    male=1 * (FRAME.sex == "M"),
    both=FRAME.treated + (FRAME.sex == "M") + (PLACE < 2),
    near=FRAME.bmi + (PLACE < 3),
    outlier=np.where(PLACE == 7, 1e4, FRAME.bmi),
    ward=np.where(
        ((FRAME.sex == "F") & (PLACE % 5 == 0)) | (FRAME.sex.eq("M").idxmax() == PLACE),
        "ICU",
        "general",
    ),
    unit=np.where(
        ((FRAME.died == 0) & (PLACE % 9 == 0)) | (FRAME.died.idxmax() == PLACE), "day", "main"
    ),
    gap=FRAME.bmi.where(PLACE > 1),
)
FRAME["grade"] = np.where(PLACE < 3, 2, np.array([0, 1, 3])[PLACE % 3])
FRAME["double"] = 1 + (FRAME.ward == "ICU")
FRAME["varied"] = np.where(FRAME.ward == "ICU", FRAME.weight + 1, 1)
# It leaves out one man and half the women, and one row of the first site and half of the others.
FRAME["fewer"] = 1 * np.where(FRAME.sex == "M", FRAME.ward != "ICU", PLACE % 2)
FRAME["chosen"] = 1 * np.where(FRAME.site == 0, PLACE > 0, PLACE % 2)


@pytest.fixture
def study(tmp_path):
    return study_of(tmp_path, FRAME)


@pytest.mark.parametrize(
    ("formula", "keys", "words"),
    [
        ("cost ~ age + hiv", {}, "a level of it has fewer than 5"),
        ("cost ~ age + flag", {}, "`flag` is refused"),
        ("flag ~ age", {}, "`flag` is refused"),
        ("cost ~ age + I(bmi + (bmi > 37))", {}, "condition or a bend"),
        ("cost ~ age + treated + twin", {}, "set `treated` apart from `twin`"),
        ("cost ~ age + treated + male + both", {}, "would decide the estimate"),
        ("cost ~ bmi + near", {}, "would decide the estimate of `near`"),
        ("cost ~ age + outlier", {}, "would decide the estimate of `outlier`"),
        ("cost ~ age + sex * ward", {}, "the table of `sex` by `ward`"),
        ("died ~ unit", {"family": "binomial"}, "the table of `unit` by `died`"),
        (
            f"cost ~ bs(bmi, knots={np.sort(FRAME.bmi)[[250, 252]].tolist()})",
            {},
            "the table of `bs",
        ),
        ("cost ~ C(age) * stage", {}, "fewer than 5|need"),
        ("died ~ sex * ward + age", {"family": "binomial"}, "the table of `sex` by `ward`"),
        ("died ~ unit + I(age * (unit == 'main'))", {"family": "binomial"}, "`unit` by `died`"),
        ("cost ~ grade + I(grade^2) + I(grade^3)", {}, "a coefficient for each value of `grade`"),
        ("twin ~ treated + age", {}, "set `treated` apart from `twin`"),
        ("near ~ offset(bmi)", {}, "misses only fewer than 5"),
        ("cost ~ sex", {"weights": "double"}, "apart in the table of `sex` by `double`"),
        ("cost ~ sex", {"weights": "varied"}, "single out fewer than 5 rows among `sex`"),
        ("cost ~ age", {"weights": "outlier"}, "single out fewer than 5"),
        ("visits ~ offset(outlier / 100)", {"family": "poisson"}, "fewer than 5"),
    ],
)
def test_a_model_that_tells_of_a_few_rows_is_refused(study, formula, keys, words):
    with pytest.raises(cv.CoveyError, match=words):
        study.glm(formula, **keys)


def test_so_is_any_other_kind_of_model(study):
    for ask in (
        lambda x: study.cox(f"Surv(days, event) ~ {x}"),
        lambda x: study.mixed(f"cost ~ {x}"),
    ):
        for terms in ("age + hiv", "bmi + near", "treated + twin"):
            with pytest.raises(cv.CoveyError, match="fewer than 5"):
                ask(terms)
    with pytest.raises(cv.CoveyError, match=r"set `treated` apart from `category\(twin"):
        study.cox("Surv(days, event) ~ treated + strata(twin)")


def test_a_model_needs_three_rows_for_each_coefficient(tmp_path):
    study = study_of(tmp_path, FRAME[::36])
    with pytest.raises(cv.CoveyError, match="5 coefficients need 15 rows"):
        study.glm("cost ~ age + bmi + years + weight")


def test_a_small_cross_count_suppresses_only_the_covariance(study):
    fit = study.glm("cost ~ age + sex + ward")
    assert_fit(fit, pooled_glm("cost ~ age + sex + ward", FRAME))
    with pytest.raises(cv.CoveyError, match="covariance is suppressed"):
        fit.cov_params()
    assert fit._found.covariance is None


def test_a_few_dropped_rows_are_not_counted_and_two_fits_cannot_be_subtracted(study):
    fit = study.glm("cost ~ gap")
    assert (fit.nobs, fit.dropped, fit.flow.rows.tolist()) == (
        498,
        {"gap": None},
        [None, None, 498],
    )
    assert fit.notes == ["left out fewer than 5 rows with no gap"]
    with pytest.raises(cv.CoveyError, match="could give those rows away"):
        study.glm("cost ~ bmi")
    assert study.where("not missing(gap)").glm("cost ~ bmi").nobs == 498


def test_a_small_step_of_the_flow_does_not_follow_from_the_others(tmp_path):
    young, older = (((FRAME.flag == 0) & x).sum() for x in (FRAME.age <= 40, FRAME.age > 40))
    for is_counted, steps in ((False, [None, None, young]), (True, [None] * 3)):
        study = study_of(tmp_path, FRAME)
        assert not is_counted or study.count() == 500
        fit = study.where("flag == 0").where("age > 40").glm("cost ~ bmi")
        assert fit.flow.rows.tolist() == [*steps, older]


def test_a_small_cell_is_hidden_in_every_group_with_its_tests(study):
    found = study.describe(["ward", "hiv", "flag", "gap", "stage"], by="sex")
    for name in ("ward", "hiv", "flag"):
        assert set(found.crosstab(name).to_numpy().ravel()) == {None}
        assert found.smd.unweighted[name] is None
    assert "yes" not in found.summary()
    assert set(found.tests.index.get_level_values(0)) == {"stage"}
    gap = found.numbers.loc["gap"]
    assert {*gap["count"], *gap["missing"]} == {None}
    assert gap["mean"]["F"] == pytest.approx(FRAME.gap[FRAME.sex == "F"].mean())
    with pytest.raises(cv.CoveyError, match="a level of it has fewer than 5"):
        study.describe("age", by="hiv")


def test_a_groups_mean_that_is_hidden_does_not_follow_from_the_others(tmp_path):
    frame = FRAME.assign(
        dose=FRAME.bmi.where((FRAME.stage != "I") | (FRAME.groupby("stage").cumcount() < 2))
    )
    numbers = study_of(tmp_path, frame).describe("dose", by="stage").numbers
    assert {*numbers["mean"], *numbers["median"], *numbers["count"]} == {None}


def test_groups_are_compared_with_earlier_results(study):
    edge = FRAME.bmi.sort_values().iloc[250]
    study.derive(heavy=f"bmi > {edge}").describe("cost", by="heavy")
    with pytest.raises(cv.CoveyError, match="fewer than 5"):
        study.derive(heavy=f"bmi >= {edge}").describe("cost", by="heavy")
    with pytest.raises(cv.CoveyError, match="fewer than 5"):
        study.glm(f"cost ~ I(bmi >= {edge}) + age")


def test_a_curve_cannot_be_read_day_by_day(study):
    counts = FRAME.days[FRAME.event == 1].value_counts()
    day = next(day for day in range(25, 50) if 0 < counts.get(day, 0) < 5)
    first, second = (study.kaplan_meier("Surv(days, event) ~ 1", times=[t]) for t in (day - 1, day))
    assert (first.table.survival[0] > 0, second.table.survival[0]) == (True, None)


def test_a_group_with_few_events_has_no_curve_and_no_test(tmp_path):
    frame = FRAME.assign(
        event=FRAME.event * ((FRAME.sex == "F") | (FRAME.groupby(["sex", "event"]).cumcount() < 3))
    )
    found = study_of(tmp_path, frame).kaplan_meier("Surv(days, event) ~ sex")
    assert (found.logrank, found.medians.events["M"]) == (None, None)
    assert set(found.table.query("group == 'M'").survival) == {None}


def test_forged_propensity_weights_single_out_nobody(study):
    honest = study.glm("treated ~ bmi", "binomial").propensity_weights("att")
    model = replace(honest.model, params=[-3 * FRAME.bmi[FRAME.treated == 0].max() + 20, 3.0])
    forged = PropensityWeights(model, honest.columns)
    with pytest.raises(cv.CoveyError, match="single out"):
        study.describe("cost", by="treated", weights=forged)
    with pytest.raises(cv.CoveyError, match="single out"):
        study.glm("cost ~ treated", weights=forged)


def test_a_small_site_is_pooled_but_never_shown_alone(tmp_path):
    frame = trial(6, (2, 100, 140, 200))
    study = study_of(tmp_path, frame)
    assert_fit(
        study.glm("died ~ age + sex", "binomial"), pooled_glm("died ~ age + sex", frame, "binomial")
    )
    assert study.glm("cost ~ ns(age, df=3)").nobs == 442
    for ask in (
        lambda: study.glm("cost ~ site"),
        lambda: study.describe("age", by="site"),
        lambda: study.mixed("cost ~ age"),
        lambda: study.meta_analysis("cost ~ age"),
    ):
        with pytest.raises(cv.CoveyError, match="fewer than 5"):
            ask()


def test_a_question_does_not_overlap_itself_at_a_small_site(tmp_path):
    frame = trial(6, (2, 100, 140, 200))
    found = study_of(tmp_path, frame).stats("bmi", bins=2)["columns"]["bmi"]["histogram"]
    assert found["counts"][1] == np.histogram(frame.bmi, found["edges"])[0][1]


@pytest.mark.parametrize(
    "first",
    [
        lambda study: study.meta_analysis("cost ~ age"),
        lambda study: study.describe("cost", by="site"),
        lambda study: study.glm("cost ~ 0 + site"),
    ],
)
def test_a_meta_analysis_may_not_differ_by_a_few_rows_from_a_result_by_site(study, first):
    first(study)
    assert study.where("chosen == 1").glm("cost ~ age").nobs == FRAME.chosen.sum()
    with pytest.raises(cv.CoveyError, match="could give those rows away"):
        study.where("chosen == 1").meta_analysis("cost ~ age")


def test_two_fits_may_not_differ_by_a_few_rows_in_one_level(study):
    study.glm("cost ~ sex + treated + age")
    for other, formula in ((study.where("fewer == 1"), "cost ~ sex + age"), (study, "cost ~ twin")):
        with pytest.raises(cv.CoveyError, match="could give those rows away"):
            other.glm(formula)
    assert study.where("fewer == 1").glm("pressure ~ sex + age").nobs == FRAME.fewer.sum()


def test_suppressed_events_do_not_follow_from_a_null_model(tmp_path):
    frame = FRAME.assign(kept=1 * np.where(FRAME.died, FRAME.unit == "main", PLACE % 2))
    (study := study_of(tmp_path, frame)).describe("died")
    fit = study.where("kept == 1").glm("died ~ age", "binomial")
    assert (fit.events, fit.null_deviance) == (None, None)
    with pytest.raises(cv.CoveyError, match="fewer than 5"):
        study.where("kept == 1").glm("died ~ 1", "binomial")


@pytest.mark.parametrize("weights", ["double", "varied"])
def test_weights_may_not_set_a_few_rows_of_a_group_apart(study, weights):
    with pytest.raises(cv.CoveyError, match="the weights are refused"):
        study.describe("cost", by="sex", weights=weights)


@pytest.mark.parametrize("formula", ["died ~ dose", "cost ~ sex:amount", "cost ~ age + sex + ward"])
def test_without_masks_no_sum_of_a_few_rows_leaves(tmp_path, monkeypatch, formula):
    frame = pd.concat([FRAME.assign(site=site) for site in (0, 1)])
    frame = frame.assign(dose=10 * (frame.unit == "day"), amount=frame.bmi * (frame.ward == "ICU"))
    sent = []
    monkeypatch.setattr(design, "summed_exactly", lambda x: sent.append(x) or summed_exactly(x))
    with pytest.raises(cv.CoveyError, match="fewer than 5 rows at a site"):
        study_of(tmp_path, frame).glm(formula)
    # A site standardises its own columns alone, with its weights. Sums that leave have the outcome.
    assert all(len(sums) == 2 * (3 + 1) for sums in sent)


@pytest.mark.parametrize(
    "change",
    [
        {"terms": [[], [5]]},
        {"terms": [[]]},
        {"terms": [], "variables": []},
        {"time": "days"},
        {"strata": ["sex"]},
    ],
)
def test_a_site_refuses_a_malformed_formula(study, change):
    question = msgspec.to_builtins(study.glm("cost ~ age")._question)
    assert decoded(msgspec.json.encode(question), Question)
    question["method"]["formula"] |= change
    with pytest.raises(cv.CoveyError, match="the question is not valid"):
        decoded(msgspec.json.encode(question), Question)


def test_two_sites_must_each_meet_the_rules(tmp_path):
    frame = FRAME.assign(site=FRAME.site // 2, rare=1 * ((PLACE < 2) | (PLACE > 400)))
    frame["far"] = np.where((PLACE == 0) | (PLACE > 400), 1e3, 0) + frame.bmi
    study = study_of(tmp_path, frame)
    assert_fit(
        study.glm("died ~ age + stage", "binomial"),
        pooled_glm("died ~ age + stage", frame, "binomial"),
    )
    table = study.describe("age", by="sex")
    assert (table.numbers["median"]["age", "F"], len(table.tests)) == (None, 1)
    for ask in (
        lambda: study.glm("cost ~ rare"),
        lambda: study.glm("cost ~ far"),
        lambda: study.glm("cost ~ ns(age, df=3)"),
        lambda: study.kaplan_meier("Surv(days, event) ~ 1"),
    ):
        with pytest.raises(cv.CoveyError, match="three sites or more"):
            ask()
