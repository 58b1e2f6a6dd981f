"""A paper's statistics at real sites, and as the files that a study's run writes."""

import datetime
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import docx
import matplotlib.pyplot as plt
import msgspec
import pandas as pd
import pytest
from clinical import assert_fit, pooled_glm, study_of, trial
from deployment import until
from helpers import ROOT
from studies import Hospitals, refusal, succeeding

FRAME = trial(7, (80, 150, 300))
COLUMNS = {
    name: "category" if name in ("sex", "stage") else "number" for name in FRAME if name != "site"
}
METHODS = ["describe", "glm", "cox", "kaplan_meier", "mixed", "meta_analysis"]
WEIGHTS = {"propensity": "score", "estimand": "overlap"}
ANALYSES = {
    "first": {"method": "describe", "columns": ["age", "bmi", "stage"], "by": "treated"},
    "score": {"method": "glm", "formula": "treated ~ ns(age, df=2) + sex", "family": "binomial"},
    "balance": {
        "method": "describe",
        "columns": ["age", "sex"],
        "by": "treated",
        "weights": WEIGHTS,
    },
    "effect": {
        "method": "glm",
        "formula": "died ~ treated",
        "family": "binomial",
        "weights": WEIGHTS,
    },
    "plain": {"method": "cox", "formula": "Surv(days, event) ~ treated"},
    "hazard": {
        "method": "cox",
        "formula": "Surv(days, event) ~ treated + stage",
        "compare": "plain",
    },
    "curves": {"method": "kaplan_meier", "formula": "Surv(days, event) ~ treated"},
    "pressure": {"method": "mixed", "formula": "pressure ~ age", "where": "age >= 45"},
    "sites": {"method": "meta_analysis", "formula": "died ~ treated + age", "family": "binomial"},
}
ABOUT = {
    "title": "A trial",
    "purpose": "To learn.",
    "until": datetime.date(2099, 1, 1),
    "methods": METHODS,
}


def study_file(folder, frame=FRAME, columns=COLUMNS, **tables):
    frame.to_csv(folder / "rows.csv", index=False)
    keys = {
        "study": ABOUT | {"by_site": True, "sites": ["0", "1", "2"]},
        "columns": columns,
        "privacy": {"min_cell": 5},
    }
    keys["data"] = {"name": "trial", "file": "rows.csv", "client": "site"}
    (folder / "trial.toml").write_bytes(msgspec.toml.encode(keys | tables))
    return folder / "trial.toml"


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    with Hospitals(tmp_path_factory.mktemp("sites"), ["0", "1", "2"], trial=FRAME) as hospitals:
        yield hospitals


def test_every_method_gives_at_real_sites_what_it_gives_at_hand(sites, tmp_path):
    path = study_file(tmp_path, analysis=ANALYSES)
    id = succeeding("study", "propose", path, "--as", sites.alice).split()[-1]
    assert "also see results of this site alone" in sites.review("1", id)
    sites.approve(id)
    for name, flags in {"here": [], "there": ["--as", sites.alice]}.items():
        succeeding("study", "run", path, "--out", tmp_path / name, *flags)
    names, there = sorted(x.name for x in (tmp_path / "here").iterdir()), tmp_path / "there"
    assert names == sorted(x.name for x in there.iterdir())
    for name in filter(re.compile(r".*\.csv").fullmatch, names):
        pd.testing.assert_frame_equal(
            *(pd.read_csv(tmp_path / x / name) for x in ("here", "there")), rtol=1e-9
        )
    assert {
        "curves.curves.pdf",
        "sites.forest.png",
        "balance.balance.pdf",
        "hazard.lr_test.csv",
    } < {*names}
    assert pd.read_csv(there / "pressure.flow.csv").rows.tolist() == [
        530,
        sum(FRAME.age < 45),
        sum(FRAME.age >= 45),
    ]
    page, word = (there / "report.html").read_text(), docx.Document(there / "report.docx")
    assert page.count("<img") == len(word.inline_shapes) == 8
    assert page.count("<table") == len(word.tables)
    for words in (
        "3 sites",
        "Efron",
        "overlap weights",
        "DerSimonian",
        "Mann-Whitney",
        "fewer than 5",
    ):
        assert words in word.paragraphs[-1].text
        assert words in page
    for words in ("rows, depending on the analysis, from 3 sites: 0, 1 and 2.", "For sites, the"):
        assert words in page
        assert any(words in each.text for each in word.paragraphs)
    assert ("sent masked counts" in page, "could read every row" in page) == (True, False)
    cells = [[cell.text for cell in row.cells] for row in word.tables[0].rows]
    written = pd.read_csv(there / "first.table.csv", dtype=str, keep_default_na=False)
    assert cells == [list(written.columns), *written.to_numpy().tolist()]


def test_a_result_by_site_waits_unless_the_study_has_those(sites):
    study = sites.study("trial", COLUMNS, methods=METHODS)
    assert_fit(
        study.glm("cost ~ age + sex", "gamma"), pooled_glm("cost ~ age + sex", FRAME, "gamma")
    )
    with ThreadPoolExecutor() as pool:
        fit = pool.submit(study.glm, "cost ~ age + C(site)")
        job = until(lambda: "outside the study" in (job := sites.latest_job()).note and job)
        assert "linear regression of cost on age, the site" in sites.review("0", job.id)
        sites.approve(job.id)
        assert_fit(fit.result(60), pooled_glm("cost ~ age + C(site)", FRAME))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"formula": "died ~ agee"}, "`agee`"),
        ({"formula": "died ~ age", "famly": "binomial"}, "unexpected keyword argument 'famly'"),
        ({}, "missing a required argument: 'formula'"),
        ({"formula": "died ~ age", "weights": WEIGHTS}, "`score` must be an earlier analysis"),
    ],
)
def test_a_faulty_analysis_is_named_before_anything_is_asked(tmp_path, keys, words):
    path = study_file(tmp_path, analysis={"a": {"method": "count"}, "b": {"method": "glm"} | keys})
    out = refusal("study", "run", path, "--out", tmp_path / "out")
    assert ("[analysis.b]" in out, words in out, (tmp_path / "out").exists()) == (True, True, False)


def test_a_files_text_stays_text_in_every_table_and_figure(tmp_path):
    levels = {"I": "=1+1", "II": "<b>$\\x^$\x01", "III": "_中"}
    analyses = {
        "a": {"method": "describe", "columns": ["stage"], "by": "sex"},
        "b": {"method": "kaplan_meier", "formula": "Surv(days, event) ~ stage"},
        "c": {"method": "glm", "formula": "cost ~ 0 + stage"},
    }
    path = study_file(tmp_path, FRAME.replace(levels), analysis=analyses)
    succeeding("study", "run", path, "--out", out := tmp_path / "out")
    assert "<b>" not in (out / "report.html").read_text()
    assert "'=1+1" in pd.read_csv(out / "b.medians.csv").group.tolist()
    assert "'  =1+1" in pd.read_csv(out / "a.table.csv").Characteristic.tolist()
    assert "  <b>$\\x^$\\x01" in [
        x.text for x in docx.Document(out / "report.docx").tables[0].columns[0].cells
    ]


def test_results_are_drawn_and_saved_from_python(tmp_path):
    study = study_of(tmp_path, FRAME)
    fit, curves = (
        study.glm("died ~ treated + age", "binomial"),
        study.kaplan_meier("Surv(days, event) ~ sex"),
    )
    marks = [line.get_xdata()[0] for line in fit.plot().axes[0].lines if line.get_marker() == "s"]
    assert marks == pytest.approx(fit.table.odds_ratio.tolist()[1:])
    women = curves.table.query("group == 'F'").survival.dropna().tolist()
    assert list(curves.plot().axes[0].lines[0].get_ydata()) == [1, *women]
    plt.close("all")
    fit.to_csv(tmp_path / "fit.csv")
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "fit.csv", index_col=0), fit.table)
    fit.to_word(tmp_path / "fit.docx")
    ratios = fit.table.loc["treated", ["odds_ratio", "ratio_lower", "ratio_upper"]]
    assert docx.Document(tmp_path / "fit.docx").tables[0].cell(
        1, 1
    ).text == "{:.2f} ({:.2f} to {:.2f})".format(*ratios)


@pytest.mark.slow
def test_the_tutorial_gives_the_stroke_trials_published_results(
    shared, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(shared / "data/ist.csv", tmp_path)
    page, names = (ROOT / "docs/stroke-trial.md").read_text(), {}
    for code in re.findall(r"```py\n(.*?)```", page, re.DOTALL):
        exec(code, names)
    assert capsys.readouterr().out == "".join(re.findall(r"```text\n(.*?)```", page, re.DOTALL))
    for command in re.findall(r"(?m)^covey (.*)", page):
        succeeding(*command.split())
    deaths = [
        pd.read_csv(f"paper/deaths_by_{x}.counts.csv").rows.tolist()[4:]
        for x in ("aspirin", "heparin")
    ]
    assert (deaths[0][1], deaths[1]) == (872, [905, 876])
    aspirin = pd.read_csv("paper/adjusted.estimates.csv", index_col=0).loc["RXASP[T.Y]"]
    assert (aspirin.estimate, aspirin.error) == pytest.approx((-0.052389, 0.053034), abs=1e-6)
    assert pd.read_csv("paper/adjusted.flow.csv").rows.tolist() == [19435, 19435]
    assert "466 sites" in (tmp_path / "paper/report.html").read_text()
