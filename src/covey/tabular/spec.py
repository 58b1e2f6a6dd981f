"""The keys of a job's TOML file."""

import datetime as dt
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta

from covey.errors import CoveyError
from covey.tabular.schema import (
    MAX_CATEGORIES,
    Frozen,
    Notation,
    Order,
    Sign,
    Text,
    TextList,
    spelled,
)
from covey.wire.files import Homes, read_toml

S = TypeVar("S", bound=Frozen)
Cell = bool | int | float | Text
OneOrMany = Cell | Annotated[list[Cell], Meta(max_length=MAX_CATEGORIES)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Share = Annotated[float, Meta(gt=0, le=1)]
Probability = Annotated[float, Meta(gt=0, lt=1)]
Penalty = Annotated[float, Meta(ge=0, le=1e12)]

MAX_FOLDS = 100
MAX_TREE_ROUNDS = 10_000
MAX_STEPS = 100_000  # of a survival curve
MAX_PRIVATE_ROUNDS = 10_000  # beyond which working out the noise takes minutes
KINDS = ("logistic", "linear", "mlp", "trees")
OBJECTIVES = "reg:squarederror", "binary:logistic", "multi:softprob"


class Data(Frozen, frozen=True):
    file: Text | None = None
    files: dict[Text, Text] = {}
    client: Text | None = None
    label: Text | None = None
    positive: OneOrMany = []
    name: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    header: TextList | None = None
    missing: OneOrMany = []
    decimal: Sign | dict[Text, Sign] | None = None
    sheet: Text | None = None
    subheader: Text | TextList = []
    ignore: Text | TextList = []
    where: str | None = None
    complete: bool | Text | TextList = False

    def __post_init__(self) -> None:
        if (self.file and self.files) or (self.files and self.client):
            raise ValueError("give either `files`, or `file` with `client`")
        if self.file and not self.client:
            what = "one `file` needs the `client` column that says whose each row is"
            raise ValueError(f'{what}. For a file a site, write files = {{ north = "a.csv" }}')
        sites = self.decimal if isinstance(self.decimal, dict) else {}
        if (self.file or self.files) and (unknown := sites.keys() - self.files.keys()):
            raise ValueError(f"`decimal` names {min(unknown)!r}, which is no key of `files`")

    @property
    def notation(self) -> Notation:
        return Notation(self.header, self.decimal, self.sheet, names(self.subheader) or None)


class ColumnEntry(Frozen, frozen=True):
    kind: Text | None = None
    categories: Annotated[list[Cell], Meta(min_length=1, max_length=MAX_CATEGORIES)] | None = None
    range: tuple[float, float] | None = None
    missing: OneOrMany = []
    unit: Text | None = None
    order: Order | None = None


class ModelEntry(Frozen, frozen=True):
    kind: str = "logistic"
    hidden: Annotated[list[Annotated[int, Meta(ge=1, le=4096)]], Meta(max_length=8)] | None = None
    l2: Penalty = 1.0
    max_depth: Annotated[int, Meta(ge=1, le=12)] = 6
    reg_lambda: Penalty = 10.0
    gamma: Penalty = 0.0
    min_child_weight: Penalty = 1.0
    subsample: Share = 0.8
    colsample_bytree: Share = 0.8
    scale_pos_weight: Annotated[float, Meta(ge=1e-4, le=1e4)] = 1.0
    max_bin: Annotated[int, Meta(ge=2, le=256)] = 256
    objective: str | None = None

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "kind", self.kind.strip().lower())
        if self.kind not in KINDS:
            kinds = '"logistic", "linear", "mlp" or "trees"'
            raise ValueError(f"`kind` is {kinds}, and not {self.kind!r}")
        if self.hidden is not None and self.kind != "mlp":
            raise ValueError('`hidden` is for kind = "mlp"')
        if self.objective not in (None, *OBJECTIVES):
            raise ValueError(f"`objective` is one of {', '.join(OBJECTIVES)}")
        if self.kind == "trees" and self.l2 != 1:
            raise ValueError("trees have `reg_lambda` in place of `l2`")
        fields = (x for x in msgspec.structs.fields(self) if x.name in self.of_trees)
        changed = [x.name for x in fields if getattr(self, x.name) != x.default]
        if changed and self.kind != "trees":
            raise ValueError(f'`{changed[0]}` is for kind = "trees"')

    @property
    def has_classes(self) -> bool | None:
        """Whether it predicts classes, or None if its label decides that."""
        if self.objective:
            return self.objective != "reg:squarederror"
        return {"logistic": True, "linear": False}.get(self.kind)

    @property
    def of_trees(self) -> tuple[str, ...]:
        return self.__struct_fields__[self.__struct_fields__.index("max_depth") :]


class Train(Frozen, frozen=True):
    rounds: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    held_out: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    seed: Annotated[int, Meta(ge=0)] | None = None
    cohort: Annotated[int, Meta(ge=1)] | None = None
    learning_rate: Positive | None = None
    compress: bool = False
    by_client: bool | None = None
    folds: Annotated[int, Meta(ge=2, le=MAX_FOLDS)] | str | None = None
    group: Text | None = None
    threshold: Probability = 0.5
    validation: Annotated[float, Meta(gt=0, le=0.5)] | None = None
    early_stopping_rounds: Annotated[int, Meta(ge=0, le=MAX_TREE_ROUNDS)] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.folds, str):
            if self.folds.strip().lower() != "sites":
                raise ValueError(f'`folds` is a number or "sites", and not {self.folds!r:.40}')
            msgspec.structs.force_setattr(self, "folds", "sites")
        if self.folds and self.held_out not in (0, 0.2):
            raise ValueError("with `folds` every row is scored, so leave `held_out` out")


def check_training(model: ModelEntry, train: Train, has_noise: bool) -> None:
    """Raise `ValueError` if the settings do not go together."""
    if has_noise and train.by_client:
        raise ValueError("`by_client` would tell of rows without noise. Leave it out")
    if has_noise and (train.folds or model.kind == "trees"):
        what = "`folds`" if train.folds else 'kind = "trees"'
        raise ValueError(f"{what} has no differential privacy. Leave out either it or `epsilon`")
    if train.folds and train.cohort:
        raise ValueError("`folds` needs all sites in each round, so leave `cohort` out")
    if model.kind != "trees":
        if train.validation or train.early_stopping_rounds is not None:
            raise ValueError('`validation` and `early_stopping_rounds` are for kind = "trees"')
    elif train.cohort or train.compress:
        raise ValueError("trees have no `cohort` and no `compress`")
    elif (train.learning_rate or 0) > 1 or (train.rounds or 0) > MAX_TREE_ROUNDS:
        raise ValueError(
            f"trees have a `learning_rate` of at most 1, and at most {MAX_TREE_ROUNDS:,} `rounds`"
        )


class Privacy(Frozen, frozen=True):
    secure: bool | Annotated[int, Meta(ge=2)] | None = None
    epsilon: Annotated[float, Meta(ge=1e-3, le=500)] | None = None
    delta: Annotated[float, Meta(ge=1e-12, lt=1)] | None = None
    min_cell: Annotated[int, Meta(ge=0, le=10**6)] = 0

    def __post_init__(self) -> None:
        if self.delta and not self.epsilon:
            raise ValueError("`delta` gives no privacy without an `epsilon`")
        if (self.delta or 0) > 1e-3:
            raise ValueError("so large a `delta` allows publishing whole rows. Use at most 1e-3")


class SurvivalEntry(Frozen, frozen=True):
    time: Text
    event: Text
    until: Positive
    every: Positive = 1
    positive: OneOrMany = []

    def __post_init__(self) -> None:
        if self.until / self.every > MAX_STEPS:
            raise ValueError(f"`survival` has over {MAX_STEPS:,} steps. Raise `every`")

    @property
    def steps(self) -> int:
        return max(math.ceil(self.until / self.every - 1e-9), 1)


class Stats(Frozen, frozen=True):
    quantiles: Annotated[list[Annotated[float, Meta(ge=0, le=1)]], Meta(max_length=32)] = []
    bins: Annotated[int, Meta(ge=1, le=1000)] | None = None
    correlations: bool = False
    distinct: Text | TextList = []
    survival: SurvivalEntry | None = None


class StudyEntry(Frozen, frozen=True):
    title: Annotated[str, Meta(min_length=1, max_length=200)]
    purpose: Annotated[str, Meta(min_length=1, max_length=2000)]
    until: dt.date
    methods: Annotated[list[Text], Meta(min_length=1, max_length=100)]
    sites: TextList = []
    by_site: bool = False


class Spec(Frozen, frozen=True):
    data: Data
    columns: dict[Text, Text | ColumnEntry] = {}
    model: ModelEntry = ModelEntry()
    train: Train = Train()
    privacy: Privacy = Privacy()
    stats: Stats = Stats()
    derive: dict[Text, str] = {}
    study: StudyEntry | None = None
    analysis: dict[Text, dict[str, Any]] = {}

    def __post_init__(self) -> None:
        check_training(self.model, self.train, bool(self.privacy.epsilon))
        if self.privacy.epsilon and (self.train.rounds or 0) > MAX_PRIVATE_ROUNDS:
            raise ValueError(f"with an `epsilon`, `rounds` may be at most {MAX_PRIVATE_ROUNDS:,}")
        if self.study and self.privacy.epsilon:
            raise ValueError("a study has no `epsilon`, since its questions are not counted ahead")
        if self.study and not self.columns:
            raise ValueError("a study lists all that it may read under [columns]")


_HOMES: Homes = {
    "": (Spec, "as a heading"),
    "columns[...]": (ColumnEntry, "in an entry of [columns]"),
    "stats.survival": (SurvivalEntry, "in `survival`"),
    "data": (Data, "in [data]"),
    "model": (ModelEntry, "in [model]"),
    "train": (Train, "in [train]"),
    "privacy": (Privacy, "in [privacy]"),
    "stats": (Stats, "in [stats]"),
    "study": (StudyEntry, "in [study]"),
}


def read_spec(path: Path) -> Spec:
    return read_toml(path, Spec, _HOMES)


def converted(keys: Mapping[str, Any], kind: type[S]) -> S:
    """Check keys that were given in Python, as if they were in a file."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):  # as NumPy's and pandas' have
            return value.tolist()
        raise TypeError(f"a {type(value).__name__} is no text, number, list, dict or path")

    try:
        return msgspec.convert(msgspec.to_builtins(keys, enc_hook=plain), kind)
    except (TypeError, msgspec.ValidationError) as error:
        what = re.sub(r"\$\.?(data\.|privacy\.)?", "", str(error)).removesuffix(" - at `data`")
        raise CoveyError(what) from None


def texts(given: Cell | list[Cell] | list[str]) -> list[str]:
    """One value or several, as a file's cells would spell them."""
    cells = given if isinstance(given, list) else [given]
    return [spelled(str(cell).lower() if isinstance(cell, bool) else str(cell)) for cell in cells]


def names(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given
