"""A run's page, in a real browser."""

import itertools
import json
import re

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from browser import opened, rows_of
from bs4 import BeautifulSoup
from deployment import covey
from helpers import classification, clients_of, linear_model
from PIL import Image

import covey as cv
from covey.report.charts import BOTTOM, LEFT, RIGHT, TOP, Series, chart
from covey.report.runs import titled

NAMES = ["<script>document.title='hit'</script>", '"><img src=//127.0.0.1:9/x>', "{{ 7 * 7 }}"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two runs in which the last client always fails, with names that look like markup."""
    root, rows = tmp_path_factory.mktemp("runs"), [classification(8, seed=i) for i in range(3)]
    test = cv.data.from_clients(dict(zip(NAMES, rows, strict=True)))
    rows[2][0][0] = np.nan
    clients = cv.data.from_clients(dict(zip(NAMES, rows, strict=True)))
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.5), batch_size=8)
    with pytest.warns(cv.CoveyWarning):
        return {
            root / name: cv.simulate(cv.Job(algorithm, clients, n, seed=n, test=test), root / name)
            for name, n in (("<b>first", 6), ("second", 3))
        }


def assert_inert(page):
    assert not page.select("script, img, b:-soup-contains('first'), link, iframe, [src]")
    assert "hit" not in page.title.text


def test_a_report_shows_the_run_and_names_stay_text(runs, tmp_path):
    folder, run = next(iter(runs.items()))
    page = opened(folder / "report.html", tmp_path / "page.png")
    assert_inert(page)
    assert page.h1.text == "<b>first"
    assert f"{run.history[-1]['test_accuracy']:.3f}" in page.select_one("#summary").text
    accuracies = {row[0]: float(row[2]) for row in rows_of(page, "clients")[1:4]}
    assert accuracies == {name: run.by_client[name]["accuracy"] for name in NAMES}
    assert [h.text for h in page.select("#curves h3")] == ["Accuracy", "Loss", "Sent so far"]
    assert f"{NAMES[2]} (6)" in page.text
    assert ["seed", "6"] in rows_of(page, "settings")
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    for color in ((0x1F, 0x66, 0xD1), (0xD9, 0x73, 0x0D)):  # so the styles and the curves are drawn
        assert (pixels == color).all(-1).sum() > 300


def test_runs_are_compared_on_one_page(runs, tmp_path):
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
    assert "holds no finished round" in covey("report", *runs, tmp_path)[1]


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


def page_in(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def charts_in(page):
    """The labels of the curves, by the title of their chart."""
    figures = page.select("#curves figure")
    return [(f.h3.text, [label.text for label in f.select(".legend bdi")]) for f in figures]


@pytest.mark.filterwarnings("ignore:test_auc lacks")
@pytest.mark.parametrize("at_clients", [False, True])
def test_each_metric_is_drawn_once_and_none_is_taken_for_one_of_coveys(tmp_path, at_clients):
    names = ["train_gap", "test_test", "alone_loss", "auc_hidden", "reasons", "gap_mean", "{0}", ""]
    clients = clients_of(4, 4)
    job = cv.Job(
        cv.algorithms.fedavg(linear_model(), optax.sgd(0.1)),
        clients,
        2,
        test=clients if at_clients else classification(9),
        metrics=dict.fromkeys(names, lambda outputs, y: np.ones(len(y))),
    )
    cv.simulate(job, tmp_path)
    page = page_in(tmp_path / "report.html")
    curves = ["test rows", *["mean of clients", "worst tenth"] * at_clients]
    assert all((titled(name), curves) in charts_in(page) for name in names[:-1])
    assert len(charts_in(page)) == len(names) + 3 + 2 * at_clients
    assert ("site alone" in page.text, "The AUC lacks" in page.text) == (False, False)
    assert not at_clients or "Alone loss" in rows_of(page, "clients")[0]


def reporting(folder, metrics, seed=0, **options):
    algorithm = cv.Algorithm(lambda n, rows: (n + 1, metrics), 0)
    cv.simulate(cv.Job(algorithm, cv.data.iid([1, 2], 2), 2, seed=seed, **options), folder)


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


def private_run(folder, seed, ends=(), rounds=3, **more):
    noise = cv.aggregators.gaussian(3.0, delta=1e-5)
    aggregator = cv.aggregators.chain(cv.aggregators.clip(1.0), noise, *ends)
    algorithm = cv.Algorithm(lambda s, rows: (aggregator(cv.reduce(jnp.add, 0.0, rows)), {}), 0.0)
    job = cv.Job(algorithm, cv.data.iid(np.ones(2, "float32"), 2), rounds, seed=seed)
    return cv.simulate(job, folder, **more).history[-1]["epsilon"]


def test_the_epsilon_of_repeats_holds_for_each_of_them(tmp_path):
    private_run(tmp_path / "0", 0, on_round=lambda record: True)
    most = private_run(tmp_path / "1", 1)
    assert most <= float(re.search(r"0, 1 +(\S+)\n", means(tmp_path))[1]) < most + 1e-3


def test_a_stored_epsilon_that_counts_a_clients_own_share_is_shown_without_it(tmp_path):
    true = private_run(tmp_path, 0, [cv.aggregators.secure()])
    too_small = cv.privacy.epsilon(noise_multiplier=3, delta=1e-5, steps=3)
    settings, checkpoint = tmp_path / "run.json", cv.wire.load(tmp_path / "checkpoint.covey")
    stored = json.loads(settings.read_text())
    stored["description"]["privacy"] = (
        f"With a noise multiplier of 3, the run protects all of one client's rows at epsilon "
        f"{too_small:.4g} and delta 1e-05, even against the coordinator, if the other clients add "
        "their shares of the noise."
    )
    settings.write_text(json.dumps(stored))
    checkpoint.record["epsilon"] = too_small
    cv.wire.dump(checkpoint, tmp_path / "checkpoint.covey")
    assert covey("report", tmp_path)[0] == 0
    shown = re.findall(r"(?:ε|at epsilon) ([\d.]+)", page_in(tmp_path / "report.html").text)
    assert cv.open_run(tmp_path).history[-1]["epsilon"] == pytest.approx(true, abs=1e-3)
    assert list(map(float, shown)) == pytest.approx([true] * 2, abs=2e-3)


def test_scores_by_client_outlast_a_resume_and_stay_out_of_the_history(runs):
    for folder, run in runs.items():
        assert cv.open_run(folder).by_client == run.by_client
        assert run.by_client[NAMES[0]]["rows"] == 8
        assert "by_client" not in (folder / "history.jsonl").read_text()


def test_a_run_that_is_stopped_has_a_report_and_one_that_is_refused_keeps_it(tmp_path):
    def stop(record):
        if record["round"] == 2:
            raise KeyboardInterrupt

    counting, clients = cv.Algorithm(lambda n, rows: (n + 1, {"n": n}), 0), cv.data.iid([1, 2], 2)
    with pytest.raises(KeyboardInterrupt):
        cv.simulate(cv.Job(counting, clients, 5), tmp_path, on_round=stop)
    page = (tmp_path / "report.html").read_text()
    assert "2 of 5 rounds" in page
    with pytest.raises(cv.CoveyError, match="different job"):
        cv.simulate(cv.Job(counting, clients, 5, seed=1), tmp_path)
    assert (tmp_path / "report.html").read_text() == page


@pytest.mark.parametrize(
    "values",
    [
        [0],
        [5, 5],
        [-3, -3],
        [1, np.nan, 2],
        [1e-300, 2e-300],
        [-1e308, 1e308],
        [1e9, 1e9 + 0.01],
        [5e-324],
        [2**64 - 1, -1],
    ],
    ids=str,
)
def test_any_curve_stays_within_its_axes(values):
    drawn = chart("", [Series("", values, 0)])
    points = np.array(re.findall(r"([-\d.]+) ([-\d.]+)", drawn.paths[0]), float)
    assert len(points) == np.isfinite(values).sum()
    assert ((points >= (LEFT, TOP)) & (points <= (RIGHT, BOTTOM))).all()
    assert 2 <= len({label for _, label in drawn.up}) == len(drawn.up) <= 7


def test_a_long_run_is_thinned_and_keeps_its_spike():
    values = np.zeros(100_000)
    values[54_321] = 1
    (path,) = chart("", [Series("", values.tolist(), 0)]).paths
    assert path.count("L") < 1000
    assert f" {TOP}.0" in path
