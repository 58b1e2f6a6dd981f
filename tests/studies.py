"""Small tables and jobs on them, for tests."""

import shutil
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from helpers import ROOT
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

from covey.tabular.cells import HELD_OUT, Split
from covey.tabular.loading import read_cells
from covey.tabular.schema import Column, Schema


def visits(rows=400, seed=0):
    """The west has one class, and the only rows of one ward."""
    rng = np.random.default_rng(seed)
    age, ward = rng.integers(20, 90, rows), rng.choice(["A", "B", "C"], rows)
    dose = rng.lognormal(7, 0.3, rows).round(2)
    risk = (age - 55) / 10 + 2 * (ward == "B") - (dose - 1100) / 300
    frame = pd.DataFrame({"patient id": [f"{i:05}" for i in range(rows)], "age": age, "dose": dose})
    frame["hospital"], frame["ward"], frame["year"] = (
        rng.choice(["north", "south"], rows),
        ward,
        2024,
    )
    frame["outcome"] = np.where(risk + rng.logistic(size=rows) > 0, "Ill", "well")
    frame["cost"] = (5000 + 300 * risk + rng.normal(0, 100, rows)).round()
    frame["stage"] = np.digitize(risk + rng.normal(size=rows), [-1, 2])
    frame.loc[rng.random(rows) < 0.1, "dose"] = np.nan
    frame.loc[:19, ["hospital", "ward", "outcome"]] = "west", "D", "Ill"
    return frame


def job_file(folder, frame=None, label="outcome", data=(), **tables):
    frame = visits() if frame is None else frame
    frame.to_csv(folder / "visits.csv", index=False)
    others = [name for name in ("outcome", "cost", "stage") if name != label and name in frame]
    data = {"file": "visits.csv", "client": "hospital", "label": label, "ignore": others} | dict(
        data
    )
    (folder / "visits.toml").write_bytes(msgspec.toml.encode({"data": data} | tables))
    return folder / "visits.toml"


def heart_disease(shared, folder):
    shutil.copytree(shared / "data/heart-disease", folder, dirs_exist_ok=True)
    return folder / shutil.copy(ROOT / "src/covey/examples/heart_disease.toml", folder)


def split(frame, client, label="outcome", numbers=("age", "dose", "year"), categories=("ward",)):
    """The rows to train on and those held out, as a job on these columns has them by default."""
    kinds = dict.fromkeys(numbers, "number") | dict.fromkeys(categories, "category")
    schema = Schema({name: Column(kind) for name, kind in ({label: "category"} | kinds).items()})
    with tempfile.NamedTemporaryFile() as file:
        frame.to_csv(file.name, index=False)
        cells = read_cells(Path(file.name), schema, client)
    is_held = np.zeros(len(frame), bool)
    for rows in cells.by_owner().values():
        is_held[rows] = Split(0.2, 0, "values").roles(cells.at(rows), schema, label) == HELD_OUT
    return frame[~is_held], frame[is_held]


def pooled_model(estimator, numbers, categories):
    """scikit-learn's own steps for the same preparation."""
    scaled = make_pipeline(StandardScaler(), SimpleImputer(strategy="constant", add_indicator=True))
    known = OneHotEncoder(handle_unknown="ignore", sparse_output=False).set_output(
        transform="pandas"
    )
    present = FunctionTransformer(lambda x: x.loc[:, ~x.columns.str.endswith("_nan")])
    columns = make_column_transformer(
        (scaled, numbers), (make_pipeline(known, present), categories)
    )
    return make_pipeline(columns, estimator)
