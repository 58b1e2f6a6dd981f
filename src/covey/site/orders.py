"""What a site and its engine say to each other, over a pipe."""

import enum

import msgspec

from covey.federation.messages import Purpose, Stop, Task
from covey.federation.outcomes import Report
from covey.federation.records import Record
from covey.site.settings import DataSet
from covey.site.workspace import Workspace

LENGTH = 8  # bytes before each message, which give its size


class Context(Record, frozen=True):
    """Told once, and in force for every task. It has nothing about keys or the network."""

    site: str
    data: dict[str, DataSet]
    python: dict[str, str]
    min_examples: int


class Order(Record, frozen=True):
    """To run a task, or with none to review the job. All jobs but the `running` are forgotten."""

    job: Workspace
    task: Task | None
    running: list[Workspace]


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


class Traffic(Record, frozen=True):
    """One exchange. `up` has the type of each array; `bytes_up` leaves out any of unknown size."""

    bytes_down: int
    max_download: int
    up: list[str]
    bytes_up: int
    has_unknown_sizes: bool


class PartReview(Record, frozen=True):
    data_set: str
    row: str
    sites: int
    exchanges: list[Traffic]
    metrics: list[Metric]
    python: list[str]
    state_bytes: int


class Result(Record, frozen=True):
    report: Report
    detail: str = ""
    review: dict[Purpose, PartReview] = msgspec.field(default_factory=dict)
    rows: int = 0
    bytes_up: int = 0
