"""The messages of the protocol, which docs/protocol.md describes."""

import enum
import importlib.metadata
from typing import Annotated, Literal

import msgspec

from covey.federation.outcomes import Cause
from covey.federation.records import Count, JobId, Name, Positive, Record, Seconds, TaskId

PREFIX = "/v1"
MAX_REQUEST = 2**16  # bytes of a message to the coordinator, apart from jobs and uploads
MAX_WAIT = 60  # seconds for which a check-in is held
SILENCE = 120  # seconds in which a transfer must move, or its connection counts as dead

# In this order, a copy of a running job's folder never has a history behind its checkpoint.
RUN_FILES = (
    "run.json",
    "checkpoint.covey",
    "model.safetensors",
    "best.safetensors",
    "history.jsonl",
)

Purpose = Literal["train", "test"]


class Versions(Record, frozen=True):
    covey: Name
    jax: Name

    @classmethod
    def here(cls) -> "Versions":
        return cls(*map(importlib.metadata.version, ("covey", "jax")))


class Hello(Record, frozen=True):
    time: float
    versions: Versions


class CheckIn(Record, frozen=True):
    """`verdicts` has, for each job that the site has reviewed, why it refuses, or DONE.

    It is not offered `held` tasks again, and wants to be told if it can stop `computing` ones.
    `process` is drawn anew whenever the site starts, and tells two copies of one site apart.
    """

    versions: Versions
    data_sets: list[Name]
    verdicts: dict[JobId, Cause] = msgspec.field(name="stances")  # as protocol 1 spells it
    known: list[JobId]
    held: list[TaskId]
    computing: list[TaskId]
    wait: Seconds
    process: TaskId | None = None


class Task(Record, frozen=True):
    """One exchange of a plan. The site starts from what it kept in the task `after`, if any.

    With a `step`, it is that step of the masking protocol which the task `after` began.
    """

    id: TaskId
    job: JobId
    purpose: Purpose
    round: Positive
    exchange: Count
    after: TaskId | None
    seed: Annotated[bytes, msgspec.Meta(min_length=8, max_length=8)]
    step: Annotated[int, msgspec.Meta(ge=0, le=4)] = 0

    def place(self, exchange: int | None = None) -> str:
        """Where in its job the task stands, or another exchange of its round."""
        return f"{self.purpose} {self.round} {self.exchange if exchange is None else exchange}"


class Stop(Record, frozen=True):
    """The signal that a task's result is no longer wanted."""

    task: TaskId


class Reply(Record, frozen=True):
    """`ended` gives, for each job that is over, the site's last task that counted."""

    jobs: list[JobId]
    ended: dict[JobId, TaskId | None]
    tasks: list[Task]
    stops: list[Stop]
    come_back: tuple[Seconds, Seconds]


class Progress(Record, frozen=True):
    """How many bytes of an upload the coordinator holds, and whether that is all."""

    received: Count
    complete: bool


class SiteRecord(Record, frozen=True):
    """`serial` and `expires` are of the certificate that the site last showed."""

    name: str
    serial: str
    last_seen: float
    versions: Versions
    data_sets: list[str]
    expires: float | None = None


class Sites(Record, frozen=True):
    sites: list[SiteRecord]


class JobState(enum.StrEnum):
    RUNNING = enum.auto()
    FINISHED = enum.auto()
    FAILED = enum.auto()
    CANCELLED = enum.auto()


class JobStatus(Record, frozen=True):
    """`note` says what a running job waits for, or why one failed."""

    id: JobId
    title: str
    submitter: str
    submitted: float
    rounds: int
    state: JobState = JobState.RUNNING
    done: int = 0
    note: str = ""


class JobList(Record, frozen=True):
    jobs: list[JobStatus]


class AuditEntry(Record, frozen=True):
    number: int
    time: float
    who: str
    what: str
    detail: str


class AuditPage(Record, frozen=True):
    entries: list[AuditEntry]
