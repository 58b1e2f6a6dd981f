"""A run's page, in a real browser."""

import json
import re

import numpy as np
import optax
import pytest
from browser import opened, rows_of
from bs4 import BeautifulSoup
from deployment import covey
from helpers import classification, clients_of, linear_model
from PIL import Image
from reporting import assert_inert, page_in, private_run

import covey as cv
from covey.report import RunReport, page_of
from covey.report.runs import titled
from covey.runs.folder import RunFolder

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
    opening = " ".join(page.select_one("#opening").text.split())
    first, last = (run.history[i]["test_accuracy"] for i in (0, -1))
    assert opening.startswith("3 simulated clients ran fedavg for 6 rounds. Some were left out")
    assert f"Test accuracy ended at {last:.3f}, from {first:.3f} after round 1." in opening
    assert f"from {min(accuracies.values()):.3f} to {max(accuracies.values()):.3f}" in opening
    assert ["seed", "6"] in rows_of(page, "settings")
    pixels = np.asarray(Image.open(tmp_path / "page.png").convert("RGB"))
    for color in ((0x1F, 0x66, 0xD1), (0xD9, 0x73, 0x0D)):  # so the styles and the curves are drawn
        assert (pixels == color).all(-1).sum() > 300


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


def test_of_a_job_at_sites_it_says_what_the_coordinator_saw(runs):
    run = RunReport.of(RunFolder(next(iter(runs))))
    run.settings.job["place"] = "sites"
    assert b"the coordinator saw all that each site sent" in page_of(run)
    run.history[-1]["masked"] = True
    seen = BeautifulSoup(page_of(run), "html.parser").select_one("#seen").text
    assert all(x in seen for x in ("only totals", "anything else", "own scores went to the"))
    assert "no rows" not in seen  # which a job's own code could send
    assert "each can work out" not in seen
    run.history[-1].pop("masked")
    run.settings.job["clients"] = 2
    assert b"Of two sites, each can work out" in page_of(run)


def test_the_traffic_of_scoring_is_counted_apart_and_a_cohort_is_named(tmp_path):
    half = cv.aggregators.bfloat16()
    algorithm = cv.algorithms.fedavg(linear_model(), optax.sgd(0.5), download=half)
    job = cv.Job(algorithm, clients_of(4, 4, 4), 2, cohort=2, test=clients_of(4, 4, 4, 4))
    weights, sent = 5 * 3 + 3, 5 * 8  # the rows, and a sum and a weight for each of two scores
    for record in cv.simulate(job, tmp_path).history:
        assert record["test_bytes_down"] == 4 * weights * 4  # in float32, to four clients
        assert record["bytes_down"] == 2 * weights * 2
        assert record["test_bytes_up"] == 4 * sent
    page = BeautifulSoup((tmp_path / "report.html").read_text(), "html.parser")
    assert f"{2 * 4 * weights * 4} bytes to the clients" in page.select_one("#summary").text
    assert "for 2 rounds, with at most 2 of them in each." in page.select_one("#opening").text
