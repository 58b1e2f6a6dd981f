"""First tables and survival curves equal those of SciPy, statsmodels and R on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
from clinical import in_r, study_of, trial
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight, survdiff

import covey as cv
from covey.tabular.methods import describe, kaplan_meier, ordering

FRAME = trial()


@pytest.mark.parametrize("by", ["treated", "stage", "site"])
def test_numbers_and_their_tests(tmp_path, by):
    frame = trial(1, (40, 60, 300)).assign(
        far=lambda x: 1e9 - x.bmi, signed=lambda x: (x.age - 60) * 1e-9
    )
    frame.loc[::3, "cost"] = np.nan
    names = ["age", "cost", "far", "signed"]
    found = study_of(tmp_path, frame).describe(names, by=by)
    for name in names:
        groups = {str(key): x.dropna() for key, x in frame.groupby(by)[name]}
        for key, x in (groups | {"Overall": frame[name].dropna()}).items():
            missing = found.groups.get(key, len(frame)) - len(x)
            expected = [len(x), missing, x.mean(), x.std(), *x.quantile([0.25, 0.5, 0.75])]
            assert found.numbers.loc[name].loc[key].tolist() == pytest.approx(
                expected, rel=1e-7, abs=0
            )
        groups, tests = [x - frame[name].median() for x in groups.values()], found.tests.loc[name]
        if len(groups) == 2:
            expected = stats.ttest_ind(*groups, equal_var=False), stats.mannwhitneyu(*groups)
        else:
            expected = stats.f_oneway(*groups), stats.kruskal(*groups)
        assert tests[["statistic", "pvalue"]].to_numpy() == pytest.approx(
            np.array([x[:2] for x in map(tuple, expected)]), rel=1e-5 if name == "far" else 1e-9
        )
        assert (tests.lower == tests.upper).all()


def test_categories_their_tests_and_the_table_for_a_paper(tmp_path):
    frame = FRAME.assign(stage=FRAME.stage.where(FRAME.index % 10 > 0))
    found = study_of(tmp_path, frame).describe(["stage", "died", "age"], by="sex")
    for name in ("stage", "died"):
        counts = pd.crosstab(frame[name], frame.sex)
        assert found.crosstab(name).to_numpy().tolist() == counts.to_numpy().tolist()
        expected = stats.chi2_contingency(counts, correction=False)
        assert found.tests.loc[name].loc["chi-square"].tolist()[:3] == pytest.approx(
            [expected.statistic, expected.dof, expected.pvalue]
        )
    assert found.tests.pvalue["died", "Fisher"] == pytest.approx(stats.fisher_exact(counts).pvalue)
    women, men = (frame[frame.sex == sex] for sex in "FM")
    difference = (
        abs(women.age.mean() - men.age.mean()) / ((women.age.var() + men.age.var()) / 2) ** 0.5
    )
    assert found.smd.unweighted["age"] == pytest.approx(difference)
    cells = dict(zip(found.table.Characteristic, found.table[f"F (n = {len(women)})"], strict=True))
    second = (women.stage == "II").sum()
    assert cells["  II"] == f"{second} ({second / women.stage.count():.1%})"
    assert cells["  missing"] == str(women.stage.isna().sum())
    assert cells["age, mean (SD)"] == f"{women.age.mean():.1f} ({women.age.std():.1f})"


def test_fishers_test_of_a_sparse_table_equals_r(tmp_path):
    frame = FRAME[::15].assign(
        band=lambda x: (x.age // 15).astype(str) + "s",
        wide=lambda x: (x.age // 7).astype(str) + "s",
    )
    tests = study_of(tmp_path, frame, min_cell=0).describe(["band", "wide"], by="stage").tests
    code = "for (x in list(d$band, d$wide)) give(fisher.test(x, d$stage, workspace=5e7)$p.value)"
    (exact,), (large,) = in_r(frame, code)
    assert tests.loc["band"].loc["Fisher", ["pvalue", "lower", "upper"]].tolist() == pytest.approx(
        [exact] * 3
    )
    drawn = tests.loc["wide"].loc["Fisher"]
    assert drawn.lower < large < drawn.upper < drawn.lower + 0.011


def test_a_test_on_bins_says_so_and_bounds_the_exact_one(tmp_path, monkeypatch):
    for module in (describe, kaplan_meier):
        monkeypatch.setattr(module, "_COUNTS", 3000)
    monkeypatch.setattr(ordering, "MAX_EXCHANGES", 3)
    study = study_of(tmp_path, FRAME, min_cell=0)
    for by, test in (("sex", stats.mannwhitneyu), ("stage", stats.kruskal)):
        found = study.describe("bmi", by=by)
        exact, (low, high) = (
            test(*(x for _, x in FRAME.groupby(by).bmi)).pvalue,
            found.tests.iloc[1][["lower", "upper"]],
        )
        assert low < exact < high < low + 0.2
        assert f"approximate: its exact p-value lies from {low:.3g} to {high:.3g}" in found.notes[0]
    curves = study.kaplan_meier("Surv(cost, event) ~ sex", times=[1000])
    low, high = curves.logrank.bounds
    assert low < survdiff(FRAME.cost, FRAME.event, FRAME.sex)[1] < high
    assert "may be up to" in curves.notes[0]


@pytest.mark.parametrize("time", ["days", "cost"])
def test_curves_medians_and_the_log_rank_test_equal_r(tmp_path, time):
    found = study_of(tmp_path, FRAME, min_cell=0).kaplan_meier(f"Surv({time}, event) ~ stage")
    model = f"Surv({time}, event) ~ stage, d"
    code = f"library(survival); f <- survfit({model}, conf.type='log-log'); s <- summary(f)"
    code += "; for (x in s[c('time', 'n.risk', 'surv', 'std.err', 'lower', 'upper')]) give(x)"
    code += f"; give(t(summary(f)$table[, 7:9])); give(survdiff({model})$chisq)"
    *columns, medians, (statistic,) = in_r(FRAME, code)
    table = found.table
    steps = table[table.groupby("group").events.diff().fillna(table.events) > 0]
    steps = steps[["time", "at_risk", "survival", "error", "lower", "upper"]].astype(float)
    is_over = steps.survival.to_numpy() == 0
    assert steps.to_numpy()[~is_over] == pytest.approx(np.transpose(columns)[~is_over], rel=1e-9)
    assert found.medians.iloc[:, 2:].to_numpy(float).ravel() == pytest.approx(medians, nan_ok=True)
    assert found.logrank == pytest.approx((statistic, stats.chi2.sf(statistic, 2), 2, None))


def test_a_median_at_exactly_one_half_lies_midway_and_r_codes_can_be_named(tmp_path):
    frame = pd.DataFrame({"site": [1, 2, 3, 1], "time": [1, 2, 4, 9], "status": [2, 2, 2, 1]})
    found = study_of(tmp_path, frame, min_cell=0).kaplan_meier(
        "Surv(time, status == 2) ~ 1", times=[0, 2, 9, 10]
    )
    assert (found.medians["median"]["all"], found.logrank) == (3, None)
    assert found.table.survival.tolist() == [1, 0.5, 0.25, None]


@pytest.mark.parametrize("keys", [{}, {"until": 30}, {"times": [1, 2, 3, 7.5, 30, 31, 100, 110]}])
def test_under_the_rules_a_curve_is_exact_where_enough_events_lie_between(tmp_path, keys):
    found = study_of(tmp_path, FRAME).kaplan_meier("Surv(days, event) ~ sex + treated", **keys)
    for (sex, treated), rows in FRAME.groupby(["sex", "treated"]):
        own, events = (
            found.table.query(f"group == 'sex={sex}, treated={treated}'"),
            rows.days[rows.event == 1],
        )
        points, counted = own.dropna(subset="survival"), own.dropna(subset="at_risk")
        truth = stats.ecdf(stats.CensoredData.right_censored(rows.days, rows.event == 0)).sf
        assert points.survival.tolist() == pytest.approx(truth.evaluate(points.time.to_numpy()))
        assert counted.at_risk.tolist() == [(rows.days >= time).sum() for time in counted.time]
        known = [
            0,
            len(events),
            *((events <= t).sum() for t in points.time),
            *((events < t).sum() for t in counted.time),
        ]
        assert np.diff(np.unique(known)).min() >= 5
        assert np.diff(np.unique([0, len(rows), *counted.at_risk])).min() >= 5
        assert len(counted) >= 2
        assert len(points) + len(counted) >= (5 if "times" in keys else 12)
    groups = FRAME.sex + FRAME.treated.astype(str)
    assert found.logrank[:2] == pytest.approx(survdiff(FRAME.days, FRAME.event, groups))


def test_the_lung_data_give_the_published_log_rank_test(shared, tmp_path):
    frame = pd.read_csv(shared / "data/lung.csv").assign(site=np.arange(228) % 4)
    found = study_of(tmp_path, frame).kaplan_meier("Surv(time, status) ~ sex")
    assert found.logrank.statistic == pytest.approx(10.326742, abs=1e-6)
    medians = [SurvfuncRight(x.time, x.status).quantile(0.5) for _, x in frame.groupby("sex")]
    assert found.medians["median"].tolist() == medians == [270, 426]


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda s: s.describe("age", by="cost"), "over 128 levels"),
        (lambda s: s.describe("sex", by="sex"), "other than `by`"),
        (lambda s: s.describe("site"), "can only be a term or a group"),
        (lambda s: s.describe("age").crosstab("age"), "none of the table's categories"),
        (lambda s: s.describe("age").plot(), "needs `by` and `weights`"),
        (lambda s: s.kaplan_meier("Surv(days, age > 100) ~ 1"), "no row has age > 100"),
        (lambda s: s.kaplan_meier("Surv(days, event) ~ 1", times=[-1]), "at `times"),
        (lambda s: s.kaplan_meier("Surv(days, event) ~ age + stage"), "1 to 64 groups"),
    ],
)
def test_mistakes_name_the_way_out(tmp_path, ask, words):
    with pytest.raises(cv.CoveyError, match=words):
        ask(study_of(tmp_path, FRAME, min_cell=0))
