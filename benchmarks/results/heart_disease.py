"""Logistic regression across four hospitals by Newton's method, prepared as in FLamby.

Run as `python benchmarks/results/heart_disease.py FOLDER`, where the folder has the four
`processed.*.data` files of the UCI Heart Disease data (CC BY 4.0), collected by Andras Janosi,
William Steinbrunn, Matthias Pfisterer and Robert Detrano.
"""

import argparse
from pathlib import Path

import numpy as np
import optax
from sklearn.model_selection import train_test_split

import covey as cv


def prepare(file, stratify):
    """A hospital's training and test rows, scaled by its own training rows."""
    table = np.genfromtxt(file, delimiter=",", usecols=[*range(10), 13])
    table = table[~np.isnan(table).any(1)]
    chest_pain, ecg, y = table[:, [2]], table[:, [6]], (table[:, 10] > 0).astype("float32")
    x = np.c_[table[:, [0, 1, 3, 4, 5, 7, 8, 9]], chest_pain == [2, 3, 4], ecg == [1, 2]]
    sizes = {"train_size": 0.66, "test_size": 1 - 0.66}
    parts = train_test_split(
        range(len(y)), **sizes, random_state=43, stratify=y if stratify else None
    )
    x = (x - x[parts[0]].mean(0)) / (x[parts[0]].std(0, ddof=1) + 1e-9)
    return [(x[rows].astype("float32"), y[rows]) for rows in parts]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
folder, train, test = parser.parse_args().folder, {}, {}
for name in ("cleveland", "hungarian", "switzerland", "va"):
    train[name], test[name] = prepare(folder / f"processed.{name}.data", name != "switzerland")

params = {"w": np.zeros(13, "float32"), "b": np.float32(0)}
model = cv.models.from_jax(
    params, lambda p, x: x @ p["w"] + p["b"], optax.sigmoid_binary_cross_entropy
)
job = cv.Job(cv.algorithms.newton(model), cv.data.from_clients(train), rounds=8)
for name, scores in cv.evaluate(job, cv.simulate(job), cv.data.from_clients(test)).clients.items():
    print(f"{name}: {round(scores['accuracy'] * scores['rows'])}/{scores['rows']}")
