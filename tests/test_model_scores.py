"""The scores of a table's model, against scikit-learn and statsmodels on the pooled predictions."""

import datetime

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from boosting import INPUTS, PLAIN, WHOLE, draws, exported, patients, study_of
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from statsmodels.stats.proportion import proportion_confint
from studies import job_file, refusal, succeeding

import covey as cv
from covey.deploy.job_files import load_table
from covey.deploy.table_runs import model_of, scores_in
from covey.privacy.accounting import Charge, epsilon_of
from covey.runs.folder import RunFolder
from covey.simulator.questions import AtHand
from covey.tabular.disclosure import is_small
from covey.tabular.pool import Noise, Party, Pool, Rules
from covey.tabular.selection import Selected
from covey.tabular.sums import alone


def assert_agrees(scores, expected, slack=1e-6):
    for name, value in expected.items():
        assert abs(scores[name] - value) <= scores.table.error[name] + slack * max(abs(value), 1), (
            name
        )


def of_two(y, p, threshold=0.5):
    z, called, family = np.log(p / (1 - p)), p >= threshold, sm.families.Binomial()
    return {
        "auc": metrics.roc_auc_score(y, p),
        "average_precision": metrics.average_precision_score(y, p),
        "brier": metrics.brier_score_loss(y, p),
        "loss": metrics.log_loss(y, p),
        "accuracy": metrics.accuracy_score(y, p > 0.5),
        "sensitivity": metrics.recall_score(y, called),
        "specificity": metrics.recall_score(y, called, pos_label=0),
        "ppv": metrics.precision_score(y, called),
        "npv": metrics.precision_score(y, called, pos_label=0),
        "calibration_slope": sm.GLM(y, sm.add_constant(z), family).fit().params[1],
        "calibration_intercept": sm.GLM(y, 1 + 0 * z, family, offset=z).fit().params[0],
    }


@pytest.mark.parametrize("min_cell", [0, 5])
def test_two_classes(tmp_path, min_cell):
    frame, keys = patients(4000), {"columns": INPUTS, "group": "patient", "threshold": 0.35}
    run = study_of(frame, tmp_path, min_cell=min_cell).train("ill", kind="trees", **keys)
    held, scores = frame[draws(frame, tmp_path) < 0.2], run.scores
    y, p = held.ill.to_numpy(), exported(run, tmp_path)(held).astype(float)
    assert_agrees(scores, of_two(y, p, 0.35))
    assert (scores.table.error < [1e-3, 3e-3, *[1e-12] * 9]).all()
    limits = scores.table[["lower", "upper"]].T
    wins = np.sign(p[y == 1][:, None] - p[y == 0]) / 2 + 0.5  # DeLong's, from every pair
    reach = 1.96 * sum(x.var(ddof=1) / len(x) for x in (wins.mean(0), wins.mean(1))) ** 0.5
    assert [*limits.auc] == pytest.approx([wins.mean() - reach, wins.mean() + reach], abs=2e-4)
    wilson = proportion_confint((p[y == 1] >= 0.35).sum(), y.sum(), method="wilson")
    assert [*limits.sensitivity] == pytest.approx(wilson)
    fit = sm.Logit(y, sm.add_constant(np.log(p / (1 - p)))).fit(disp=0)
    assert [*limits.calibration_slope] == pytest.approx(fit.conf_int()[1], abs=1e-3)
    roc = scores.roc
    assert len(roc) > (15 if min_cell else 150)
    for t, *found in roc.itertuples(index=False):
        assert found == pytest.approx(
            [(p[y == 1] >= t).mean(), (p[y == 0] < t).mean(), y[p >= t].mean()]
        )
    for steps in (roc.sensitivity.diff() * y.sum(), -roc.specificity.diff() * (1 - y).sum()):
        assert is_small(steps.round(), 5).any() == (not min_cell)
    groups, order = scores.calibration, np.argsort(p)
    assert 8 <= len(groups) <= 10
    for rows, group in zip(
        np.split(order, groups.rows.cumsum()[:-1]), groups.itertuples(), strict=True
    ):
        assert (group.predicted, group.observed) == pytest.approx((p[rows].mean(), y[rows].mean()))
    assert len(scores.plot().axes) == 3


def test_several_classes_and_a_regression(tmp_path):
    frame, keys = patients(), {"kind": "trees", "columns": INPUTS, "group": "patient"}
    held, study = frame[draws(frame, tmp_path) < 0.2], study_of(frame, tmp_path)
    y, p = held.stage, exported(run := study.train("stage", **keys), tmp_path)(held)
    expected = {
        "auc": metrics.roc_auc_score(y, p, multi_class="ovr"),
        "loss": metrics.log_loss(y, p),
    }
    expected |= {"auc of 2": metrics.roc_auc_score(y == 2, p[:, 2])}
    assert_agrees(run.scores, expected | {"brier": metrics.brier_score_loss(y, p)})
    y, p = held.cost, exported(run := study.train("cost", **keys), tmp_path)(held).astype(float)
    fit = sm.OLS(y, sm.add_constant(p)).fit()
    expected = {"rmse": metrics.root_mean_squared_error(y, p), "r2": metrics.r2_score(y, p)}
    expected |= {"mae": metrics.mean_absolute_error(y, p), "calibration_slope": fit.params.iloc[1]}
    assert_agrees(run.scores, expected, 1e-5)
    rounding = 2 * float(np.spacing(np.float32(p.max())))  # of XGBoost's predictions
    assert run.scores["calibration_intercept"] == pytest.approx(np.mean(y - p), abs=rounding)
    found = run.scores.table.loc["calibration_slope"]
    assert found.upper - found.value == pytest.approx(1.96 * fit.bse.iloc[1], rel=1e-3)


@pytest.mark.parametrize("folds", [4, "sites"])
def test_cross_validation_is_scikit_learns_with_scales_from_each_folds_training_rows(
    tmp_path, folds
):
    frame = patients(600).dropna()
    frame["dose"] = frame.dose.abs() + 4 * frame.site
    keys = {"columns": ["age", "dose"], "group": "patient", "l2": 30}
    run = study_of(frame, tmp_path).train("ill", folds=folds, **keys)
    places = frame.site if folds == "sites" else (draws(frame, tmp_path) * 4).astype(int)
    assert (
        folds == "sites" or (frame.assign(fold=places).groupby("patient").fold.nunique() == 1).all()
    )
    x, y, p = frame[["age", "dose"]], frame.ill.to_numpy(), np.zeros(len(frame))
    for inside in (np.asarray(places == fold) for fold in range(4)):
        z = (x - x[~inside].mean()) / x[~inside].std()
        fit = LogisticRegression(C=1 / 30, tol=1e-10).fit(z[~inside], y[~inside])
        p[inside] = fit.predict_proba(z[inside])[:, 1]
    assert_agrees(run.scores, of_two(y, p))
    own = frame.site == 2
    found = run.scores.by_site.value["2"]
    expected = of_two(y[own], p[own])
    for name in ("auc", "brier", "calibration_slope", "calibration_intercept"):
        assert found[name] == pytest.approx(expected[name], abs=1e-5)
    whole = study_of(frame, tmp_path).train("ill", held_out=0, **keys)
    np.testing.assert_allclose(run.weights["weights_0"], whole.weights["weights_0"])


def test_trees_with_a_site_left_out_are_those_of_the_other_sites(tmp_path):
    frame, keys = patients(900, sites=3), WHOLE | PLAIN | {"columns": INPUTS, "rounds": 5}
    frame["dose"] += np.sin(frame.index) + frame.site
    p = np.zeros(len(frame))
    for own in (frame.site == site for site in range(3)):
        p[own] = exported(study_of(frame[~own], tmp_path).train("ill", **keys), tmp_path)(
            frame[own]
        )
    assert_agrees(
        study_of(frame, tmp_path).train("ill", folds="sites", **keys).scores,
        of_two(frame.ill.to_numpy(), p),
    )


@pytest.mark.parametrize("sites", [1, 4, 60])
def test_equal_rows_do_not_bias_the_scores(tmp_path, sites):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.integers(0, 150, 1800), "ill": rng.integers(0, 2, 1800)})
    study = study_of(frame.assign(site=frame.index % sites), tmp_path)
    run = study.train("ill", folds=5, rounds=10, **WHOLE | PLAIN | {"max_depth": 10})
    assert run.scores["auc"] == pytest.approx(0.5, abs=0.04)


def test_positive_classes_from_the_study_are_cross_validated(tmp_path):
    study = study_of(patients(), tmp_path, positive=[1, 2], min_cell=5)
    scores = study.train("stage", columns=INPUTS, folds=3).scores
    assert "stage = 1 or 2 at 4 sites, scored on 1,500 rows" in scores.summary()


def test_no_sites_own_scores_give_a_small_class_away_even_by_subtraction(tmp_path):
    frame = patients(800)
    frame.loc[frame.site == 2, "ill"] = (np.arange(200) < 2).astype(int)
    study = study_of(frame, tmp_path, min_cell=5)
    for keys in ({"folds": 3}, {"held_out": 0.9}):
        run = study.train("ill", columns=["age"], by_client=True, **keys)
        shown = {site for site, own in run.by_client.items() if own.get("accuracy")}
        assert shown == {*run.scores.by_site.index.unique(0)}
        assert (len(shown), "2" in shown) == (2, False)


def test_a_small_class_among_the_held_out_rows_suppresses_all_their_scores(tmp_path):
    frame = patients()
    is_held = draws(frame, tmp_path) < 0.2
    frame.loc[is_held, "ill"] = (np.arange(is_held.sum()) < 3).astype(int)
    run = study_of(frame, tmp_path, min_cell=5).train("ill", columns=INPUTS, group="patient")
    assert not [name for line in run.history for name in line if name.startswith("test_")]
    with pytest.raises(cv.CoveyError, match="fewer than 5 rows of a class are held out"):
        _ = run.scores


def test_a_studys_file_trains_and_then_scores_on_other_rows(tmp_path):
    analyses = {"early": {"method": "train", "label": "ill", "kind": "trees", "where": "age < 60"}}
    analyses["late"] = {"method": "score", "model": "early", "where": "age >= 60"}
    study = {
        "title": "T",
        "purpose": "P",
        "until": datetime.date(2099, 1, 1),
        "methods": ["train", "score"],
    }
    columns = {"age": "number", "dose": "number", "ward": "category", "ill": "number"}
    tables, frame = {"study": study, "columns": columns, "analysis": analyses}, patients()
    job = job_file(tmp_path, frame, "ill", {"client": "site"}, **tables)
    out = succeeding("study", "run", job, "--out", tmp_path / "out")
    assert f"scored on {(frame.age >= 60).sum()} rows" in out
    for name in ("early.importance.csv", "early.roc.csv", "late.curves.pdf", "report.docx"):
        assert (tmp_path / "out" / name).exists()
    assert "Boosted trees predicted ill from age" in (tmp_path / "out/report.html").read_text()


@pytest.mark.slow
def test_a_network_is_cross_validated(tmp_path):
    study, keys = study_of(patients(), tmp_path), {"kind": "mlp", "hidden": [16], "rounds": 8}
    found = study.train("cost", columns=INPUTS, folds=2, **keys).scores
    assert found.nobs == 1500
    assert found["r2"] == pytest.approx(
        study.train("cost", columns=INPUTS, **keys).scores["r2"], abs=0.1
    )


def test_a_tiny_site_is_left_out_with_another_and_neither_has_scores(tmp_path):
    frame = patients(800)
    frame.loc[:1, "site"] = 9
    scores = (
        study_of(frame, tmp_path, min_cell=5)
        .train("ill", columns=INPUTS, folds="sites", by_client=True)
        .scores
    )
    assert (scores.nobs, [*scores.by_site.index.unique(0)]) == (800, ["1", "2", "3"])


def test_a_column_that_is_rare_in_a_fold_is_in_no_model(tmp_path):
    frame = patients().assign(ward=lambda x: x.ward.where(x.index >= 8, "rare"))
    for folds, inputs in ((None, 10), (5, 3)):
        study = study_of(frame, tmp_path, min_cell=5)
        run = study.train("ill", columns=INPUTS, folds=folds, held_out=0)
        assert len(run.weights["weights_0"]) == inputs
    assert any("`ward`" in note and "in some fold" in note for note in run.scores.notes)


@pytest.mark.parametrize("kind", ["logistic", "mlp", "trees"])
def test_a_saved_model_is_scored_at_other_sites(tmp_path, kind):
    frame, new = patients(), patients(900, sites=3, seed=1)
    study = study_of(frame, tmp_path).derive(size="abs(dose)")
    keys = {"kind": kind, "columns": ["age", "size", "ward"], "rounds": 9, "out": tmp_path / "run"}
    run = study.train("ill", **keys)
    new[INPUTS].to_csv(tmp_path / "new.csv", index=False)
    succeeding("predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "p.csv")
    expected = of_two(
        new.ill.to_numpy(), pd.read_csv(tmp_path / "p.csv").probability_1.to_numpy(), 0.4
    )
    renamed = new.rename(columns={"age": "AGE", "dose": "Dose", "ill": "sick"})
    assert_agrees(study_of(renamed, tmp_path).score(run, "sick", threshold=0.4), expected, 1e-4)
    tables = {"train": {"threshold": 0.4}, "privacy": {"min_cell": 5}}
    job = job_file(tmp_path, new, "ill", {"client": "site"}, **tables)
    out = succeeding("score", tmp_path / "run", job, "--out", tmp_path / "scores.csv")
    assert "scored on 900 rows" in out
    found = pd.read_csv(tmp_path / "scores.csv", index_col=0)
    assert all(abs(found.value[n] - x) <= found.error[n] + 1e-5 for n, x in expected.items())
    assert (found.value == found.value.round(4)).all()


def test_scoring_names_what_does_not_fit_the_model(tmp_path):
    run, new = study_of(patients(), tmp_path).train("ill", columns=INPUTS), patients(seed=1)
    with pytest.raises(cv.CoveyError, match="there is no column `dose`"):
        study_of(new.drop(columns="dose"), tmp_path).score(run)
    with pytest.raises(cv.CoveyError, match='needs `age` as a "number"'):
        study_of(new.assign(age=new.ward), tmp_path).score(run)
    with pytest.raises(cv.CoveyError, match="no rows have a `ill` of the model's"):
        study_of(new.assign(ill=new.ill + 7), tmp_path).score(run)
    notes = study_of(new.replace({"ward": {"skin": "derm"}}), tmp_path).score(run).notes
    assert any("category of `ward` that the model has not seen" in note for note in notes)


def test_a_model_that_singles_out_a_row_is_refused(tmp_path):
    frame = patients().assign(age=lambda x: x.age.where(x.index > 0, 104))
    marked = frame.assign(ill=(frame.age > 100).astype(int))
    keys = WHOLE | PLAIN | {"columns": ["age"], "rounds": 1, "min_child_weight": 0}
    probe = study_of(marked, tmp_path).train("ill", **keys)
    with pytest.raises(cv.CoveyError, match="sets fewer than 5 rows apart"):
        study_of(frame, tmp_path, min_cell=5).score(probe)


def test_a_threshold_just_beside_an_earlier_one_gives_no_row_away(tmp_path):
    run = study_of(patients(), tmp_path).train("ill", kind="trees", columns=INPUTS)
    new = patients(seed=1)
    study, p = study_of(new, tmp_path, min_cell=5), np.unique(exported(run, tmp_path)(new))
    low, high = (float(p[i] + p[i + 1]) / 2 for i in (len(p) // 2, len(p) // 2 + 1))
    first, second = study.score(run, threshold=low), study.score(run, threshold=high)
    assert ("sensitivity" in first.table.index, "sensitivity" in second.table.index) == (
        True,
        False,
    )
    assert "are suppressed" in second.notes[-1]
    points = pd.concat([first.roc, second.roc]).sensitivity.sort_values() * new.ill.sum()
    assert not is_small(points.diff().round(), 5).any()
    assert study.score(run, threshold=low)["sensitivity"] == first["sensitivity"]


@pytest.mark.parametrize("kind", ["logistic", "trees"])
def test_a_held_out_row_of_a_class_that_no_training_row_has_is_left_out(tmp_path, kind):
    frame = patients().astype({"ill": str})
    is_held = draws(frame, tmp_path) < 0.2
    frame.loc[is_held.argmax(), "ill"] = "unsure"
    run = study_of(frame, tmp_path).train(
        "ill", kind=kind, columns=INPUTS, group="patient", rounds=3
    )
    assert run.scores.nobs == is_held.sum() - 1
    assert any("dropped 1 of the rows" in note for note in run.scores.notes)


RANGES = {"age": {"range": [20, 90]}, "dose": {"range": [-13, 13]}}
LABELS = {"ill": {"categories": [0, 1]}, "stage": {"categories": [0, 1, 2]}}
LABELS |= {"cost": {"range": [4000, 6500]}}


def private_job(folder, frame, label, **train):
    data = {"client": "site", "ignore": ["ward", "patient", *(LABELS.keys() - {label})]}
    tables = {"columns": RANGES | {label: LABELS[label]}, "privacy": {"epsilon": 2}, "train": train}
    tables["model"] = {"kind": "linear" if label == "cost" else "logistic"}
    return job_file(folder, frame, label, data, **tables)


@pytest.mark.parametrize("label", LABELS)
def test_noisy_scores_lie_within_their_error_and_fit_the_budget(tmp_path, label):
    frame = patients(20_000).assign(dose=lambda x: x.dose.abs().fillna(13))
    succeeding(
        "simulate", private_job(tmp_path, frame, label, rounds=3, seed=1), "--out", tmp_path / "run"
    )
    run = cv.open_run(tmp_path / "run")
    found, last = scores_in(run).table, run.history[-1]
    for name in {"ill": ["auc", "accuracy"], "stage": ["accuracy"], "cost": ["rmse"]}[label]:
        exact = last[f"test_{name}"]
        assert 0 < abs(found.value[name] - exact) < found.error[name] < 0.3 * exact
    steps, scoring = RunFolder(tmp_path / "run").read()[0].ledger
    assert (steps[1:], scoring[1:]) == ((0.1, 15), (1, 1))
    assert last["epsilon"] == pytest.approx(epsilon_of([Charge(*steps), Charge(*scoring)], 1e-9))
    assert last["epsilon"] == pytest.approx(2, rel=0.01)


@pytest.mark.slow
def test_the_stated_error_of_noisy_scores_holds_and_is_not_idle(tmp_path):
    frame = patients(3000).assign(dose=lambda x: x.dose.abs().fillna(13))
    run = (study := study_of(frame, tmp_path)).train("ill", columns=["age", "dose"])
    exact, shares = study.score(run).table.value, []
    for seed in range(40):
        table = load_table(private_job(tmp_path, frame, "ill", seed=seed), True, print)
        found = scores_in(
            AtHand().answer(table, table.score(model_of(run), None, table.spec.train))
        )
        shares.append((abs(found.table.value - exact) / found.table.error).dropna())
    shares = pd.DataFrame(shares)
    assert shares.shape == (40, 5)
    assert (shares < 1).mean().min() >= 0.85
    assert shares.max().min() > 0.35


@pytest.mark.parametrize("group", [None, "patient"])
@pytest.mark.parametrize("where", [None, "age > 50"])
def test_under_a_budget_one_more_row_changes_the_two_parts_by_one_row(tmp_path, group, where):
    rng, found = np.random.default_rng(0), []
    frame = pd.DataFrame(rng.integers(0, 2, (2000, 4)), columns=["x", "ill", "age", "note"])
    frame = frame.assign(age=frame.age * 99, site="a", note=np.where(frame.note, "some", ""))
    frame["patient"] = np.where(rng.random(2000) < 0.5, "", "P" + frame.index.astype(str))
    columns = {"x": {"range": [0, 1]}, "ill": {"categories": [0, 1]}, "note": "text"}
    tables = {"columns": columns, "derive": {"bare": "missing(note)"}, "privacy": {"epsilon": 1}}
    tables["train"] = {"group": group} if group else {}
    data = {"client": "site", "ignore": []} | ({"where": where} if where else {})
    rules = Rules(noise=Noise(1, 1, 1e-9))
    for start in range(9, -1, -1):
        table = load_table(job_file(tmp_path, frame[start:], "ill", data, **tables), True, print)
        question = table.train(table.spec, ["x", "bare"])
        rows = Selected.of(table.cells_for(question)["a"], question.selection)
        parts = alone(question.method._parts(Pool(rows, rules, Party("a"), "", "")))[:2]
        cells = (
            4 * x.numbers("x") + 2 * x.numbers("bare") + x.coded("ill").among("01") for x in parts
        )
        found.append(np.concatenate([np.bincount(x.astype(int), minlength=8) for x in cells]))
    assert abs(np.diff(found, axis=0)).sum(1).max() == 1


def test_folds_and_trees_have_no_privacy_budget(tmp_path):
    job = private_job(tmp_path, patients(), "ill", folds=3)
    assert "`folds` has no differential privacy" in refusal("simulate", job)
