"""Regressions across sites equal those of statsmodels and R on the pooled rows."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.formula.api as smf
from clinical import assert_fit, in_r, pooled_glm, study_of, trial
from statsmodels.stats.meta_analysis import combine_effects

import covey as cv

FRAME = trial()
TERMS = "treated + age + bmi + sex + stage"


@pytest.fixture
def study(tmp_path):
    return study_of(tmp_path, FRAME)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0"])
@pytest.mark.parametrize(
    ("outcome", "family", "link"),
    [
        ("pressure", "gaussian", None),
        ("pressure", "gaussian", "log"),
        ("died", "binomial", None),
        ("died", "binomial", "probit"),
        ("died", "binomial", "cloglog"),
        ("visits", "poisson", None),
        ("cost", "gamma", None),
        ("cost", "gamma", "log"),
        ("cost", "gamma", "identity"),
    ],
)
def test_each_family_with_weights_and_without(tmp_path, outcome, family, link, cov_type):
    frame = trial(seed=len(outcome + family + str(link) + cov_type))
    study, formula = study_of(tmp_path, frame), f"{outcome} ~ {TERMS}"
    for weights in (None, "weight"):
        fit = study.glm(formula, family, link=link, weights=weights, cov_type=cov_type)
        expected = pooled_glm(
            formula, frame, family, link, cov_type, var_weights=frame.get(weights)
        )
        assert_fit(fit, expected)
        for name in ("deviance", "null_deviance", "pearson_chi2", "scale", "llf", "aic", "nobs"):
            assert getattr(fit, name) == pytest.approx(getattr(expected, name), rel=1e-7), name
        assert (fit.df_model, fit.df_resid) == (expected.df_model, expected.df_resid)
        pd.testing.assert_series_equal(fit.pvalues, expected.pvalues, rtol=1e-4)
        pd.testing.assert_frame_equal(fit.conf_int(0.1), expected.conf_int(0.1), rtol=1e-5)
        pd.testing.assert_frame_equal(fit.cov_params(), expected.cov_params(), rtol=1e-4, atol=0)


@pytest.mark.parametrize(
    "terms",
    [
        "1",
        "age + sex * stage",
        "stage:sex + age",
        "0 + stage + sex + age",
        "age + bmi - 1",
        "age:stage + bmi",
        "stage / age",
        "(age + sex + stage + treated) ** 2",
        'C(stage, Treatment("II")) * age',
        "C(stage, Treatment(reference='III')) + C(treated)",
        "C(stage, levels=['III', 'I', 'II'])",
        "I(age > 60) * sex + I(bmi ** 2) + np.log(age) + I((age - 60) / 1e3)",
        "C(site) + age",
        "bs(age, knots=[45, 60], degree=2, lower_bound=20, upper_bound=100) * sex",
    ],
)
def test_terms_have_statsmodels_names_order_and_coding(study, terms):
    assert_fit(study.glm(f"pressure ~ {terms}"), pooled_glm(f"pressure ~ {terms}", FRAME))


def test_r_spellings_and_splines_give_r_estimates(tmp_path):
    frame = FRAME.assign(**{"lambda": FRAME.bmi, "age.10": FRAME.cost})
    study = study_of(tmp_path, frame, min_cell=0)
    terms = [
        "relevel(factor(stage), ref='II') + I((age + 1)^2) + offset(log(years))",
        "cut(age, breaks=c(0, 50, 65, Inf)) + log2(bmi) + log10(cost)",
        "log1p(years) + log(weight, 3)",
        "I(stage %in% c('I', 'II') & !(age > 70) | is.na(bmi)) + ifelse(bmi > 25, bmi, 25)",
        "splines::ns(age, knots=60, Boundary.knots=c(40, 80)) + lambda + age.10",
        "ns(bmi, df=4) + bs(age, df=5)",
        "as.factor(treated) + ns(age, knots=c(50, 70)) + (sex + stage)^2",
    ]
    fits = (
        f"f <- glm(visits ~ {x}, poisson, d, epsilon=1e-14); give(coef(f)); give(AIC(f))"
        for x in terms
    )
    expected = iter(in_r(frame, "; ".join(fits)))
    for each in terms:
        fit = study.glm(f"visits ~ {each}", "Poisson")
        assert sorted(fit.params) == pytest.approx(sorted(next(expected)), rel=1e-7)
        assert [fit.aic] == pytest.approx(next(expected))


def test_under_the_rules_a_b_spline_gives_the_same_fit_without_the_extremes(study):
    formula = "died ~ treated + bs(bmi, df=5)"
    fit, expected = study.glm(formula, "binomial"), pooled_glm(formula, FRAME, "binomial")
    found = fit.deviance, fit.params["treated"], fit.bse["treated"]
    assert found == pytest.approx(
        (expected.deviance, expected.params.treated, expected.bse.treated)
    )
    assert f"bounds {np.sort(FRAME.bmi)[4]:g} and {np.sort(FRAME.bmi)[-5]:g}" in fit.notes[0]


def test_an_offset_is_in_the_null_model_too(study):
    fit = study.glm("visits ~ age + sex + offset(log(years))", "poisson")
    expected = pooled_glm("visits ~ age + sex", FRAME, "poisson", offset=np.log(FRAME.years))
    assert_fit(fit, expected)
    assert fit.null_deviance == pytest.approx(expected.null_deviance)
    assert fit.table.rate_ratio.tolist() == pytest.approx(np.exp(expected.params).tolist())


@pytest.mark.parametrize("unit", [1e-12, 1e12])
@pytest.mark.parametrize(("outcome", "family"), [("pressure", "gaussian"), ("cost", "gamma")])
def test_units_and_origins_lose_no_digits(tmp_path, unit, outcome, family):
    frame = FRAME.assign(y=FRAME[outcome] * unit, a=FRAME.age + 2**40, b=FRAME.bmi / unit)
    fit = study_of(tmp_path, frame).glm("y ~ a + b", family)
    expected = pooled_glm(f"{outcome} ~ age + bmi", FRAME, family)
    scales = np.array([1, unit]) * (unit if family == "gaussian" else 1 / unit)
    assert list(fit.params[1:]) == pytest.approx(
        list(expected.params[1:] * scales), rel=1e-8, abs=0
    )
    assert list(fit.bse[1:]) == pytest.approx(list(expected.bse[1:] * scales), rel=1e-8, abs=0)


def test_columns_that_are_nearly_dependent_lose_few(tmp_path):
    frame = FRAME.assign(year=2000 + FRAME.age % 21)
    fit = study_of(tmp_path, frame).glm("died ~ year + I(year^2) + I(year^3)", "binomial")
    expected = pooled_glm(
        "died ~ t + I(t**2) + I(t**3)", frame.assign(t=frame.year - 2010), "binomial"
    )
    found = fit.params.iloc[-1], fit.bse.iloc[-1], fit.deviance
    assert found == pytest.approx(
        (expected.params.iloc[-1], expected.bse.iloc[-1], expected.deviance)
    )


def test_a_strong_effect_is_no_separation(tmp_path):
    rng = np.random.default_rng(0)
    frame = FRAME.assign(y=rng.poisson(np.where(FRAME.stage == "I", 1e6, 0.5)))
    frame["z"] = 1 * (rng.logistic(size=len(frame)) < 4 * (frame.bmi - 26))
    study = study_of(tmp_path, frame, min_cell=0)
    assert_fit(study.glm("y ~ stage", "poisson"), pooled_glm("y ~ stage", frame, "poisson"), 1e-6)
    assert_fit(study.glm("z ~ bmi", "binomial"), pooled_glm("z ~ bmi", frame, "binomial"))


def test_incomplete_rows_are_counted_under_the_first_column_that_they_lack(tmp_path):
    frame = FRAME.assign(
        bmi=FRAME.bmi.where(FRAME.index % 9 > 0), sex=FRAME.sex.where(FRAME.index % 6 > 0)
    )
    fit = study_of(tmp_path, frame).where("age >= 40").glm("died ~ bmi + sex", "binomial")
    older = frame[frame.age >= 40]
    assert_fit(fit, pooled_glm("died ~ bmi + sex", older, "binomial"))
    gaps = {"bmi": older.bmi.isna().sum(), "sex": (older.sex.isna() & older.bmi.notna()).sum()}
    assert fit.dropped == gaps
    assert fit.flow.rows.tolist() == [1004, 1004 - len(older), *gaps.values(), len(older.dropna())]
    assert f"left out {gaps['bmi']} rows with no bmi" in fit.summary()


def test_likelihood_ratio_tests(study):
    for outcome, family in (("died", "binomial"), ("pressure", "gaussian")):
        formulas = f"{outcome} ~ age + stage", f"{outcome} ~ age"
        larger, smaller = (study.glm(each, family) for each in formulas)
        gain = 2 * np.subtract(*(pooled_glm(each, FRAME, family).llf for each in formulas))
        assert larger.compare_lr_test(smaller)[:3] == pytest.approx(
            (gain, scipy.stats.chi2.sf(gain, 2), 2)
        )
    for other, words in (
        (larger, "call this on the larger"),
        (study.glm("pressure ~ bmi"), "each term of the other"),
        (study.glm("pressure ~ log(age)"), "each term of the other"),
        (study.glm("pressure ~ cut(age, c(0, 60, inf))"), "each term of the other"),
        (study.glm("cost ~ age"), "differ only in their terms"),
        (study.where("sex == 'F'").glm("pressure ~ age"), "differ only in their terms"),
    ):
        with pytest.raises(cv.CoveyError, match=words):
            larger.compare_lr_test(other)
    for richer in ("ns(age, df=3)", "age * sex", "stage + age:stage"):
        assert study.glm(f"pressure ~ {richer}").compare_lr_test(smaller).statistic > 0


@pytest.mark.parametrize("estimand", ["ate", "att", "overlap"])
def test_propensity_weights_give_a_weighted_fit_and_a_table_of_balance(study, estimand):
    formula = "treated ~ bs(age, knots=[60], lower_bound=30, upper_bound=90) + sex * stage"
    weights = study.glm(formula, "binomial").propensity_weights(estimand)
    chance = pooled_glm(formula, FRAME, "binomial").fittedvalues
    target = {"ate": 1, "att": chance, "overlap": chance * (1 - chance)}[estimand]
    w = target / chance.where(FRAME.treated == 1, 1 - chance)
    expected = pooled_glm("died ~ treated", FRAME, "binomial", cov_type="HC0", var_weights=w)
    assert_fit(study.glm("died ~ treated", "binomial", weights=weights), expected)
    table = study.describe(["bmi", "sex", "age"], by="treated", weights=weights)
    arms = [FRAME.treated == arm for arm in (0, 1)]
    means = [np.average(FRAME.bmi[x], weights=w[x]) for x in arms]
    variances = [np.cov(FRAME.bmi[x], aweights=w[x]) for x in arms]
    shares = np.array([np.average(FRAME.sex[x] == "M", weights=w[x]) for x in arms])
    differences = [
        np.ptp(means) / np.mean(variances) ** 0.5,
        np.ptp(shares) / np.mean(shares * (1 - shares)) ** 0.5,
    ]
    assert table.smd.weighted.tolist()[:2] == pytest.approx(differences, abs=1e-9)
    assert table.smd.weighted["age"] < 0.05 < 0.3 < table.smd.unweighted["age"]
    assert (
        f"effective n = {w[arms[0]].sum() ** 2 / (w[arms[0]] ** 2).sum():.0f}"
        in table.table.columns[1]
    )


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox_equals_statsmodels_and_r(tmp_path, ties):
    frame = trial(1, (3, 9, 60, 230, 700))
    study = study_of(tmp_path, frame)
    fit = study.cox(f"Surv(days, event) ~ {TERMS}", ties=ties)
    model = smf.phreg(f"days ~ {TERMS}", frame, status=frame.event, strata=frame.site, ties=ties)
    expected = model.fit(tol=1e-13)
    assert list(fit.params.index) == model.exog_names
    assert [*fit.params, *fit.bse, fit.llf] == pytest.approx(
        [*expected.params, *expected.bse, expected.llf], rel=1e-7
    )
    fit = study.cox("Surv(days, event == 1) ~ treated * age + strata(sex, stage)", ties=ties)
    formula = "Surv(days, event) ~ treated * age + strata(sex, stage, site)"
    code = f"library(survival); f <- coxph({formula}, d, ties='{ties}', eps=1e-11)"
    (expected,) = in_r(frame, f"{code}; give(c(coef(f), sqrt(diag(vcov(f))), f$loglik, AIC(f)))")
    assert [*fit.params, *fit.bse, fit.llnull, fit.llf, fit.aic] == pytest.approx(
        expected, rel=1e-8
    )
    assert fit.events == frame.event.sum()


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_a_weighted_cox_model_equals_r(study, ties):
    formula = "Surv(days, event) ~ treated + age"
    fits = [study.cox(formula, ties, weights="weight", cov_type=x) for x in ("nonrobust", "HC0")]
    call = f"coxph({formula} + strata(site), d, weight, ties='{ties}', robust=TRUE, eps=1e-11)"
    numbers = "coef(f), sqrt(diag(f$naive.var)), sqrt(diag(vcov(f))), f$loglik"
    (expected,) = in_r(FRAME, f"library(survival); f <- {call}; give(c({numbers}))")
    found = [*fits[0].params, *fits[0].bse, *fits[1].bse, fits[0].llnull, fits[0].llf]
    assert found == pytest.approx(expected, rel=1e-8)


def test_mixed_finds_the_lower_of_two_minima(tmp_path):
    frame = pd.DataFrame({"site": np.repeat(range(4), [6, 150, 6, 150])})
    noise = pd.Series(np.random.default_rng(0).normal(size=312))
    frame["y"] = (
        noise
        - noise.groupby(frame.site).transform("mean")
        + frame.site.map({0: 1.4, 1: 0, 2: -1.4, 3: 0})
    )
    model = smf.mixedlm("y ~ 1", frame, groups="site")
    with warnings.catch_warnings(action="ignore"):
        low, high = (
            model.fit(np.array([x]), method="nm", xtol=1e-10, ftol=1e-12) for x in (1e-3, 1.0)
        )
    assert low.cov_re.iloc[0, 0] < 1e-3 < 0.5 < high.cov_re.iloc[0, 0]
    assert study_of(tmp_path, frame).mixed("y ~ 1").llf == pytest.approx(high.llf) != low.llf


def test_a_random_intercept_does_not_put_back_a_fixed_one(study):
    assert list(study.mixed("pressure ~ 0 + age + (1 | site)").params.index) == ["age"]


def test_mixed_equals_lme4_and_statsmodels(tmp_path):
    frame = trial(2, (2, 1, 9, 14, 20, 20, 33, 41, 60, 75, 230, 400))
    fit = study_of(tmp_path, frame).mixed("pressure ~ sex + age + bmi + (1 | site)")
    control = "lmerControl(optimizer='bobyqa', optCtrl=list(rhoend=1e-12))"
    code = (
        f"library(lme4); f <- lmer(pressure ~ sex + age + bmi + (1 | site), d, control={control})"
    )
    found = [*fit.params, *fit.bse, fit.cov_re.iloc[0, 0], fit.scale, fit.llf]
    numbers = "fixef(f), sqrt(diag(as.matrix(vcov(f)))), VarCorr(f)$site, sigma(f)^2, logLik(f)"
    assert found == pytest.approx(in_r(frame, f"{code}; give(c({numbers}))")[0], rel=1e-6)
    with warnings.catch_warnings(action="ignore"):
        model = smf.mixedlm("pressure ~ sex + age + bmi", frame, groups="site")
        expected = model.fit(method="nm", xtol=1e-12, ftol=1e-14, maxiter=1000)
    pd.testing.assert_series_equal(fit.params, expected.fe_params, rtol=1e-6)
    assert (fit.scale, fit.llf) == pytest.approx((expected.scale, expected.llf))


def test_sites_that_do_not_differ_give_the_linear_model(tmp_path):
    frame = FRAME.assign(y=FRAME.bmi - FRAME.groupby("site").bmi.transform("mean") + 26)
    fit = study_of(tmp_path, frame).mixed("y ~ age")
    assert_fit(fit, pooled_glm("y ~ age", frame))
    assert (fit.icc, "variance of 0" in fit.notes[0]) == (0, True)


def test_a_meta_analysis_combines_the_fits_that_sites_may_give(tmp_path):
    frame = trial(3, (8, 150, 200, 300, 400))
    frame["died"] = np.where((frame.site == 2) & (frame.index % 2 == 0), frame.treated, frame.died)
    found = study_of(tmp_path, frame).meta_analysis("died ~ treated + age", "binomial")
    fits = [
        pooled_glm("died ~ treated + age", frame[frame.site == i], "binomial") for i in range(1, 5)
    ]
    estimates, errors = np.array([(x.params.treated, x.bse.treated) for x in fits]).T
    own = found.sites.loc["treated"]
    assert [*own.estimate, *own.error] == pytest.approx([*estimates, *errors])
    expected, effects = (
        combine_effects(estimates, errors**2, method_re="dl"),
        found.effects.loc["treated"],
    )
    assert [
        *effects[["fixed", "fixed_error", "random", "random_error", "tau2", "i2", "q"]]
    ] == pytest.approx(
        [
            getattr(expected, x)
            for x in (
                "mean_effect_fe",
                "sd_eff_w_fe",
                "mean_effect_re",
                "sd_eff_w_re",
                "tau2",
                "i2",
                "q",
            )
        ]
    )
    assert (found.params["treated"], found.nobs) == (effects.random, 1050)
    assert "fewer than 5 rows" in found.left_out["0"]


def test_a_meta_analysis_of_cox_fits_keeps_a_site_that_lacks_a_level(tmp_path):
    frame = trial(4, (90, 150, 200))
    found = study_of(tmp_path, frame).meta_analysis(
        "Surv(days, event) ~ stage + age", ties="breslow"
    )
    first = frame[frame.site == 0]
    expected = smf.phreg("days ~ stage + age", first, status=first.event).fit().params
    assert found.sites.xs("0", level="site").estimate.tolist() == pytest.approx(expected)
    assert found.effects.sites.to_dict() == {"stage[T.II]": 3, "stage[T.III]": 2, "age": 3}


def test_real_data_give_the_published_answers(shared):
    stroke = cv.Study(shared / "data/ist.csv", "COUNTRY", min_cell=5)
    formula = "ID14 ~ RXASP + AGE + SEX + C(RCONSC, Treatment('F')) + RSBP"
    fit = stroke.glm(formula, "binomial")
    assert (fit.deviance, fit.params["RXASP[T.Y]"], fit.bse["AGE"]) == pytest.approx(
        (10160.528757, -0.052389, 0.002674), abs=1e-6
    )
    assert_fit(fit, pooled_glm(formula, pd.read_csv(shared / "data/ist.csv"), "binomial"))
    fit = cv.Study(shared / "data/lung.csv", "inst", min_cell=5).cox(
        "Surv(time, status) ~ age + sex + ph.ecog"
    )
    published = [0.009561, -0.547357, 0.597253, 0.010292, 0.181845, 0.137823]
    assert [*fit.params, *fit.bse] == pytest.approx(published, abs=1e-6)
    assert (fit.nobs, fit.dropped) == (226, {"inst": 1, "ph.ecog": None})


ODD = FRAME.assign(
    months=FRAME.age * 12 + 3,
    old=1 * (FRAME.age > 60),
    beds=FRAME.site * 100.0,
    coded=FRAME.died + 1,
    one=1,
    state=np.where(FRAME.died, "ill", "well"),
    worst=FRAME.died * (FRAME.stage != "I"),
    partly=FRAME.died | (FRAME.age > 80),
    over=(FRAME.age - 80).clip(0),
    arm=FRAME.sex.where(FRAME.stage != "I", "F"),
    early=-FRAME.days,
    late=FRAME.event * (FRAME.treated == 0),
)


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda s: s.glm("old ~ bmi + age", "binomial"), "estimate of `age` is infinite"),
        (lambda s: s.glm("partly ~ bmi + over", "binomial"), "estimate of `over` is infinite"),
        (
            lambda s: s.glm("worst ~ age + stage", "binomial"),
            "no row with `stage` = I has an event",
        ),
        (lambda s: s.glm("worst ~ age + stage", "poisson"), "That is separation"),
        (lambda s: s.cox("Surv(days, late) ~ age + treated"), "estimate of `treated` is infinite"),
        (lambda s: s.glm("old ~ age", "binomial", link="log"), "did not converge.*`age`"),
        (lambda s: s.glm("cost ~ age + bmi + months"), "`months` follows from `age` in these"),
        (lambda s: s.glm("cost ~ C(site) + beds"), "`beds` follows from `C.site..T.1.`"),
        (
            lambda s: s.cox("Surv(days, event) ~ age + beds"),
            "`beds` does not vary within each site",
        ),
        (lambda s: s.glm("cost ~ age + one"), "`one` is the same in all"),
        (lambda s: s.glm("one ~ age"), "`one` is the same in all"),
        (lambda s: s.glm("months ~ age"), "give `months` exactly"),
        (lambda s: s.mixed("beds ~ age"), "give `beds` exactly"),
        (lambda s: s.glm("cost ~ arm * stage"), "no row has `arm` = M and `stage` = I"),
        (
            lambda s: s.glm("cost ~ C(stage, Treatment('IV'))"),
            "no row has the level `IV` of `C.stage",
        ),
        (lambda s: s.glm("cost ~ C(stage, levels=['I', 'II'])"), "also has rows of `III`"),
        (
            lambda s: s.glm("cost ~ cut(age, c(0, 20, 50, inf))"),
            r"no row has the level `\(0, 20\]`",
        ),
        (lambda s: s.where("sex == 'F'").glm("cost ~ sex"), "`sex` is F in all of these rows"),
        (lambda s: s.where("age > 200").glm("cost ~ sex"), "none has all of `cost`, `sex`"),
        (lambda s: s.glm("coded ~ age", "binomial"), "as in `coded == 2`"),
        (lambda s: s.cox("Surv(days, coded) ~ age"), "as in `coded == 2`"),
        (lambda s: s.glm("state ~ age", "binomial"), "as in `state == 'well'`"),
        (lambda s: s.glm("state ~ age"), "`state` is a category"),
        (lambda s: s.glm("visits ~ age", "gamma"), "needs values above 0"),
        (lambda s: s.glm("cost ~ age", weights="early"), "`early` below 0"),
        (lambda s: s.cox("Surv(early, event) ~ age"), "`early` below 0"),
        (lambda s: s.glm("cost ~ ns(treated, df=3)"), "knots of `ns.treated, df=3.` must differ"),
        (lambda s: s.glm("cost ~ age", "logistic"), "one of the texts gaussian, binomial"),
        (lambda s: s.glm("cost ~ age", link="logit"), "one of the texts identity, log"),
        (lambda s: s.glm("cost ~ age", weights=FRAME.weight), "a column's name"),
        (lambda s: s.glm("cost ~ agee"), "Did you mean `age`"),
        (lambda s: s.glm("cost ~ age^2"), r"write I\(x\^2\)"),
        (lambda s: s.glm("cost ~ poly(age, 2)"), r"Write x \+ I"),
        (lambda s: s.glm("cost ~ age - 60"), r"60 is no term. Put arithmetic .* inside I"),
        (lambda s: s.glm("cost ~ sex + (age > 60)"), "inside I"),
        (lambda s: s.glm("cost ~ age - offset(bmi)"), "an offset is added"),
        (lambda s: s.glm("cost ~ cut(age, c(0, 50, 99), right=FALSE)"), "only its breaks"),
        (lambda s: s.glm("cost ~ _quoted5_"), "keeps for itself"),
        (lambda s: s.glm("cost ~ C(sex, levels={[]})"), "or a list"),
        (lambda s: s.glm("cost ~ ."), "List the columns"),
        (lambda s: s.glm("cost ~ age +"), "cannot use the formula"),
        (lambda s: s.glm("cost ~ I(age +)"), "cannot be read"),
        (lambda s: s.glm("age"), "needs an outcome"),
        (lambda s: s.glm("cost ~ age + (1 | site)"), "only `mixed`"),
        (lambda s: s.mixed("cost ~ age + (age | site)"), "only random effect"),
        (lambda s: s.cox("days ~ age"), r"must be Surv\(time, event\)"),
        (lambda s: s.cox("Surv(age, days, event) ~ bmi"), r"must be Surv\(time, event\)"),
        (lambda s: s.cox("Surv(days, event) ~ age + site"), "its own baseline"),
        (lambda s: s.glm("cost ~ I(__import__('os').getpid())"), "cannot call"),
        (lambda s: s.glm("cost ~ " + "*".join(f"I(age + {i})" for i in range(40))), "too many"),
    ],
)
def test_what_has_no_answer_is_refused_by_name(tmp_path, ask, words):
    with pytest.raises(cv.CoveyError, match=words):
        ask(study_of(tmp_path, ODD))
