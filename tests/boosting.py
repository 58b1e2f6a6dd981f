"""Tables for boosted trees, and XGBoost on their pooled rows."""

import numpy as np
import pandas as pd
import xgboost

import covey as cv
from covey.tabular.cells import Split
from covey.tabular.loading import read_cells
from covey.tabular.schema import Column, Schema

# XGBoost's defaults, with no rows set aside.
PLAIN = {"reg_lambda": 1, "subsample": 1, "colsample_bytree": 1, "learning_rate": 0.3}
WHOLE = {"kind": "trees", "held_out": 0, "early_stopping_rounds": 0}
INPUTS = ["age", "dose", "ward"]
OBJECTIVES = {"ill": "binary:logistic", "stage": "multi:softprob", "cost": "reg:squarederror"}


def patients(rows=1500, sites=4, seed=0):
    """Each number has few enough values for a bin each, and a missing dose means something."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"age": rng.integers(20, 90, rows), "dose": rng.integers(-99, 99, rows) / 8}
    )
    frame["ward"] = rng.choice(["Eye", "bone", "arm", "chest", "liver", "skin"], rows)
    frame.loc[rng.random(rows) < 0.15, "dose"] = np.nan
    risk = np.sin(frame.age / 9) + frame.dose.fillna(15).abs() / 6 - 1.5
    risk += 1.5 * frame.ward.isin(["bone", "skin"])
    frame.loc[rng.random(rows) < 0.1, "ward"] = None
    frame["ill"] = (risk + rng.logistic(size=rows) > 0).astype(int)
    frame["stage"] = np.digitize(risk + rng.normal(size=rows), [-0.5, 1])
    frame["cost"] = 5000 + 300 * risk + rng.normal(0, 100, rows)
    return frame.assign(site=np.arange(rows) % sites, patient=[f"P{i // 3}" for i in range(rows)])


def study_of(frame, folder, **keys):
    frame.to_csv(path := folder / f"rows{len([*folder.iterdir()])}.csv", index=False)
    return cv.Study(file=path, client="site", **keys)


def matrix(frame, label=None):
    texts = {name: "category" for name in frame if not pd.api.types.is_numeric_dtype(frame[name])}
    return xgboost.DMatrix(frame.astype(texts), label, enable_categorical=True)


def exported(run, folder):
    """A function from rows to XGBoost's predictions with the run's trees."""
    run.to_xgboost(folder / "model.json")
    booster = xgboost.Booster(model_file=folder / "model.json")
    return lambda frame: booster.predict(matrix(frame[booster.feature_names]))


def draws(frame, folder, group="patient"):
    """For each row, the number from 0 to 1 that decides its fold, or whether it is held out."""
    frame[[group]].assign(other=0).to_csv(path := folder / "groups.csv", index=False)
    cells = read_cells(path, Schema({group: Column("text")}))
    split = Split(0.2, 0, "rows", group)
    return split.draws(split.keys(cells, [], np.ones(len(cells), bool))[0], np.uint64(0)) / 2**64
