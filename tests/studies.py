"""Small tables and jobs on them, for tests."""

import datetime
import shutil
import tempfile
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from deployment import Deployment, covey, until
from helpers import ROOT
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler

import covey as cv
from covey.deploy.job_files import load_table
from covey.deploy.questions import offer_of
from covey.federation.identity import Role
from covey.federation.messages import JobList
from covey.tabular.cells import Split, hash_of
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
    columns = {name: Column(kind) for name, kind in ({label: "category"} | kinds).items()}
    with tempfile.NamedTemporaryFile() as file:
        frame.assign(place=range(len(frame))).to_csv(file.name, index=False)
        cells = read_cells(Path(file.name), Schema(columns | {"place": Column("number")}), client)
    is_held = np.zeros(len(frame), bool)
    rule, owners = Split(0.2, 0, "rows"), cells.by_owner()
    keys = {site: rule.keys(own, columns, own.has(label)) for site, own in owners.items()}
    twins, sizes = (
        sum(x[1].sum() for x in keys.values()),
        np.array([x[2].sum() for x in keys.values()]),
    )
    are_common = 2 * twins * (sizes.sum() - 1) >= 0.1 * sizes @ (sizes - 1)
    for (site, own), (hashes, before, is_labelled) in zip(
        owners.items(), keys.values(), strict=True
    ):
        draws = rule.draws(hashes, (before + hash_of(site.lower())) * np.uint64(are_common))
        is_held[np.asarray(own.numbers["place"], int)] = rule.held_out(draws, is_labelled)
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


def question_offer(path, method="stats", sites=("north",)):
    """A TOML job's question, as it would be offered to real sites."""
    table = load_table(path, False, print)
    question = table.stats(table.spec.stats) if method == "stats" else table.train(table.spec)
    return offer_of(table, question, list(sites), None, {})


def succeeding(*args):
    code, out = covey(*args)
    assert code == 0, out
    return out


def refusal(*args):
    code, out = covey(*args)
    assert code == 1, out
    return out


class Hospitals(Deployment):
    """Real sites with the default policy, and the submitter alice. `tables` are by data set."""

    def __init__(self, root, names, **tables):
        super().__init__(root)
        self.names, self.alice = names, self.enrol("alice", Role.SUBMITTER)
        for number, name in enumerate(names):
            folder = self.enrol(name)
            for data_set, frame in tables.items():
                own = frame[frame.site == number].drop(columns="site")
                own.to_csv(folder / f"{data_set}.csv", index=False)
            data = {data_set: f"{data_set}.csv" for data_set in tables}
            (folder / "site.toml").write_bytes(msgspec.toml.encode({"data": data}))
        for name in ("coordinator", *names):
            self.start(name)
        self.ready()

    def review(self, site, id):
        def found():
            jobs = covey("review", self.root / site)[1].split("\n\nJob ")
            return next((job for job in jobs if id in job[:20] and "still checking" not in job), "")

        return until(found, pause=0.1)

    def approve(self, id, sites=None):
        for site in sites or self.names:
            self.review(site, id)
            succeeding("approve", self.root / site, id)

    def file(self, data_set, **tables):
        keys = tables | {"data": {"name": data_set} | tables.get("data", {})}
        (path := self.root / f"{data_set}.toml").write_bytes(msgspec.toml.encode(keys))
        return path

    def propose(
        self, data_set, columns, sites=None, methods=("stats", "train"), by_site=False, **tables
    ):
        study = {"title": f"On {data_set}", "purpose": "To learn.", "methods": methods}
        study |= {
            "until": datetime.date(2099, 1, 1),
            "sites": sites or self.names,
            "by_site": by_site,
        }
        path = self.file(data_set, study=study, columns=columns, **tables)
        return succeeding("study", "propose", path, "--as", self.alice).split()[-1]

    def study(self, data_set, columns, sites=None, wait=60, **tables):
        self.approve(id := self.propose(data_set, columns, sites, **tables), sites)
        return cv.Study.connect(self.alice, id, wait=wait)

    def latest_job(self):
        return self.call(lambda link: link.ask("GET", "/jobs", JobList), self.alice).jobs[-1]
