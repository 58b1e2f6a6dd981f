"""Boosted trees beside XGBoost's `hist` on the pooled rows: their AUC, and their time.

Both grow 100 trees of depth 6, with the same settings and all cores. A time is the median of
several, after a first run. XGBoost starts from an array, and covey from a file that it has read.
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
import xgboost
from sklearn.metrics import roc_auc_score

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from boosting import PLAIN, WHOLE, draws, matrix, study_of
from studies import Hospitals

import covey as cv

SETTINGS = PLAIN | {"learning_rate": 0.1, "max_depth": 6}
OURS, THEIRS = WHOLE | SETTINGS | {"rounds": 100}, SETTINGS | {"objective": "binary:logistic"}


def timed(*works, repeats):
    """They take turns, so that the machine's slow spells hit all alike."""
    seconds = [[] for _ in works]
    for _ in range(repeats + 1):
        for times, work in zip(seconds, works, strict=True):
            start = time.perf_counter()
            work()
            times.append(time.perf_counter() - start)
    return [statistics.median(times[1:]) for times in seconds], [times[0] for times in seconds]


def accuracy(name, frame, columns, label, folder):
    frame = frame.assign(patient=[f"P{i}" for i in range(len(frame))])
    is_held, rows = draws(frame, folder) < 0.2, matrix(frame[columns], frame[label])
    training, held = (rows.slice(np.flatnonzero(part)) for part in (~is_held, is_held))
    aucs = [roc_auc_score(held.get_label(), xgboost.train(THEIRS, training, 100).predict(held))]
    keys = {"columns": columns, "group": "patient", "kind": "trees"}
    for least, more in ((0, OURS | {"held_out": 0.2}), (5, OURS | {"held_out": 0.2}), (5, {})):
        study = study_of(frame, folder, min_cell=least)
        aucs.append(study.train(label, **keys | more).scores["auc"])
    print(f"| {name} | {' | '.join(f'{auc:.4f}' for auc in aucs)} |", flush=True)


def speed(frame, columns, label, folder, repeats):
    frame.to_parquet(path := folder / f"{len(frame)}.parquet")
    study, x = cv.Study(file=path, client="site"), np.ascontiguousarray(frame[columns], "float32")
    (ours, theirs), _ = timed(
        lambda: study.train(label, columns=columns, **OURS),
        lambda: xgboost.train(THEIRS, xgboost.QuantileDMatrix(x, frame[label]), 100),
        repeats=repeats,
    )
    print(f"| {len(frame):,} | {ours:.2f} s | {theirs:.2f} s | {ours / theirs:.2f} |", flush=True)


def at_sites(frame, columns, label, folder):
    rows = frame[[*columns, label]].assign(site=frame.index % 4)
    with Hospitals(folder, list("abcd"), credit=rows) as sites:
        study = sites.study("credit", dict.fromkeys([*columns, label], "number"), wait=600)
        (warm,), (first,) = timed(lambda: study.train(label, **OURS), repeats=1)
    print(f"\nFour real sites, masked: {first:.1f} s at first, with compiling, then {warm:.1f} s.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with credit_default.csv and ist.csv")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    logging.getLogger("covey").setLevel(logging.ERROR)
    credit, stroke = (pd.read_csv(given.data / f"{x}.csv") for x in ("credit_default", "ist"))
    columns, label = [*credit.columns[1:24]], credit.columns[24]
    credit["site"], stroke["site"] = credit.index % 10, stroke.COUNTRY
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        print("| AUC | XGBoost | covey | under the rules | and with its defaults |")
        print("| --- " * 5 + "|")
        accuracy("credit defaults, 10 sites", credit, columns, label, folder)
        accuracy("stroke trial, 36 countries", stroke, [*stroke.columns[2:24]], "ID14", folder)
        print("\n| rows at 10 sites | covey | XGBoost | ratio |\n" + "| --- " * 4 + "|")
        large = credit.sample(10**6, replace=True, random_state=0, ignore_index=True)
        amounts = [name for name in columns if "AMT" in name]
        large[amounts] *= np.random.default_rng(0).lognormal(0, 0.2, (len(large), len(amounts)))
        for frame, times in ((credit, 8), (large, 1)):
            speed(frame, columns, label, folder, times * given.repeats)
        at_sites(credit, columns, label, folder / "federation")


if __name__ == "__main__":
    main()
