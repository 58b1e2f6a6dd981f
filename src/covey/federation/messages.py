"""The messages of the protocol, which docs/protocol.md describes."""

import enum
import hashlib
import importlib.metadata
from typing import Annotated, Literal

import msgspec

from covey.errors import CoveyError
from covey.federation.records import (
    Count,
    JobId,
    Name,
    Positive,
    Record,
    Seconds,
    TaskId,
    printable,
)
from covey.wire import Secret

PREFIX = "/v1"
MAX_REQUEST = 2**16  # bytes of a message to the coordinator, apart from jobs and uploads
MAX_SMALL = 2**16  # bytes of a download that comes with its task
MAX_CARRIED = 2**15  # bytes of an upload that a check-in carries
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
Purpose = Literal["train", "validation", "test"]


class TaskOutcome(enum.Enum):
    """How a task ended, with a phase outcome and a status as in Google's federated-compute."""

    SUCCESS = "success", "COMPLETED", "OK"
    INTERRUPTED = "interrupted", "INTERRUPTED", "CANCELLED"
    COMPUTATION_ERROR = "computation error", "ERROR", "INTERNAL"
    INVALID_PLAN = "invalid plan", "ERROR", "INTERNAL"
    DATA_ERROR = "data error", "ERROR", "INTERNAL"
    INSUFFICIENT_DATA = "insufficient data", "INSUFFICIENT_DATA", "FAILED_PRECONDITION"

    def __init__(self, words: str, phase: str, status: str) -> None:
        self.words, self.phase, self.status = words, phase, status


class Cause(enum.StrEnum):
    """Why a site failed a task or refuses a job, or `DONE`. `_CAUSES` has each in words."""

    DONE = enum.auto()
    STOPPED = enum.auto()
    TIME_LIMIT = enum.auto()
    MEMORY_LIMIT = enum.auto()
    CRASHED = enum.auto()
    RAISED = enum.auto()
    UNMET = enum.auto()
    NOT_APPROVED = enum.auto()
    DECLINED = enum.auto()
    MALFORMED = enum.auto()
    VERSIONS = enum.auto()
    OPERATION = enum.auto()
    PYTHON = enum.auto()
    DATA_SET = enum.auto()
    ROW_TYPE = enum.auto()
    QUORUM = enum.auto()
    BYTES = enum.auto()
    METRICS = enum.auto()
    UNMASKED = enum.auto()
    UNPROTECTED = enum.auto()
    BUDGET = enum.auto()
    ROSTER = enum.auto()
    MASKING = enum.auto()
    UNREADABLE = enum.auto()
    STATE_LOST = enum.auto()
    FEW_ROWS = enum.auto()
    ROWS_CHANGED = enum.auto()
    STORAGE = enum.auto()
    OUTSIDE = enum.auto()
    OVERLAP = enum.auto()
    COLUMN = enum.auto()


UNDECIDED = (Cause.NOT_APPROVED, Cause.OUTSIDE, Cause.OVERLAP)  # which an owner's approval ends
_CAUSES = {
    TaskOutcome.SUCCESS: {Cause.DONE: "it is done"},
    TaskOutcome.INTERRUPTED: {
        Cause.STOPPED: "it was stopped",
        Cause.TIME_LIMIT: "it ran past the site's time limit",
    },
    TaskOutcome.COMPUTATION_ERROR: {
        Cause.MEMORY_LIMIT: "it needs more than the site's memory limit",
        Cause.CRASHED: "the site's engine crashed",
        Cause.RAISED: "its code raised an exception, which is in the site's history",
        Cause.UNMET: "a requirement of the program was not met",
        Cause.MASKING: "it found a step of the secure sum unsafe, and left it",
    },
    TaskOutcome.INVALID_PLAN: {
        Cause.NOT_APPROVED: "its owner has not approved the job",
        Cause.OUTSIDE: "the question is outside the study, so its owner must decide",
        Cause.OVERLAP: (
            "the rows differ by only a few from an earlier result's, so its owner must decide"
        ),
        Cause.DECLINED: "its owner has declined the job",
        Cause.MALFORMED: "the job or the task is not valid, or needs a newer covey at the site",
        Cause.VERSIONS: "it lacks the version of JAX or PyTorch that can load the job's code",
        Cause.OPERATION: "the job's code has an operation that sites do not allow",
        Cause.PYTHON: "it lacks the job's Python code or cannot load it, and its owner can see why",
        Cause.DATA_SET: "it has no such data set, or none for this submitter",
        Cause.ROW_TYPE: "its rows are not of the job's type",
        Cause.COLUMN: "it cannot serve one of the columns, and its owner can see which",
        Cause.QUORUM: "the job's quorum is below its policy's min_quorum (see --quorum)",
        Cause.BYTES: "the job would send more than its policy allows",
        Cause.METRICS: "the job reports a metric that its policy keeps in (see --leave-out)",
        Cause.UNMASKED: "its policy demands secure sums for all, with a high enough threshold",
        Cause.UNPROTECTED: "its policy demands that noise of its own covers all that leaves",
        Cause.ROSTER: "the job names a site that is not on its roster",
        Cause.BUDGET: "its data set's privacy budget is spent",
    },
    TaskOutcome.DATA_ERROR: {
        Cause.UNREADABLE: "it cannot read its data",
        Cause.STATE_LOST: "it has lost its state for this job",
        Cause.ROWS_CHANGED: "its rows have changed since the job began, so it left",
        Cause.STORAGE: "its disk is full or cannot be written, which its owner must mend",
    },
    TaskOutcome.INSUFFICIENT_DATA: {Cause.FEW_ROWS: "it has fewer rows than its policy demands"},
}
# Causes that are a site owner's choice and no fault, so their text omits "invalid plan".
_CHOICES = {
    *(*UNDECIDED, Cause.DECLINED, Cause.QUORUM, Cause.BYTES, Cause.METRICS),
    *(Cause.UNMASKED, Cause.UNPROTECTED, Cause.ROSTER, Cause.BUDGET, Cause.COLUMN, Cause.PYTHON),
}


class Report(Record, frozen=True):
    """How a task ended, which is all that a site sends about a failure.

    `requirement` is the index of the one that failed, among the task's requirements.
    """

    cause: Cause
    requirement: Count | None = None

    @property
    def outcome(self) -> TaskOutcome:
        return next(outcome for outcome, causes in _CAUSES.items() if self.cause in causes)

    def __str__(self) -> str:
        fault = "" if self.cause in _CHOICES else f"{self.outcome.words}: "
        return fault + _CAUSES[self.outcome][self.cause]


class Failure(CoveyError):
    """A failure at a site. Its `report` may be sent, but not its `detail`, which may quote data."""

    def __init__(self, cause: Cause, detail: str = "", requirement: int | None = None) -> None:
        self.report, self.detail = Report(cause, requirement), Secret(detail)
        super().__init__(str(self.report))


class Versions(Record, frozen=True):
    covey: Name
    jax: Name

    @classmethod
    def here(cls) -> "Versions":
        return cls(*map(importlib.metadata.version, ("covey", "jax")))


class Credentials(Record, frozen=True):
    """A member's renewed `certificate`, and the list of those `revoked`. Each is signed, in PEM."""

    certificate: bytes | None = None
    revoked: bytes | None = None


class Hello(Record, frozen=True):
    time: float
    versions: Versions
    credentials: Credentials | None = None


class Bookmark(Record, frozen=True):
    """What a site leaves with the coordinator, to learn later whether its state has gone back.

    Its signed `content` has the site's privacy spending, the jobs that its owner has declined, and
    the last hash of its record of releases.
    """

    content: bytes
    certificate: bytes
    signature: bytes

    @property
    def id(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


class CheckIn(Record, frozen=True):
    """A site's long-poll request for work, which is also its heartbeat.

    `verdicts` has, for each job that the site has reviewed, why it refuses, or DONE. `held` are
    tasks that it has already, and `computing` those that it would stop if told to. `process` is
    drawn anew whenever the site starts, and tells two copies of one site apart. `bookmark` is the
    id of the one that it takes the coordinator to have, and `revoked` counts the revocations that
    it knows of. `uploads` has whole small uploads, which saves a request for each.
    """

    versions: Versions
    data_sets: list[Name]
    verdicts: dict[JobId, Cause] = msgspec.field(name="stances")  # as protocol 1 spells it
    known: list[JobId]
    held: list[TaskId]
    computing: list[TaskId]
    wait: Seconds
    process: TaskId | None = None
    bookmark: str | None = None
    revoked: Count | None = None
    uploads: dict[TaskId, bytes] = msgspec.field(default_factory=dict)


class Task(Record, frozen=True):
    """A request that a site run one exchange of a plan.

    The site starts from what it kept in the task `after`, if any. With a `step`, the task is that
    step of the masking protocol which the task `after` began. With `keys`, the site masks its sums
    at once, by the keys of the secure sum that this earlier task began.
    """

    id: TaskId
    job: JobId
    purpose: Purpose
    round: Positive
    exchange: Count
    after: TaskId | None
    seed: Annotated[bytes, msgspec.Meta(min_length=8, max_length=8)]
    step: Annotated[int, msgspec.Meta(ge=0, le=4)] = 0
    keys: TaskId | None = None

    def place(self, exchange: int | None = None) -> str:
        """A label of the task's purpose, round and exchange, or of another `exchange`."""
        return f"{self.purpose} {self.round} {self.exchange if exchange is None else exchange}"


class Stop(Record, frozen=True):
    """The signal that a task's result is no longer wanted."""

    task: TaskId


class Reply(Record, frozen=True):
    """The answer to a check-in. `come_back` is the range of seconds to wait before the next.

    `ended` gives, for each job that is over, the site's last task that counted. If the site
    `is_heard`, and not kept waiting as a second copy, it gets any `bookmark` that it does not know.
    `downloads` has those of the `tasks` that are small, which saves a request for each. `received`
    names the check-in's uploads that the coordinator now has. It is None if it takes none that way.
    """

    jobs: list[JobId]
    ended: dict[JobId, TaskId | None]
    tasks: list[Task]
    stops: list[Stop]
    come_back: tuple[Seconds, Seconds]
    is_heard: bool = False
    bookmark: Bookmark | None = None
    credentials: Credentials | None = None
    downloads: dict[TaskId, bytes] = msgspec.field(default_factory=dict)
    received: list[TaskId] | None = None


class Progress(Record, frozen=True):
    """How many bytes of an upload the coordinator holds, and whether that is all."""

    received: Count
    complete: bool


class SiteRecord(Record, frozen=True):
    """What the coordinator knows of a site. `serial` and `expires` are of its last certificate."""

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
    """A job's progress. `note` says what a running job waits for, or why it failed."""

    id: JobId
    title: str
    submitter: str
    submitted: float
    rounds: int
    state: JobState = JobState.RUNNING
    done: int = 0
    note: str = ""

    def __repr__(self) -> str:
        note = f": {printable(self.note, 1000)}" * bool(self.note)
        return f"Job {self.id} is {self.state}, after {self.done:,} of {self.rounds:,} rounds{note}"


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
