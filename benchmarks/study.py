"""Time questions to four warm sites on loopback, beside the same ones on the pooled rows.

The file is the International Stroke Trial's, whose hospitals are dealt to the sites. They have the
default policy, so every sum is masked. Each time is the median of several, after a first question.
"""

import argparse
import statistics
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from sklearn.linear_model import LogisticRegression

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from studies import Hospitals

NUMBERS, CATEGORIES = ["AGE", "RDELAY", "RSBP"], ["SEX", "RCONSC", "RATRIAL", "RXASP", "RXHEP"]


def timed(work, repeats):
    seconds = []
    for _ in range(repeats + 1):
        time.sleep(2.5)  # as an analyst pauses, so that the sites are found idle
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    rows = pd.read_csv(options.file).drop(columns="COUNTRY")
    rows["site"] = rows.pop("HOSPNUM") % 4
    kinds = {n: "number" if n in rows.select_dtypes("number") else "category" for n in rows}
    del kinds["site"]

    def pooled_stats():
        pd.read_csv(options.file).describe(include="all")

    def pooled_fit():
        pooled = pd.read_csv(options.file)
        x = pd.get_dummies(pooled[NUMBERS + CATEGORIES])
        LogisticRegression(solver="newton-cholesky").fit(x, pooled["ID14"])

    with tempfile.TemporaryDirectory() as root, Hospitals(root, list("abcd"), ist=rows) as sites:
        study = sites.study("ist", kinds)
        print("| question | four sites | pooled, in one process |\n| --- | --- | --- |")
        for name, ours, theirs in (
            (f"`stats` of {len(kinds)} columns", study.stats, pooled_stats),
            ("Logistic fit", lambda: study.train("ID14", columns=NUMBERS + CATEGORIES), pooled_fit),
        ):
            seconds = (f"{timed(work, options.repeats):.2f} s" for work in (ours, theirs))
            print(f"| {name} | {' | '.join(seconds)} |", flush=True)


if __name__ == "__main__":
    main()
