"""Runs side by side."""

import itertools
import json
import pickle
import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from browser import opened, rows_of
from bs4 import BeautifulSoup
from deployment import covey
from helpers import classification
from matplotlib import pyplot
from reporting import assert_inert, page_in, private_run

import covey as cv
from covey.report.differences import abridged
from covey.runs.settings import settings_of


def line(folder, losses, seed=0, **options):
    """A run with these validation losses, a test accuracy of a tenth a round, and 8 bytes up."""

    def one_round(n, rows):
        loss = cv.map(lambda n: jnp.array(losses, "float32")[n], n)
        sent = cv.sum(cv.reduce(jnp.add, 0.0, rows))
        scores = {"validation_loss": loss, "test_accuracy": (n + 1) / 10, "sent": sent}
        return n + 1, scores

    clients = cv.data.iid(np.float32([1, 2]), 2)
    algorithm = cv.Algorithm(one_round, np.int32(0), name="line")
    return cv.simulate(cv.Job(algorithm, clients, len(losses), seed=seed, **options), folder)


@pytest.fixture(scope="module")
def lines(tmp_path_factory):
    root = tmp_path_factory.mktemp("lines")
    line(root / "<b>first", [4, 1, 2, 3, 5, 6], settings={"<i>x": "<script>hit()</script>"})
    line(root / "second", [4, 3, 2], seed=3)
    return root


def test_a_comparison_has_the_best_round_and_the_cost_of_a_target(lines):
    table = cv.compare(lines).table
    assert table.index.tolist() == ["<b>first", "second"]
    assert all(dtype.kind in "fi" for dtype in table.dtypes)
    expected = {"test_accuracy": [0.6, 0.3], "best_round": [2, 3], "best_test_accuracy": [0.2, 0.3]}
    expected |= {"rounds_to_target": [3, 3], "bytes_to_target": [24, 24], "bytes_up": [48, 24]}
    assert pytest.approx(np.array([*expected.values()])) == table[list(expected)].to_numpy().T
    for options, rounds in [
        ({"target": 0.5}, [5, np.nan]),
        ({"score": "validation_loss"}, [2, 3]),
        ({"score": "max:validation_loss", "target": 5}, [5, np.nan]),
    ]:
        np.testing.assert_equal(
            cv.compare(lines, **options).table["rounds_to_target"].values, rounds
        )


def test_runs_are_compared_on_one_page_and_in_the_terminal(lines, tmp_path):
    assert "must end in .html" in covey("report", lines, "--out", tmp_path / "both.png")[1]
    status, printed = covey("report", lines, "--target", "0.5", "--out", tmp_path / "both.html")
    assert (status, printed.split("\nWrote")[0]) == (0, repr(cv.compare(lines, target=0.5)))
    page = opened(tmp_path / "both.html")
    assert_inert(page)
    assert page.h2.text == "What differs"
    assert rows_of(page, "differences") == [
        ["Run", "rounds", "seed", "<i>x"],
        ["<b>first", "6", "0", "<script>hit()</script>"],
        ["second", "3", "3", "none"],
    ]
    summary = rows_of(page, "summary")
    assert summary[0][1:] == ["Last round", "Best validation round", "To reach test accuracy 0.5"]
    assert summary[2] == ["<b>first", "0.600", "6", "2", "0.200", "1.000", "5", "40 bytes"]
    assert summary[3][-2:] == ["never", "\u2013"]
    assert all(re.search(" +".join(map(re.escape, row)), printed) for row in summary)
    assert ["algorithm", "line"] in rows_of(page, "shared")
    assert "holds no finished round" in covey("report", lines, tmp_path)[1]
    cell = BeautifulSoup(cv.compare(lines)._repr_html_(), "html.parser")
    assert not cell.select("script, style, b, i")
    assert "The target is the best value that every run reaches" in cell.text


@pytest.mark.parametrize("width", [1200, 390])
def test_the_tables_fit_the_page(lines, tmp_path, width):
    names = {"a_long_name_" * 8: lines / "second", "and " * 30: lines / "<b>first"}
    cv.compare(names).save(path := tmp_path / "page.html")
    measuring = """<script>document.title = [...document.querySelectorAll('html, .card:has(.runs)')]
        .map(each => each.scrollWidth - each.clientWidth)</script>"""
    text = re.sub("<meta http-equiv.*?>", "", path.read_text()) + measuring
    path.write_text(text.replace("<main>", f'<main style="max-width: {min(width, 1120)}px">'))
    overflows = opened(path, size=(width, 800)).title.text.split(",")
    assert overflows == ["0"] * 5


def test_a_figure_has_each_curve_by_round_or_by_bytes(lines):
    comparison = cv.compare({"_a $x$": lines / "second", "b": lines / "second"})
    figure = comparison.plot("validation_loss", by="bytes")
    first, twin = figure.axes[0].lines
    assert first.get_xydata().tolist() == [[8, 4], [16, 3], [24, 2]]
    assert first.get_marker() != twin.get_marker()
    assert [text.get_text() for text in figure.legends[0].texts] == ["_a $x$", "b"]
    (axes,) = comparison.plot().axes
    assert (axes.get_ylabel(), list(axes.lines[0].get_xdata())) == ("Test accuracy", [1, 2, 3])
    pyplot.close("all")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda runs: cv.compare([]), "no runs to compare"),
        (lambda runs: cv.compare([runs, 3]), "cannot compare a int"),
        (lambda runs: cv.compare(runs / "third"), "third does not exist"),
        (lambda runs: cv.compare(runs, score="f1"), "They have test_accuracy, validation_loss"),
        (lambda runs: cv.compare(runs, score="sent"), '"max:sent" or "min:sent"'),
        (lambda runs: cv.compare(runs, target="high"), "`target` must be a number"),
        (lambda runs: cv.compare(runs).plot(by="time"), '"round" or "bytes"'),
    ],
)
def test_mistakes(lines, call, message):
    with pytest.raises(cv.CoveyError, match=message):
        call(lines)


def test_runs_in_memory_are_named_by_what_differs_and_outlast_a_pickle(tmp_path):
    def job(rate, seed):
        clients = cv.data.dirichlet(classification(12), 2, 5.0, seed=seed)
        weights = np.full((classification(1)[0].shape[1], 3), seed, "float32")
        loss = optax.softmax_cross_entropy_with_integer_labels
        model = cv.models.from_jax(weights, lambda w, x: x @ w, loss)
        algorithm = cv.algorithms.fedavg(model, optax.sgd(rate), batch_size=None)
        return cv.Job(algorithm, clients, 1, seed=seed)

    a, b = cv.simulate(job(0.03713, 0)), cv.simulate(job(0.01729, 0))
    names = ["sgd(learning_rate=0.03713)", "sgd(learning_rate=0.01729)"]
    differences = cv.compare([a, pickle.loads(pickle.dumps(b))]).differences
    assert differences.to_dict() == {"optimizer": dict(zip(names, names, strict=True))}
    cv.simulate(job(0.03713, 1), tmp_path)  # with another partition, and other first weights
    for saved in (tmp_path, cv.open_run(tmp_path)):
        means = cv.compare([a, b, saved], mean=True)
        assert means.table["seeds"].to_dict() == dict(zip(names, [2, 1], strict=True))
        assert list(means.differences) == ["optimizer", "seed"]


def test_what_no_setting_explains_is_said_to_differ():
    def job(step=1, first=0, rows=(1, 2), **options):
        def train(weights, data):
            return weights + step, {"loss": 1.0}

        model = cv.models.from_python(np.full(1, first, "float32"), train)
        clients = cv.data.from_clients([[x] for x in rows])
        return cv.Job(cv.algorithms.fedavg(model), clients, 1, **options)

    def run(**changes):
        return replace(usual, _settings=settings_of(job(**changes), "simulation"))

    usual = cv.simulate(job())
    for other, expected in [
        (run(), []),
        (run(step=2), ["code differs"]),
        (run(step=2, first=1, dropouts=1e-9), ["dropouts", "code differs", "first weights differ"]),
        (run(rows=(1, 3), seed=1), ["seed", "data differs"]),
        (run(step=2, settings={"step": 2}), ["step"]),
    ]:
        assert list(cv.compare([usual, other]).differences) == expected
    assert "The code differs, and nothing on record" in repr(cv.compare([usual, run(step=2)]))


def test_runs_on_a_table_show_every_key_that_differs(tmp_path):
    rng = np.random.default_rng(0)
    rows = {"site": np.arange(90) % 3, "x": rng.normal(size=90), "y": rng.integers(2, size=90)}
    pd.DataFrame(rows).to_csv(path := tmp_path / "rows.csv", index=False)

    def run(where="x > -9", min_cell=2, **keys):
        study = cv.Study(file=path, client="site", min_cell=min_cell)
        return study.where(where).train(label="y", rounds=2, **keys)

    runs = {"a": run(), "b": run(min_cell=3), "c": run("x > -8", l2=3, held_out=0.204)}
    assert cv.compare(runs).differences.to_dict("list") == {
        "held out": ["20%", "20%", "20.4%"],
        "min_cell": ["2", "3", "2"],
        "filter": ["x > -9", "x > -9", "x > -8"],
        "l2": ["1", "1", "3"],
    }
    assert cv.compare([runs["a"], run(seed=1)], mean=True).table["seeds"].tolist() == [2]


def test_a_run_from_before_arguments_were_recorded_resumes_and_says_so(tmp_path):
    for seed, step in enumerate([1, 2]):
        own_training(tmp_path, seed, step)()
    stored = json.loads((path := tmp_path / "0/run.json").read_text())
    del stored["description"]["arguments"], stored["first_weights"]
    path.write_text(json.dumps(stored))
    differences = cv.compare(tmp_path).differences
    assert differences["partition"].tolist() == ["not recorded", "iid()"]
    assert differences["code differs"].tolist() == ["A", "B"]
    assert len(own_training(tmp_path, 0, 1, rounds=3)().history) == 3


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["sgd(lr=1, momentum=0.9)", "sgd(lr=2, momentum=0.9)"], None),
        (
            [f"adam(lr=0.1, b1=0.5, b2={b2}, eps=0.125, eps_root=0.25, more=1)" for b2 in (1, 2)],
            ["adam(…, b2=1, …)", "adam(…, b2=2, …)"],
        ),
        (
            [f"Conv2d(1, 16, size=(3, 3)), ReLU(), Dropout(p={p}), Linear(4, 5)" for p in (1, 2)],
            ["…, Dropout(p=1), …", "…, Dropout(p=2), …"],
        ),
        (["a" * 50 + ", b, c", "a" * 50 + ", c, b"], None),
    ],
)
def test_long_settings_are_cut_to_their_differences(texts, expected):
    assert abridged(texts) == (expected or texts)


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
    assert re.search(r"rate 1 +4 ± 2\nrate 10 +40 ± 20\n\nMeans over the seeds 0, 1, 2,", printed)
    comparison = cv.compare(tmp_path, mean=True)
    assert comparison.table[["n", "n_std", "seeds"]].values.tolist() == [[4, 2, 3], [40, 20, 3]]
    band = comparison.plot().axes[0].collections[0].get_paths()[0].vertices
    assert {*map(tuple, band.tolist())} == {(1, 1), (1, 3), (2, 2), (2, 6)}
    pyplot.close("all")
    page = page_in(tmp_path / "all.html")
    assert [row[0] for row in rows_of(page, "summary")[2:]] == ["rate 1", "rate 10"]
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
    labels = [f"rounds {rounds}, own cohort {n}" for rounds in (2, 3) for n in (1, 10)]
    assert cv.compare(tmp_path, mean=True).table.index.tolist() == labels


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
    assert re.search(r"code of 0 +2 ± 0 .*\n.*code of 2 +10 ", means(tmp_path))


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
    for title in ("Gap", "Test loss"):
        cells = page_in(tmp_path / "all.html").select(f'td[data-title="{title}"]')
        assert [cell.text for cell in cells] == ["1.000", "\u2013", "\u2013"]


def test_settings_of_any_name_and_length_are_shown_and_keep_runs_apart(tmp_path):
    for seed in (0, 1):
        settings = dict.fromkeys(["items", "optimizer.rate", "0", "delta", "own delta"], seed + 7)
        settings |= {"algorithm": "mine", "where": "home", "empty": ""}
        reporting(tmp_path / "a" / str(seed), {"n": 1.0}, seed, settings=settings)
        reporting(tmp_path / "b" / str(seed), {"n": 1.0}, seed, settings={"x": [0] * 200 + [seed]})
    assert "Means over" not in means(tmp_path / "a") + means(tmp_path / "b")
    page = page_in(tmp_path / "a/all.html")
    for name in ("items", "optimizer.rate", "0", "own delta", "own own delta"):
        assert [cell.text for cell in page.select(f'td[data-title="{name}"]')] == ["7", "8"]
    assert ["own where", "home"] in rows_of(page, "shared")
    assert "simulated clients" in (tmp_path / "a/0/report.html").read_text()


def test_the_epsilon_of_repeats_holds_for_each_of_them(tmp_path):
    private_run(tmp_path / "0", 0, on_round=lambda record: True)
    most = private_run(tmp_path / "1", 1)
    assert most <= float(re.search(r"Epsilon\n.* (\S+)\n", means(tmp_path))[1]) < most + 1e-3
