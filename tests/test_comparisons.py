"""Runs side by side."""

import itertools
import json
import re

import numpy as np
import pytest
from browser import opened, rows_of
from deployment import covey
from reporting import assert_inert, page_in, private_run

import covey as cv


def test_runs_are_compared_on_one_page(tmp_path):
    runs = {
        tmp_path / name: reporting(tmp_path / name, {"test_loss": 1 / n}, n, n)
        for name, n in (("<b>first", 6), ("second", 3))
    }
    assert "must end in .html" in covey("report", *runs, "--out", tmp_path / "both.png")[1]
    assert covey("report", *runs, "--out", tmp_path / "both.html")[0] == 0
    page = opened(tmp_path / "both.html")
    assert_inert(page)
    table = {name: values for name, *values in zip(*rows_of(page, "summary"), strict=True)}
    assert table["At the last round"] == ["<b>first", "second"]
    losses = [run.history[-1]["test_loss"] for run in runs.values()]
    assert list(map(float, table["Test loss"])) == pytest.approx(losses, abs=1e-3)
    assert [path["d"].count("L") for path in page.select("#curves figure")[0].select("path")] == [
        5,
        2,
    ]
    assert ["seed", "6", "3"] in rows_of(page, "settings")
    assert "holds no finished round" in covey("report", *runs, tmp_path / "none")[1]


def sweep(root, seeds=(0, 1, 2), rounds=2, name="rate"):
    """Runs whose metric is the round's number times the rate times one more than the seed."""
    for rate, seed in itertools.product((1, 10), seeds):
        first = 0.0, rate * (seed + 1.0)
        rising = cv.Algorithm(lambda s, rows: ((s[0] + s[1], s[1]), {"n": s[0] + s[1]}), first)
        job = cv.Job(rising, cv.data.iid([1, 2], 2), rounds, seed=seed, settings={name: rate})
        cv.simulate(job, root / str(rate) / str(seed))


def test_runs_that_differ_only_in_their_seed_are_averaged(tmp_path):
    sweep(tmp_path)
    status, printed = covey("report", tmp_path, "--mean", "--out", tmp_path / "all.html")
    assert status == 0
    assert re.search(
        r"rate 1 +0, 1, 2 +4(\.0*)? ± 2\n *rate 10 +0, 1, 2 +40(\.0*)? ± 20\n", printed
    )
    page = opened(tmp_path / "all.html")
    assert [row[0] for row in rows_of(page, "summary")[1:]] == ["rate 1", "rate 10"]
    assert len(page.select("#curves figure")[0].select("path.band")) == 2


def test_a_mean_takes_no_run_twice_and_none_that_is_unfinished(tmp_path):
    sweep(tmp_path / "a", seeds=[0])
    sweep(tmp_path / "b", seeds=[0])
    assert "have the same seed" in covey("report", tmp_path, "--mean")[1]
    settings = tmp_path / "a/1/0/run.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"rounds": 9}))
    assert "would bias a mean" in covey("report", tmp_path / "a", "--mean")[1]


def means(root):
    status, printed = covey("report", root, "--mean", "--out", root / "all.html")
    assert status == 0, printed
    return printed


def test_other_lengths_and_settings_with_coveys_names_are_kept_apart(tmp_path):
    sweep(tmp_path / "a", seeds=[0], name="cohort")
    sweep(tmp_path / "b", seeds=[1], name="cohort", rounds=3)
    labels = re.findall(r"rounds (\d), own cohort (\d+)", means(tmp_path))
    assert labels == [("2", "1"), ("2", "10"), ("3", "1"), ("3", "10")]


def own_training(folder, seed, step, rounds=2, **options):
    config = {"step": step}

    def train(weights, data):
        moved = weights + config["step"] + 0 * seed
        return moved, {"loss": float(moved[0]) if moved < 100 else np.nan}

    model = cv.models.from_python(np.zeros(1, "float32"), train)
    job = cv.Job(cv.algorithms.fedavg(model), cv.data.iid([1, 2], 2), rounds, seed=seed, **options)
    return lambda **more: cv.simulate(job, folder / str(seed), **more)


def test_a_run_is_averaged_by_the_code_that_made_its_rounds(tmp_path):
    for seed, step in enumerate([1, 1, 5]):
        own_training(tmp_path, seed, step)()
    own_training(tmp_path, 1, 5)(accept_changes=True)
    assert re.search(r"code of 0 +0, 1 +2(\.0*)? ± 0\n.*code of 2 +2 +10", means(tmp_path))


def test_a_run_that_diverged_or_was_stopped_does_not_pass_for_a_whole_one(tmp_path):
    with pytest.warns(cv.CoveyWarning):
        own_training(tmp_path, 0, 60, rounds=3)()
    own_training(tmp_path, 1, 1, rounds=9, patience=3)()
    assert "note: 0 skipped every round after 1" in means(tmp_path)
    assert "skipped every round after 1" in (tmp_path / "all.html").read_text()
    own_training(tmp_path, 2, 1, rounds=9, patience=3)(on_round=lambda record: True)
    assert "2 has only 1 of 9 rounds" in covey("report", tmp_path, "--mean")[1]


def reporting(folder, metrics, seed=0, rounds=2, **options):
    algorithm = cv.Algorithm(lambda n, rows: (n + 1, metrics), 0)
    return cv.simulate(
        cv.Job(algorithm, cv.data.iid([1, 2], 2), rounds, seed=seed, **options), folder
    )


def test_a_metric_of_any_value_is_reported_and_compared(tmp_path):
    odd = {"huge": np.float64(1.7e308), "tiny": np.float64(5e-324), "long": np.int64(2**63 - 1)}
    odd |= {"nan": np.nan, "inf": np.inf, "nested": {"a": 1.0}, "train_": 1.0, "test": 2.0}
    reporting(tmp_path / "a", odd | {"test_loss": 1.0, "gap": 1.0})
    reporting(tmp_path / "b", odd | {"test_loss": np.ones(2), "gap": {"a": 1.0}})
    for seed in (0, 1):
        reporting(tmp_path / f"c{seed}", odd | {"gap": np.ones(3)}, seed, settings={"c": 1})
    assert covey("report", tmp_path, "--out", tmp_path / "each.html")[0] == 0
    means(tmp_path)
    table = {
        n: cells
        for n, *cells in zip(*rows_of(page_in(tmp_path / "all.html"), "summary"), strict=True)
    }
    assert (table["Gap"], table["Test loss"]) == (["1.000", "\u2013", "\u2013"],) * 2


def test_settings_of_any_name_and_length_are_shown_and_keep_runs_apart(tmp_path):
    for seed in (0, 1):
        settings = dict.fromkeys(["items", "optimizer.rate", "0", "delta", "own delta"], seed + 7)
        settings |= {"algorithm": "mine", "where": "home", "empty": ""}
        reporting(tmp_path / "a" / str(seed), {"n": 1.0}, seed, settings=settings)
        reporting(tmp_path / "b" / str(seed), {"n": 1.0}, seed, settings={"x": [0] * 200 + [seed]})
    assert "±" not in means(tmp_path / "a") + means(tmp_path / "b")
    rows = rows_of(page_in(tmp_path / "a/all.html"), "settings")
    for name in ("items", "optimizer.rate", "0", "own delta", "own own delta"):
        assert [name, "7", "8"] in rows
    assert ["own where", "home", "home"] in rows
    assert "simulated clients" in (tmp_path / "a/0/report.html").read_text()


def test_the_epsilon_of_repeats_holds_for_each_of_them(tmp_path):
    private_run(tmp_path / "0", 0, on_round=lambda record: True)
    most = private_run(tmp_path / "1", 1)
    assert most <= float(re.search(r"0, 1 +(\S+)\n", means(tmp_path))[1]) < most + 1e-3
