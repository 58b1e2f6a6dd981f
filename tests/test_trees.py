"""Boosted trees on files at hand, against XGBoost on the pooled rows."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import xgboost
from boosting import INPUTS, OBJECTIVES, PLAIN, WHOLE, draws, exported, matrix, patients, study_of
from bs4 import BeautifulSoup
from helpers import slow_except
from sklearn.metrics import r2_score, roc_auc_score
from studies import job_file, refusal, succeeding

import covey as cv
from covey.deploy.job_files import load_table
from covey.deploy.table_runs import model_of
from covey.runs.folder import RunFolder
from covey.runs.progress import progress_of
from covey.simulator.questions import AtHand
from covey.tabular.methods.binning import shared_edges, sorted_keys
from covey.tabular.models import Model
from covey.tabular.sums import alone


def assert_same(first, second):
    assert first.keys() == second.keys()
    for name, array in first.items():
        np.testing.assert_array_equal(array, second[name], name)


@pytest.mark.parametrize(
    ("label", "more"),
    [
        ("ill", {}),
        ("ill", {"scale_pos_weight": 3, "reg_lambda": 7, "min_child_weight": 12}),
        ("stage", {"max_depth": 2}),
        ("cost", {}),
        ("cost", {"gamma": 200_000, "learning_rate": 0.5}),
    ],
)
def test_the_trees_are_xgboosts(tmp_path, label, more):
    frame, settings = patients(), PLAIN | {"max_depth": 3} | more
    # Under a high `min_child_weight`, XGBoost's search misses some splits of categories.
    columns = INPUTS[:2] if "min_child_weight" in more else INPUTS
    run = study_of(frame, tmp_path).train(label, columns=columns, rounds=8, **WHOLE, **settings)
    settings |= {"objective": OBJECTIVES[label], "num_class": 3 * (label == "stage")}
    if weight := more.get("scale_pos_weight"):  # with which XGBoost only nears the weighted mean
        settings["base_score"] = np.average(frame.ill, weights=np.where(frame.ill, weight, 1))
    booster = xgboost.train(settings, rows := matrix(frame[columns], frame[label]), 8)
    np.testing.assert_allclose(exported(run, tmp_path)(frame), booster.predict(rows), rtol=2e-4)
    gains = pd.Series(booster.get_score(importance_type="total_gain"))
    assert run.importance == pytest.approx(dict(gains / gains.sum()), abs=1e-3)


@pytest.mark.parametrize("label", OBJECTIVES)
def test_predict_and_the_export_agree_on_new_rows(tmp_path, label):
    frame, new = patients(), patients(300, seed=1)
    frame["dose"] += np.random.default_rng(0).normal(size=len(frame))
    new.loc[:9, "age"], new.loc[10:19, "dose"] = np.nan, 1e30
    new = new[new.ward != "Eye"]  # so that pandas numbers the categories in another way
    run = study_of(frame, tmp_path).train(label, kind="trees", columns=INPUTS, out=tmp_path / "run")
    new[INPUTS].to_csv(tmp_path / "new.csv", index=False)
    succeeding("predict", tmp_path / "run", tmp_path / "new.csv", "--out", tmp_path / "out.csv")
    succeeding("export", tmp_path / "run", "--out", tmp_path / "trees.json")
    expected = xgboost.Booster(model_file=tmp_path / "trees.json").predict(matrix(new[INPUTS]))
    found = pd.read_csv(tmp_path / "out.csv").iloc[:, -expected[0].size :]
    np.testing.assert_allclose(found.squeeze(), expected, rtol=2e-5, atol=1e-7)
    own = run.predict(new[[*INPUTS, "patient"]])
    assert own.index.equals(new.index)
    np.testing.assert_array_equal(own.iloc[:, -expected[0].size :], found)
    assert "must end in .json" in refusal("export", tmp_path / "run", "--out", tmp_path / "a.ubj")


def test_a_split_of_missing_values_from_all_others_is_exported(tmp_path):
    frame = patients().assign(a=lambda x: x.ward.isna() * 2 + x.dose.isna() * 1.0 + 0.5)
    run = study_of(frame, tmp_path, columns={"a": "number"}).train(
        "a", columns=INPUTS, rounds=1, **WHOLE, **PLAIN | {"learning_rate": 1, "reg_lambda": 0}
    )
    np.testing.assert_allclose(exported(run, tmp_path)(frame), frame.a, atol=1e-5)


@pytest.mark.parametrize("label", OBJECTIVES)
def test_however_the_rows_are_dealt_the_trees_have_the_same_bits(tmp_path, label):
    frame = patients(1200)
    frame["dose"] += np.random.default_rng(0).normal(size=len(frame))
    frame = pd.concat([frame, frame[:3]])
    runs = []
    for sites in (1, 4, 40):
        dealt = frame.sample(frac=1, random_state=sites).assign(site=np.arange(len(frame)) % sites)
        runs.append(study_of(dealt, tmp_path).train(label, kind="trees", columns=INPUTS, rounds=12))
    assert_same(runs[0].weights, runs[1].weights)
    assert_same(runs[0].weights, runs[2].weights)


def trees_job(folder, **train):
    tables = {"model": {"kind": "trees", "max_depth": 3}, "train": {"rounds": 6} | train}
    return job_file(
        folder, patients(), "ill", {"client": "site"}, privacy={"min_cell": 5}, **tables
    )


def test_sites_that_mask_give_the_bits_of_the_quick_simulation(tmp_path):
    job = trees_job(tmp_path, folds=2)
    for name, *options in (["quick"], ["masked", "--masking"]):
        succeeding("simulate", job, "--out", tmp_path / name, *options)
    quick, masked = (cv.open_run(tmp_path / name) for name in ("quick", "masked"))
    assert (quick.history[-1]["masked"], masked.history[-1]["masked"]) == (False, True)
    assert_same(quick.weights, masked.weights)
    assert quick.history[-1]["scores"] == masked.history[-1]["scores"]
    assert quick.history[2]["bytes_up"] == pytest.approx(masked.history[2]["bytes_up"], rel=0.05)


@pytest.mark.parametrize("train", [{}, {"folds": 3}])
def test_a_stopped_run_goes_on_to_the_same_trees(tmp_path, train):
    table, folder = load_table(job := trees_job(tmp_path, **train), True, print), tmp_path / "run"
    prepared = AtHand().prepared(table, table.train(table.spec), RunFolder(folder))
    three_rounds = progress_of(lambda line: line["round"] == 3, False)
    assert len(prepared.run(RunFolder(folder), three_rounds).history) == 3
    succeeding("simulate", job, "--out", folder, "--masking")
    whole, resumed = AtHand().answer(table, table.train(table.spec)), cv.open_run(folder)
    assert_same(whole.weights, resumed.weights)
    for key in ("scores", "importance", "validation_loss"):
        assert whole.history[-1][key] == resumed.history[-1][key]
    assert "fits" not in resumed.state


def test_it_stops_early_and_keeps_the_best_round(tmp_path):
    study, out = study_of(patients(), tmp_path), tmp_path / "run"
    keys = {"kind": "trees", "columns": INPUTS, "learning_rate": 0.5}
    run = study.train("ill", early_stopping_rounds=4, out=out, **keys)
    best = np.argmin([line["validation_loss"] for line in run.history]) + 1
    assert (run.best_round, len(run.history)) == (best, best + 4)
    saved = safetensors.numpy.load_file(out / "model.safetensors")
    assert_same(saved, study.train("ill", rounds=int(best), **keys).weights)
    assert len(saved["starts"]) == best + 1
    assert saved.keys() == {
        "base",
        "starts",
        "feature",
        "value",
        "left",
        "missing_left",
        "categories",
    }
    page = BeautifulSoup((out / "report.html").read_text(), "html.parser")
    shown = [cell.text for cell in page.select("#importance bdi")]
    assert shown == sorted(INPUTS, key=run.importance.get, reverse=True)
    assert len(page.select("#score-curves svg")) == 3
    assert f"{run.scores['auc']:.3f} (" in page.select_one("#scores").text


def leaves(run, frame, folder):
    exported(run, folder)
    booster = xgboost.Booster(model_file=folder / "model.json")
    return booster.predict(matrix(frame[booster.feature_names]), pred_leaf=True).T


def test_no_leaf_has_few_rows_and_a_rare_category_chooses_no_side(tmp_path):
    frame = patients(600).assign(ward=lambda x: x.ward.where(x.index > 2, "rare"))
    frame.loc[:2, "cost"], wards = 90_000, {"ward": {"categories": [*frame.ward.dropna().unique()]}}
    keys = WHOLE | PLAIN | {"columns": INPUTS, "rounds": 5, "max_depth": 9}
    free = study_of(frame, tmp_path, columns=wards).train("cost", **keys)
    assert (
        min(np.unique(x, return_counts=True)[1].min() for x in leaves(free, frame, tmp_path)) == 1
    )
    run = study_of(frame, tmp_path, columns=wards, min_cell=7).train("cost", **keys)
    assert min(np.unique(x, return_counts=True)[1].min() for x in leaves(run, frame, tmp_path)) == 7
    predict, rare = exported(run, tmp_path), frame.assign(ward="rare")
    none = rare.assign(ward=pd.Series([None] * 599 + ["rare"], dtype="str"))
    np.testing.assert_array_equal(predict(rare), predict(none))


def test_a_flag_has_classes_even_if_listed_as_a_number_unless_the_objective_says_otherwise(
    tmp_path, caplog
):
    keys = {"kind": "trees", "columns": INPUTS, "rounds": 3}
    plain, listed = (study_of(patients(), tmp_path, columns=x) for x in ({}, {"ill": "number"}))
    assert_same(plain.train("ill", **keys).weights, listed.train("ill", **keys).weights)
    assert len(plain.train("stage", **keys).weights["base"]) == 3
    assert "`stage` has few whole numbers, taken for classes" in caplog.text
    for study, label in ((plain, "stage"), (listed, "ill")):
        assert "test_r2" in study.train(label, objective="reg:squarederror", **keys).history[-1]


def test_a_sample_that_lacks_only_a_few_rows_gives_no_tree(tmp_path):
    keys = WHOLE | {"columns": INPUTS, "rounds": 30, "subsample": 1 - 1 / 1500, "max_depth": 1}
    trees = study_of(patients(), tmp_path, min_cell=50).train("cost", **keys).weights
    sizes, roots = np.diff(trees["starts"]), trees["value"][trees["starts"][:-1]]
    assert 10 < (sizes == 1).sum() < 30  # since now and then a sample has all the rows
    assert not roots[sizes == 1].any()


def test_nearly_equal_shares_choose_unrelated_rows(tmp_path):
    study, keys = study_of(patients(), tmp_path), {"kind": "trees", "columns": INPUTS, "rounds": 1}
    for name in ("validation", "subsample"):
        a, b = (study.train("cost", **keys, **{name: x}).history[0] for x in (0.3, 0.3 + 1e-12))
        assert a["train_loss"] != b["train_loss"]


def test_a_loss_that_diverges_is_not_the_best(tmp_path):
    keys = PLAIN | {"reg_lambda": 0, "min_child_weight": 0, "learning_rate": 1, "subsample": 0.5}
    keys |= {"kind": "trees", "columns": INPUTS, "rounds": 60, "early_stopping_rounds": 60}
    run = study_of(patients(), tmp_path).train("ill", **keys)
    losses = [line["validation_loss"] for line in run.history]
    assert (run.best_round, min(losses) > 0.5, max(losses) > 100) == (1, True, True)


def test_under_the_rules_trees_need_masks(tmp_path):
    with pytest.raises(cv.CoveyError, match="own histograms would tell of single rows"):
        study_of(patients(sites=2), tmp_path, min_cell=5).train("ill", kind="trees", columns=INPUTS)


@pytest.mark.parametrize("least", [1, 50])
@pytest.mark.parametrize("kind", ["normal", "skewed", "mostly zero", "few", "close", "none"])
def test_bins_are_about_equal(kind, least):
    z = np.random.default_rng(0).normal(size=20_000)
    values = {"normal": z, "skewed": -np.exp(9 * z), "mostly zero": z * (z > 1), "none": z * np.nan}
    values |= {"few": z.clip(-2, 2).round(1), "close": 1000 + z}
    values = values[kind].astype(np.float32)
    (edges,) = alone(shared_edges([sorted_keys(values)], len(z), 64, least))
    counts = np.bincount(np.searchsorted(edges, values[values == values], "right"))
    if kind in ("few", "none"):
        assert (
            counts.tolist() == np.unique(values[values == values], return_counts=True)[1].tolist()
        )
        return
    assert 56 <= len(counts) <= 64 or (kind, least) == ("mostly zero", 50)
    assert counts.min() >= least
    assert counts[1:].max() < 2.5 * counts[1:].mean()


def test_the_bins_and_the_trees_owe_nothing_to_held_out_rows(tmp_path):
    frame = patients().assign(dose=lambda x: x.dose + np.sin(x.index))
    is_held, keys = draws(frame, tmp_path) < 0.2, {"kind": "trees", "columns": INPUTS, "rounds": 4}
    other = frame.assign(dose=frame.dose + 1000 * is_held, cost=frame.cost * (1 + is_held))
    runs = (study_of(x, tmp_path).train("cost", group="patient", **keys) for x in (frame, other))
    assert_same(*(run.weights for run in runs))


def test_the_defaults_beat_xgboosts_on_noisy_rows(tmp_path):
    frame, new = patients(), patients(4000, seed=1)
    for label, metric in (("ill", roc_auc_score), ("cost", r2_score)):
        run = study_of(frame, tmp_path).train(label, kind="trees", columns=INPUTS, held_out=0)
        rows = matrix(frame[INPUTS], frame[label])
        theirs = xgboost.train({"objective": OBJECTIVES[label]}, rows, 100).predict(
            matrix(new[INPUTS])
        )
        assert metric(new[label], exported(run, tmp_path)(new)) > metric(new[label], theirs)


@pytest.mark.parametrize("name", slow_except(["credit_default", "ist"], ["credit_default"]))
def test_on_real_data_the_auc_is_within_three_thousandths_of_xgboosts(shared, tmp_path, name):
    frame = pd.read_csv(shared / f"data/{name}.csv")
    columns, label = [*frame.columns[2 if name == "ist" else 1 : 24]], frame.columns[24]
    frame = frame.assign(
        site=frame.get("COUNTRY", frame.index % 10), patient=frame.index.astype(str)
    )
    frame["patient"], settings = "P" + frame.patient, PLAIN | {"learning_rate": 0.1}
    run = study_of(frame, tmp_path, min_cell=0).train(
        label, columns=columns, group="patient", rounds=100, **WHOLE | settings | {"held_out": 0.2}
    )
    is_held, rows = draws(frame, tmp_path) < 0.2, matrix(frame[columns], frame[label])
    parts = (rows.slice(np.flatnonzero(part)) for part in (~is_held, is_held))
    booster = xgboost.train(settings | {"objective": "binary:logistic"}, next(parts), 100)
    expected = roc_auc_score(frame[label][is_held], booster.predict(next(parts)))
    assert (run.scores.nobs, run.scores["auc"]) == (
        is_held.sum(),
        pytest.approx(expected, abs=3e-3),
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"n_estimators": 5}, "Use `rounds`"),
        ({"l2": 3}, "`reg_lambda` in place of `l2`"),
        ({"kind": "mlp", "max_depth": 3}, '`max_depth` is for kind = "trees"'),
        ({"kind": "mlp", "validation": 0.3}, 'are for kind = "trees"'),
        ({"max_depth": 13}, "<= 12"),
        ({"learning_rate": 2}, "at most 1"),
        ({"scale_pos_weight": 2}, "two classes"),
        ({"validation": 1e-9}, "none would be left for stopping early"),
        ({"folds": 100, "max_depth": 12}, "histograms could take"),
        ({"folds": 3, "held_out": 0.5}, "leave `held_out` out"),
        ({"folds": "site"}, 'a number or "sites"'),
        ({"group": "site"}, 'folds = "sites"'),
        ({"threshold": 0.3}, "two classes"),
        ({"group": "stage"}, "`group` must be a stored column"),
    ],
)
def test_mistakes(tmp_path, keys, message):
    with pytest.raises(cv.CoveyError, match=message):
        study_of(patients(), tmp_path).train("stage", **{"kind": "trees", "columns": INPUTS} | keys)


def test_damaged_trees_are_refused_before_any_compiled_loop_reads_them(tmp_path):
    run = study_of(patients(), tmp_path).train("ill", columns=INPUTS, rounds=2, **WHOLE)
    model, trees = model_of(run), run.weights
    for change in (
        {"left": 0 * trees["left"]},
        {"left": trees["left"] + np.uint16(200)},
        {"feature": trees["feature"] + np.int16(3)},
        {"starts": trees["starts"] + np.int32(1)},
        {"starts": trees["starts"][:0]},
        {"value": trees["value"][1:]},
        {"value": trees["value"].astype(float)},
        {"categories": trees["categories"][1:]},
        {"base": np.zeros(2)},
    ):
        with pytest.raises(cv.CoveyError, match="do not fit its columns"):
            Model(model.preparation, trees | change)
