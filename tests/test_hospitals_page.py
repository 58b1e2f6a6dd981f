"""The hospitals' first page works as it is typed, and its results are the pooled ones."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from deployment import covey
from pages import blocks_of, type_in
from sklearn.metrics import roc_auc_score
from statsmodels.duration.hazard_regression import PHReg

import covey as cv
from covey.site.settings import read_settings

SITES = "north", "south", "west"
# A reader takes a few seconds between two blocks, in which the study reaches the sites.
PAUSE = """
for site in north south west; do
  until covey review $site | grep -q "covey approve"; do sleep 0.2; done
done
"""


def follow_the_page(folder, programs):
    """Runs the page's blocks in `folder`, with the `covey` and `python` that are in `programs`."""
    blocks = blocks_of("hospitals.md", {"study propose": PAUSE})
    (folder / "study.toml").write_text(blocks["toml"])
    (folder / "tables.py").write_text(blocks["python"])
    type_in(f"python tables.py\n{blocks['sh']}", folder, programs)


def test_three_hospitals_get_a_first_table_a_cox_model_and_trees(tmp_path):
    follow_the_page(tmp_path, Path(sys.executable).parent)
    rows = pd.concat(pd.read_csv(tmp_path / f"{site}.csv").assign(site=site) for site in SITES)
    x = np.column_stack([rows.arm == "treated", rows.age, rows.pressure]).astype(float)
    pooled = PHReg(
        rows.days.values, x, rows.died.values, strata=rows.site.values, ties="efron"
    ).fit()
    results = tmp_path / "results"
    found = pd.read_csv(results / "survival.estimates.csv")
    assert found.estimate.tolist() == pytest.approx(pooled.params, rel=1e-6)
    treated = rows.age[rows.arm == "treated"]
    assert f"{treated.mean():.1f} ({treated.std():.1f})" in (results / "report.html").read_text()
    truth = roc_auc_score(rows.died, x @ [-0.4, 0.06, 0.01])  # by which the page draws the deaths
    auc = cv.open_run(results / "prediction").history[-1]["test_auc"]
    assert auc == pytest.approx(truth, abs=0.08)  # three standard errors, for 376 held-out rows


def test_enrolling_names_a_data_set_only_in_a_new_file(tmp_path):
    (table := tmp_path / 'our "stroke" rows=2.csv').write_text("age\n1\n")
    site, entry = tmp_path / "north", f"stroke trial={table}"
    assert "'absent.csv' is no file" in covey("enrol", site, "--data", "a=absent.csv")[1]
    assert "has the name 'stroke trial' twice" in covey("enrol", site, *["--data", entry] * 2)[1]
    assert not site.exists()
    assert covey("enrol", site, "--data", entry)[0] == 0
    assert Path(read_settings(site).data["stroke trial"].file) == table
    assert "site.toml is left as it is" in covey("enrol", site, "--data", entry)[1]
    assert "has reached this site" in covey("approve", site, "0" * 16)[1]
