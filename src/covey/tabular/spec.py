"""The keys of a job's TOML file."""

import math
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta

from covey.errors import CoveyError
from covey.tabular.schema import MAX_CATEGORIES, Frozen, Notation, Sign, Text, TextList, spelled
from covey.wire.files import Homes, read_toml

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

    def path_of(self, client: str, job_file: Path) -> Path:
        return job_file.parent / Path(self.file or self.files[client]).expanduser()


class ColumnEntry(Frozen, frozen=True):
    kind: Text | None = None
    categories: Annotated[list[Cell], Meta(min_length=1, max_length=MAX_CATEGORIES)] | None = None
    range: tuple[float, float] | None = None
    missing: OneOrMany = []
    unit: Text | None = None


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
    secure: bool | Annotated[int, Meta(ge=2)] = False
    epsilon: Annotated[float, Meta(ge=1e-3, le=500)] | None = None
    delta: Annotated[float, Meta(ge=1e-12, lt=1)] | None = None
    min_cell: Annotated[int, Meta(ge=0, le=10**6)] = 0

    def __post_init__(self) -> None:
        if self.delta and not self.epsilon:
            raise ValueError("`delta` gives no privacy without an `epsilon`")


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


class Spec(Frozen, frozen=True):
    data: Data
    columns: dict[Text, Text | ColumnEntry] = {}
    model: ModelEntry = ModelEntry()
    train: Train = Train()
    privacy: Privacy = Privacy()
    stats: Stats = Stats()


_HOMES: Homes = {
    "": (Spec, "as a heading"),
    "columns[...]": (ColumnEntry, "in an entry of [columns]"),
    "stats.survival": (SurvivalEntry, "in `survival`"),
    "data": (Data, "in [data]"),
    "model": (ModelEntry, "in [model]"),
    "train": (Train, "in [train]"),
    "privacy": (Privacy, "in [privacy]"),
    "stats": (Stats, "in [stats]"),
}


def read_spec(path: Path) -> Spec:
    spec = read_toml(path, Spec, _HOMES)
    if spec.train.by_client and spec.privacy.epsilon:
        raise CoveyError(f"{path}: `by_client` would tell of rows without noise. Leave it out.")
    if spec.privacy.epsilon and (spec.train.rounds or 0) > MAX_PRIVATE_ROUNDS:
        raise CoveyError(
            f"{path}: with an `epsilon`, `rounds` may be at most {MAX_PRIVATE_ROUNDS:,}"
        )
    return spec


def texts(given: Cell | list[Cell] | list[str]) -> list[str]:
    """One value or several, as a file's cells would spell them."""
    cells = given if isinstance(given, list) else [given]
    return [spelled(str(cell).lower() if isinstance(cell, bool) else str(cell)) for cell in cells]


def names(given: str | list[str]) -> list[str]:
    return [given] if isinstance(given, str) else given
