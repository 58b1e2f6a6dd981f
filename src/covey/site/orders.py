"""What a site and its engine say to each other, over a pipe."""

import enum
from pathlib import Path

import msgspec

from covey.federation.messages import Purpose, Stop, Task
from covey.federation.outcomes import Report
from covey.federation.records import Record
from covey.privacy.rings import Summand
from covey.site.settings import DataSet
from covey.site.workspace import Workspace

LENGTH = 8  # bytes before each message, which give its size


class Context(Record, frozen=True):
    """Told once, and in force for every task. It has nothing about keys or the network."""

    site: str
    data: dict[str, DataSet]
    python: dict[str, str]
    min_rows: int
    min_cell: int

    @property
    def python_files(self) -> dict[str, Path]:
        return {name: Path(file) for name, file in self.python.items()}


class Order(Record, frozen=True):
    """To run a task, or with none to review the job. All jobs but the `running` are forgotten.

    A review runs nothing, unless the job `is_approved`: then it loads the owner's Python files.
    `rows` is how many the job's earlier tasks of this purpose had, if it has had any.
    """

    job: Workspace
    task: Task | None
    running: list[Workspace]
    is_approved: bool = False
    rows: int | None = None


class Command(Record, frozen=True):
    order: Order | None = None
    stop: Stop | None = None


class MetricKind(enum.StrEnum):
    """Whether the run records a metric over the round's sites, or also gets it for each."""

    POOLED = enum.auto()
    PER_SITE = enum.auto()


class Metric(Record, frozen=True):
    name: str
    kind: MetricKind


class Release(Record, frozen=True):
    """So many noisy sums, whose noise is measured against one row or against the whole site."""

    multiplier: float
    rate: float
    count: int
    of_row: bool


class Traffic(Record, frozen=True):
    """One exchange. `up` has the type of each array in the clear, and `masked` of each other.

    `bytes_up` leaves out any of unknown size.
    """

    bytes_down: int
    max_download: int
    up: list[str]
    bytes_up: int
    has_unknown_sizes: bool
    masked: list[str]
    summands: list[Summand]
    threshold: int
    releases: list[Release]


class PartReview(Record, frozen=True):
    """`unmasked` says what goes round the secure sums, and `leaks` what goes round the noise.

    `remarks` are sentences for the owner.
    """

    data_set: str
    row: str
    sites: list[str]
    exchanges: list[Traffic]
    metrics: list[Metric]
    python: list[str]
    state_bytes: int
    unmasked: list[str]
    leaks: list[str]
    remarks: list[str]

    @property
    def releases(self) -> list[Release]:
        return [release for traffic in self.exchanges for release in traffic.releases]


class Result(Record, frozen=True):
    report: Report
    detail: str = ""
    review: dict[Purpose, PartReview] = msgspec.field(default_factory=dict)
    rows: int = 0
    bytes_up: int = 0
