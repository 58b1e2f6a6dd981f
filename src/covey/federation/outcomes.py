"""How a task ends, in codes that are safe to tell the coordinator."""

import enum

from covey.errors import CoveyError
from covey.federation.records import Count, Record
from covey.wire import Secret


class TaskOutcome(enum.Enum):
    """Each has a phase outcome and a status, as in Google's federated-compute client."""

    SUCCESS = "success", "COMPLETED", "OK"
    INTERRUPTED = "interrupted", "INTERRUPTED", "CANCELLED"
    COMPUTATION_ERROR = "computation error", "ERROR", "INTERNAL"
    INVALID_PLAN = "invalid plan", "ERROR", "INTERNAL"
    DATA_ERROR = "data error", "ERROR", "INTERNAL"
    INSUFFICIENT_DATA = "insufficient data", "INSUFFICIENT_DATA", "FAILED_PRECONDITION"

    def __init__(self, words: str, phase: str, status: str) -> None:
        self.words, self.phase, self.status = words, phase, status


class Cause(enum.StrEnum):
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


_CAUSES = {
    TaskOutcome.SUCCESS: {Cause.DONE: "it is done"},
    TaskOutcome.INTERRUPTED: {
        Cause.STOPPED: "it was stopped",
        Cause.TIME_LIMIT: "it ran past the site's time limit",
    },
    TaskOutcome.COMPUTATION_ERROR: {
        Cause.MEMORY_LIMIT: "it ran past the site's memory limit",
        Cause.CRASHED: "the site's engine crashed",
        Cause.RAISED: "its code raised an exception, which is in the site's history",
        Cause.UNMET: "a requirement of the program was not met",
        Cause.MASKING: "it found a step of the secure sum unsafe, and left it",
    },
    TaskOutcome.INVALID_PLAN: {
        Cause.NOT_APPROVED: "its owner has not approved the job",
        Cause.DECLINED: "its owner has declined the job",
        Cause.MALFORMED: "the job or the task is not valid, or needs a newer covey at the site",
        Cause.VERSIONS: "its version of JAX cannot load the job's code",
        Cause.OPERATION: "the job's code has an operation that sites do not allow",
        Cause.PYTHON: "the job needs Python code that its owner has not installed and allowed",
        Cause.DATA_SET: "it has no such data set, or none for this submitter",
        Cause.ROW_TYPE: "its rows are not of the job's type",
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
        Cause.ROWS_CHANGED: "its rows have changed since the job or its survey began, so it left",
        Cause.STORAGE: "its disk is full or cannot be written, which its owner must mend",
    },
    TaskOutcome.INSUFFICIENT_DATA: {Cause.FEW_ROWS: "it has fewer rows than its policy demands"},
}
# Of a site's owner. These are nobody's fault, so people are not told of an invalid plan.
_CHOICES = {
    *(Cause.NOT_APPROVED, Cause.DECLINED, Cause.QUORUM, Cause.BYTES, Cause.METRICS),
    *(Cause.UNMASKED, Cause.UNPROTECTED, Cause.ROSTER, Cause.BUDGET),
}


class Report(Record, frozen=True):
    """All that leaves a site about a failure. `requirement` is a position in the task's code."""

    cause: Cause
    requirement: Count | None = None

    @property
    def outcome(self) -> TaskOutcome:
        return next(outcome for outcome, causes in _CAUSES.items() if self.cause in causes)

    def __str__(self) -> str:
        fault = "" if self.cause in _CHOICES else f"{self.outcome.words}: "
        return fault + _CAUSES[self.outcome][self.cause]


class Failure(CoveyError):
    """A site's own account of a failure. Its `detail` may quote data, and so cannot be sent."""

    def __init__(self, cause: Cause, detail: str = "", requirement: int | None = None) -> None:
        self.report, self.detail = Report(cause, requirement), Secret(detail)
        super().__init__(str(self.report))
