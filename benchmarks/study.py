"""Time questions to four warm sites on loopback, beside the same ones on the pooled rows.

The file is the International Stroke Trial's, whose hospitals are dealt to the sites. They have the
default policy, so every sum is masked. Each time is the median of several, after a first question.
Then a large logistic fit of generated rows is timed beside statsmodels'.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.linear_model import LogisticRegression
from statsmodels.duration.survfunc import survdiff

import covey as cv

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from studies import Hospitals

NUMBERS, CATEGORIES = ["AGE", "RDELAY", "RSBP"], ["SEX", "RCONSC", "RATRIAL", "RXASP", "RXHEP"]
TERMS = "RXASP + AGE + SEX + RCONSC + RSBP"
SPLINE = "ID14 ~ RXASP * SEX + bs(AGE, df=5) + RCONSC"
METHODS = ["stats", "train", "describe", "glm", "cox", "kaplan_meier", "mixed", "meta_analysis"]
LOGISTIC = sm.families.Binomial()


def timed(work, repeats, pause=0.0):
    seconds = []
    for _ in range(repeats + 1):
        time.sleep(pause)
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def questions(study, rows):
    """Each question's name, and how covey and a peer on the pooled rows answer it."""
    first, timed_to = ["AGE", "RSBP", "SEX", "RCONSC", "RATRIAL"], "Surv(TD, DIED) ~"
    weights = study.glm(f"RXASP ~ {TERMS[8:]}", "binomial").propensity_weights()
    yield "`stats` of 31 columns", study.stats, lambda: rows.describe(include="all")
    yield (
        "`train` on eight columns",
        lambda: study.train("ID14", columns=NUMBERS + CATEGORIES),
        lambda: LogisticRegression(solver="newton-cholesky").fit(
            pd.get_dummies(rows[NUMBERS + CATEGORIES]), rows.ID14
        ),
    )
    yield (
        "`describe` of five columns",
        lambda: study.describe(first, by="RXASP"),
        lambda: rows.groupby("RXASP")[first].describe(include="all"),
    )
    for name, formula, keys in (
        ("`glm`, logistic", f"ID14 ~ {TERMS}", {}),
        ("with a spline and an interaction", SPLINE, {}),
        ("with propensity weights", "ID14 ~ RXASP", {"weights": weights}),
    ):
        yield (
            name,
            lambda formula=formula, keys=keys: study.glm(formula, "binomial", **keys),
            lambda formula=formula: smf.glm(formula, rows, family=LOGISTIC).fit(),
        )
    yield (
        "`cox`",
        lambda: study.cox(f"{timed_to} {TERMS}"),
        lambda: smf.phreg(f"TD ~ {TERMS}", rows, rows.DIED, strata=rows.site, ties="efron").fit(),
    )
    yield (
        "`kaplan_meier`",
        lambda: study.kaplan_meier(f"{timed_to} RXASP"),
        lambda: survdiff(rows.TD, rows.DIED, rows.RXASP),
    )
    yield (
        "`mixed`",
        lambda: study.mixed("RDELAY ~ AGE + SEX + RCONSC"),
        lambda: smf.mixedlm("RDELAY ~ AGE + SEX + RCONSC", rows, groups="site").fit(),
    )
    yield (
        "`meta_analysis`",
        lambda: study.meta_analysis(f"ID14 ~ {TERMS}", "binomial"),
        lambda: [
            smf.glm(f"ID14 ~ {TERMS}", x, family=LOGISTIC).fit() for _, x in rows.groupby("site")
        ],
    )


def at_sites(file, repeats):
    rows = pd.read_csv(file).drop(columns="COUNTRY").dropna(subset="TD")
    rows["site"] = rows.pop("HOSPNUM") % 4
    kinds = {n: "number" if n in rows.select_dtypes("number") else "category" for n in rows}
    del kinds["site"]
    with tempfile.TemporaryDirectory() as root, Hospitals(root, list("abcd"), ist=rows) as sites:
        study = sites.study("ist", kinds, methods=METHODS, by_site=True)
        print("| question | four sites | pooled, in one process |\n| --- | --- | --- |")
        for name, ours, theirs in questions(study, rows):
            # An analyst pauses between questions, so the sites are found idle.
            print(
                f"| {name} | {timed(ours, repeats, 2.5):.2f} s | {timed(theirs, 1):.2f} s |",
                flush=True,
            )


def opened(path):
    return cv.Study(path, "site", min_cell=5)


def numbers_of(fit):
    return np.array([fit.params, fit.bse])


def large_fit(repeats, size=10**6, terms=50):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(size, terms))).add_prefix("x")
    formula = f"y ~ {' + '.join(rows)}"
    rows["y"] = 1 * (rng.logistic(size=size) < rows.to_numpy() @ rng.normal(0, 0.2, terms) - 1)
    with tempfile.TemporaryDirectory() as folder:
        rows.assign(site=np.arange(size) % 4).to_parquet(path := Path(folder) / "rows.parquet")
        x, study, found = sm.add_constant(rows.to_numpy()[:, :-1]), opened(path), []
        fits = {
            "covey, with the rows read": lambda: study.glm(formula, "binomial"),
            "statsmodels' `GLM`, on arrays": lambda: sm.GLM(rows.y.to_numpy(), x, LOGISTIC).fit(),
            "statsmodels' `Logit`, on arrays": lambda: sm.Logit(rows.y.to_numpy(), x).fit(disp=0),
            "covey, from the file": lambda: opened(path).glm(formula, "binomial"),
            "statsmodels' `logit`, from the file": lambda: smf.logit(
                formula, pd.read_parquet(path)
            ).fit(disp=0),
        }
        print(f"\n| a logistic fit of {size:,} rows and {terms} terms | seconds |\n| --- | --- |")
        for name, fit in fits.items():
            seconds = timed(lambda fit=fit: found.append(numbers_of(fit())), repeats)
            print(f"| {name} | {seconds:.1f} |", flush=True)
    print(f"The estimates and errors differ by at most {abs(found[0] / found[-1] - 1).max():.0e}.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="without it, only the large fit runs")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    logging.getLogger("covey").setLevel(logging.ERROR)
    if options.file:
        at_sites(options.file, options.repeats)
    large_fit(options.repeats)


if __name__ == "__main__":
    main()
