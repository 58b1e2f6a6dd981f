"""What the report of a table's model tells its reader, and how it serves them in a browser."""

import csv
import dataclasses
import io
import re

import docx
import numpy as np
import pandas as pd
import pytest
from browser import driven, rows_of
from bs4 import BeautifulSoup
from msgspec.structs import replace
from PIL import Image
from reporting import assert_inert, page_in
from scipy import special
from statsmodels.stats.proportion import confint_proportions_2indep

import covey as cv
from covey.report import HEADERS, RunReport, page_of, pages, render, sharing
from covey.report.charts import Series, chart
from covey.report.sections import Section
from covey.report.statistics import in_html
from covey.report.word import in_word
from covey.runs.folder import RunFolder
from covey.tabular.methods import estimates

ODD = "<img src=x onerror=document.title='hit'>"
INPUTS = [f"x{i}" for i in range(30)]


def patients():
    """`small` has too few rows to learn from, at `contrary` the risks run the other way, and
    at the last site nearly all are ill and no dose is recorded.
    """
    rng = np.random.default_rng(0)
    sizes = {"large": 3000, "small": 200, "contrary": 500, ODD: 60}
    site = np.repeat([*sizes], [*sizes.values()])
    frame = pd.DataFrame(rng.normal(size=(len(site), len(INPUTS))), columns=INPUTS)
    risk = frame.sum(axis=1) * np.where(site == "contrary", -1, 1)
    ill = np.where(site == ODD, frame.index % 20 > 0, rng.random(len(site)) < special.expit(risk))
    dose, ward = rng.normal(size=len(site)), rng.choice(["a", "b", "c"], len(site))
    frame = frame.assign(site=site, ill=ill * 1, cost=risk, dose=dose, ward=ward, same=1)
    frame.loc[site == ODD, ["dose", "ward"]] = None
    return frame


FRAME = patients()


def trained(folder, label="ill", min_cell=0, **keys):
    columns = keys.setdefault("columns", INPUTS[:3])
    FRAME[["site", label, *columns]].round(2).to_csv(folder / "rows.csv", index=False)
    study = cv.Study(folder / "rows.csv", "site", min_cell=min_cell)
    study.train(label, out=folder / "run", **keys)
    return RunReport.of(RunFolder(folder / "run"))


def shown(run):
    return BeautifulSoup(page_of(run), "html.parser")


def words(page, id):
    return " ".join(page.select_one(f"#{id}").text.split())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    columns = [*INPUTS, "dose", "ward", "same"]
    trained(root := tmp_path_factory.mktemp("table"), columns=columns, held_out=0.8)
    return root / "run"


@pytest.fixture(scope="module")
def run(folder):
    return RunReport.of(RunFolder(folder))


def test_it_opens_with_what_was_done_and_for_whom_sharing_helped(folder, run):
    assert_inert(page := page_in(folder / "report.html"))
    assert re.fullmatch(
        r"4 simulated sites trained a logistic regression together, on \d+ rows, to predict "
        r"whether ill is 1, which counts as positive\.",
        words(page, "done"),
    )
    assert f"higher risk {run.scores.estimates['auc'].value:.0%} of" in words(page, "outcome")
    assert f"{ODD} has too few scored rows, or too few of one class," in words(page, "across")
    verdict = words(page, "verdict")
    assert verdict.startswith("Over all rows, no:")
    assert re.search(r"own model did better at [^.]*contrary", verdict)
    assert re.search(r"shared model did better at [^.]*small", verdict)


def test_a_difference_in_accuracy_has_newcombes_interval(run):
    own, contrast = run.by_client["small"], sharing.contrasts_of(run)[1:]
    (gap,) = (x.differences[1].gap for x in contrast if x.site == "small")
    rights = [round(own[name] * own["rows"]) for name in ("accuracy", "alone_accuracy")]
    expected = confint_proportions_2indep(rights[0], own["rows"], rights[1], own["rows"], "newcomb")
    assert (gap.low, gap.high) == pytest.approx(expected)


@pytest.mark.parametrize("score", ["auc", "loss"])
def test_of_two_equally_good_models_one_is_seldom_called_better(score):
    rng, y, signs = np.random.default_rng(0), np.arange(60) < 15, []

    def scored(z):
        if score == "auc":
            return estimates.auc(np.array([~y, y], int)[:, z.argsort()])
        losses = np.logaddexp(0, np.where(y, -z, z))
        return estimates.mean(len(y), losses.sum(), losses @ losses)

    for _ in range(500):
        shared, alone = map(
            scored, 1.5 * y + rng.normal(size=len(y)) + rng.normal(size=(2, len(y)))
        )
        gap = sharing._gap(score, shared.value, alone.value, shared)
        signs.append(sharing.Difference(score, shared, alone, gap).sign)
    assert np.count_nonzero(signs) < 25


def test_each_site_has_its_intervals_and_its_rows_of_each_class(tmp_path):
    page = shown(trained(tmp_path, folds=2))
    rows = {row[0].removesuffix(" few rows"): row for row in rows_of(page, "site-scores")[1:]}
    for site, own in [*FRAME.groupby("site").ill, ("All together", FRAME.ill)]:
        assert rows[site][1] == f"{len(own):,} {own.sum():,} positive, {(1 - own).sum():,} negative"
        assert re.fullmatch(r"0\.\d+ \([\d.]+ to [\d.]+\)", rows[site][2])
    assert [x.parent.bdi.text for x in page.select("#site-scores .tag")] == [ODD]
    assert "cannot tell" in words(page, "verdict")


def test_a_suppressed_site_has_no_number_and_no_verdict(tmp_path):
    run = trained(tmp_path, min_cell=5, held_out=0.8, by_client=True)
    hidden, page = {site for site, own in run.scores.by_site.items() if not own}, shown(run)
    assert hidden == {*run.by_client} - {*run.scores.classes_by_site} == {ODD, "small"}
    assert {row[0] for row in rows_of(page, "site-scores") if "Suppressed" in row[1]} == hidden
    assert {x.site for x in sharing.contrasts_of(run) if not x.differences} == hidden
    assert "Only 2 of the 4 sites show their own AUC" in words(page, "across")


def test_without_the_sites_own_scores_it_tells_only_of_all_rows(tmp_path):
    page = shown(trained(tmp_path, "cost", kind="linear", by_client=False))
    assert "Its predictions miss by" in words(page, "outcome")
    assert "cannot tell who gained" in words(page, "verdict")
    assert [row[0] for row in rows_of(page, "sharing")[2:]] == ["RMSE"]
    assert "own scores" not in words(page, "seen")
    assert "R² of all rows together may be above" in words(page, "across")
    assert "To get them, train with by_client = true" in words(page, "across")


@pytest.mark.parametrize(
    ("name", "estimate", "said"),
    [
        ("slope", (0.73, 0.5, 0.97), "too extreme: the calibration slope is 0.730 (0.500 to"),
        ("slope", (1.5, 1.1, 1.9), "lie too close together"),
        ("slope", (0.73, 0.4, 1.06), ""),
        ("intercept", (0.3, 0.1, 0.5), "too low on average"),
        ("intercept", (-0.3, -0.5, 0.1), ""),
    ],
)
def test_the_opening_tells_of_a_calibration_that_is_clearly_off(run, name, estimate, said):
    found = replace(run.scores, estimates={f"calibration_{name}": estimates.Estimate(*estimate)})
    text = pages.in_words("table_scores.html", "outcome", found)
    assert (said in text, "calibration" in text) == (True, bool(said))


def test_a_pooled_auc_above_most_sites_own_is_explained(run):
    def with_auc(value):
        scores, last = run.history[-1]["scores"], run.history[-1]
        scores = scores | {"estimates": scores["estimates"] | {"auc": {"value": value}}}
        return words(shown(dataclasses.replace(run, history=[last | {"scores": scores}])), "across")

    assert "above that of 4 of the 4 sites" in with_auc(1.0)
    assert "rows of different sites" in with_auc(1.0)
    assert "rows of different sites" not in with_auc(0.0)


@pytest.mark.parametrize(
    ("place", "masked", "facts", "true", "false"),
    [
        ("simulation", None, {}, "could read every row", "coordinator"),
        ("simulation", False, {}, "added up without masks", "coordinator"),
        ("sites", None, {}, "the coordinator saw each site's own counts", "every row"),
        ("sites", True, {}, "saw totals over the sites", "work out"),
        ("sites", True, {}, "went to the coordinator unmasked", "histograms"),
        ("sites", True, {"folds": "sites"}, "could still work out each one's own", "every row"),
        ("sites", True, {"model": "trees"}, "a cell may have a single row", "every row"),
        ("rehearsal", True, {}, "rehearsal on one machine", "simulation"),
    ],
)
def test_who_could_see_what(run, place, masked, facts, true, false):
    about, job = run.settings.description, {"place": place.replace("rehearsal", "sites")}
    about = replace(about, facts=about.facts | facts)
    settings = replace(run.settings, job=run.settings.job | job, description=about)
    settings = replace(settings, is_rehearsal=place == "rehearsal")
    last = run.history[-1] | ({} if masked is None else {"masked": masked})
    changed = {"settings": settings, "history": [last]}
    seen = words(shown(dataclasses.replace(run, **changed)), "seen")
    assert (true in seen, false in seen, "no guarantee" in seen) == (True, False, True)


def test_missing_values_are_marked_and_notes_have_no_backticks(run, tmp_path):
    page = shown(few := trained(tmp_path, columns=["dose", "ward"], held_out=0, l2=0))
    marked = {tag.parent.bdi.text for tag in page.select("#weights .tag")}
    assert marked == {"dose is missing", "ward is missing, against a"}
    weights, odds = dict(few.weights_by_input), special.logit(FRAME.groupby("site").ill.mean()[ODD])
    against = special.logit(FRAME.ill[FRAME.ward == "a"].mean())
    assert sum(weights[name] for name in marked) == pytest.approx(odds - against, abs=0.01)
    assert "no scores on rows that it was not trained on" in words(page, "outcome")
    assert "same" in [code.text for code in shown(run).select("#notes code")]
    assert "`" not in shown(run).main.text


@pytest.fixture(scope="module")
def browser():
    with driven() as browser:
        yield browser


def test_a_chart_gives_its_values_to_a_pointer_and_to_the_keyboard(browser, folder, run):
    page, asked = browser.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(address := (folder / "report.html").as_uri())
    figure = page.locator("#curves figure").first
    readout = figure.get_by_role("status")

    def assert_reads(round):
        value = run.history[round - 1]["test_auc"]
        assert readout.inner_text().split() == f"Round {round} test rows {value:.3f}".split()

    assert not readout.is_visible()
    figure.locator("svg").hover(position={"x": 60, "y": 100})
    assert_reads(1)
    page.mouse.move(0, 0)
    assert not readout.is_visible()
    figure.get_by_role("link").focus()
    for key in ("Tab", "End", "ArrowLeft"):
        page.keyboard.press(key)
    assert_reads(len(run.history) - 1)
    page.keyboard.press("Shift+Tab")
    assert not readout.is_visible()
    page.locator("#score-curves svg").first.focus()
    assert "Sensitivity\n1.000" in page.locator("#score-curves .readout").first.inner_text()
    assert (asked, page.title()) == ([address], "study · covey")


def test_it_fits_a_phone_and_paper(browser, folder):
    page = browser.new_page(viewport={"width": 375, "height": 700}, has_touch=True)
    page.goto((folder / "report.html").as_uri())
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.locator("#curves svg").first.tap()
    box = page.locator(".reading .readout").bounding_box()
    assert 0 <= box["x"] < box["x"] + box["width"] <= 375
    assert page.locator("#curves text").first.bounding_box()["height"] >= 11
    page.set_viewport_size({"width": 680, "height": 900})  # A4, within its margins
    page.emulate_media(media="print", color_scheme="dark")
    cut = (
        "[...document.querySelectorAll('.card')].filter(x => x.scrollWidth > x.clientWidth).length"
    )
    assert page.evaluate(cut) == 0
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)"
    assert not page.locator("a[download]:visible, .readout:visible").count()


def test_without_script_it_reads_and_saves_its_data(browser, folder, run):
    page = browser.new_page(java_script_enabled=False)
    page.goto((folder / "report.html").as_uri())
    assert page.locator("#verdict").is_visible()
    with page.expect_download() as download:
        page.get_by_role("link", name="Save as CSV: Loss").click()
    rows = list(csv.DictReader(io.StringIO(download.value.path().read_text())))
    assert download.value.suggested_filename == "loss.csv"
    assert [float(row["test rows"]) for row in rows] == [x["test_loss"] for x in run.history]


def test_a_page_runs_its_own_script_and_no_other_and_twins_both_show(browser, tmp_path):
    twins = chart("Loss", [Series(name, [3, 2, 1], i) for i, name in enumerate([ODD, "b"])])
    macro = '{% extends "base.html" %}{% import "parts.html" as parts %}'
    body = pages._environment().from_string(
        macro + "{% block content %}{{ parts.curves(charts) }}{% endblock %}"
    )
    body = body.render(charts=[twins]) + "<script>document.title='hit'</script>"
    page = browser.new_page()
    (tmp_path / "page.html").write_text(body)
    page.goto((tmp_path / "page.html").as_uri())
    policy = page.get_attribute("meta[http-equiv]", "content")
    assert HEADERS["Content-Security-Policy"].startswith(policy)
    pixels = np.asarray(Image.open(io.BytesIO(page.locator("svg").screenshot())).convert("RGB"))
    for color in ((0x1F, 0x66, 0xD1), (0xD9, 0x73, 0x0D)):
        assert (pixels == color).all(-1).sum() > 300
    page.locator("svg").focus()
    assert (ODD in page.inner_text(".readout"), "hit" in page.title()) == (True, False)
    assert b"script" not in render("federation.html", jobs=[], sites=[])


@pytest.mark.slow
def test_the_live_view_does_not_reload_while_a_chart_is_read(browser, run, tmp_path):
    (tmp_path / "live.html").write_bytes(page_of(run, refresh=60))
    page = browser.new_page()
    page.goto((tmp_path / "live.html").as_uri())
    page.locator("#curves svg").first.focus()
    page.evaluate("location.reload()")
    with page.expect_event("load"):
        assert page.locator(".reading").count() == 1
        page.keyboard.press("Escape")


def test_a_message_in_a_studys_report_has_no_backticks_and_stays_text():
    section = Section("a", "Done", notes=["`<b>` is left out"])
    refused = Section("b", refusal="`x` has fewer than 5 rows")
    word = docx.Document(io.BytesIO(in_word("T", "P", [section, refused], "")))
    assert "`" not in (text := " ".join(each.text for each in word.paragraphs))
    assert "\u201c<b>\u201d is left out" in text
    assert "<li><code>&lt;b&gt;</code> is left out</li>" in in_html("", [], section.notes)
