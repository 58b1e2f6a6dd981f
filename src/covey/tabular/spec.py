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

MAX_STEPS = 100_000  # of a survival curve
MAX_PRIVATE_ROUNDS = 10_000  # beyond which working out the noise takes minutes
KINDS = ("logistic", "linear", "mlp")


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
    l2: Annotated[float, Meta(ge=0, le=1e12)] = 1.0

    def __post_init__(self) -> None:
        msgspec.structs.force_setattr(self, "kind", self.kind.strip().lower())
        if self.kind not in KINDS:
            raise ValueError(f'`kind` is "logistic", "linear" or "mlp", and not {self.kind!r}')
        if self.hidden is not None and self.kind != "mlp":
            raise ValueError('`hidden` is for kind = "mlp"')


class Train(Frozen, frozen=True):
    rounds: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    held_out: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    seed: Annotated[int, Meta(ge=0)] | None = None
    cohort: Annotated[int, Meta(ge=1)] | None = None
    learning_rate: Positive | None = None
    compress: bool = False
    by_client: bool | None = None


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
        if self.train.by_client and self.privacy.epsilon:
            raise ValueError("`by_client` would tell of rows without noise. Leave it out")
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
