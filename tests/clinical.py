"""Seeded trials for the statistical methods, and the programs that give their right answers."""

import os
import shutil
import subprocess
import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import covey as cv

FAMILIES = {
    "gaussian": sm.families.Gaussian,
    "binomial": sm.families.Binomial,
    "poisson": sm.families.Poisson,
    "gamma": sm.families.Gamma,
}
LINKS = {
    "identity": sm.families.links.Identity,
    "log": sm.families.links.Log,
    "probit": sm.families.links.Probit,
    "cloglog": sm.families.links.CLogLog,
}


def trial(seed=0, sizes=(14, 60, 230, 700)):
    """The first site lacks the stage III, times are tied, and sites differ in every outcome."""
    rng, size = np.random.default_rng(seed), sum(sizes)
    frame = pd.DataFrame({"site": np.repeat(np.arange(len(sizes)), sizes)})
    frame["age"], frame["bmi"] = rng.integers(30, 90, size), rng.normal(26, 4, size).round(3)
    frame["sex"], frame["stage"] = (
        rng.choice(["F", "M"], size),
        rng.choice(["I", "II", "III"], size),
    )
    frame.loc[(frame.site == 0) & (frame.stage == "III"), "stage"] = "II"
    age = (frame.age - 60) / 20
    frame["treated"] = 1 * (rng.logistic(size=size) < age / 2 + (frame.sex == "M") / 2)
    risk = age / 2 + (frame.stage == "III") / 2 - frame.treated / 3
    risk += rng.normal(0, 0.3, len(sizes))[frame.site]
    frame["died"] = 1 * (rng.logistic(size=size) < risk - 1)
    frame["pressure"] = (130 + 10 * risk + rng.normal(0, 12, size)).round(1)
    frame["years"], frame["weight"] = rng.uniform(0.5, 3, (2, size)).round(2)
    frame["visits"] = rng.poisson(frame.years * np.exp(risk))
    frame["cost"] = rng.gamma(3, 400 * np.exp(risk / 2)).round(2)
    ends = rng.exponential(40 / np.exp(risk)), rng.uniform(0, 120, size)
    frame["days"], frame["event"] = np.ceil(np.minimum(*ends)), 1 * (ends[0] < ends[1])
    return frame


def study_of(folder, frame, min_cell=5, **keys):
    frame.to_csv(folder / "rows.csv", index=False)
    return cv.Study(file=folder / "rows.csv", client="site", min_cell=min_cell, **keys)


def pooled_glm(formula, frame, family="gaussian", link=None, cov_type="nonrobust", **keys):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of links that can leave a family's range, and of weights
        family = FAMILIES[family](*[LINKS[link]()] if link else [])
        fit = smf.glm(formula, frame, family=family, **keys).fit(
            atol=1e-13, rtol=1e-13, tol_criterion="params", cov_type=cov_type
        )
        fit.null_deviance  # noqa: B018, since it is found when first asked for
        return fit


def assert_fit(found, expected, rel=1e-7):
    assert list(found.params.index) == list(expected.params.index)
    assert list(found.params) == pytest.approx(list(expected.params), rel=rel, abs=0)
    assert list(found.bse) == pytest.approx(list(expected.bse), rel=rel, abs=0)


def in_r(frame, code):
    """The numbers that R's `code` passes to `give`, a list for each call. The frame is `d`."""
    if not shutil.which("Rscript"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("R is absent")
    opening = "d <- read.csv(file('stdin')); give <- function(x) cat(sprintf('%.17g', x), '\\n')"
    command = ["Rscript", "--default-packages=stats,utils,splines", "-e", f"{opening}; {code}"]
    done = subprocess.run(command, input=frame.to_csv(index=False), text=True, capture_output=True)
    assert done.returncode == 0, done.stderr
    return [
        [float(x.replace("NA", "nan")) for x in line.split()] for line in done.stdout.splitlines()
    ]
