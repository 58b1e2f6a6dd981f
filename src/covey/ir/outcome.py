"""The outcome of running a program, simulated or not, and the reasons for leaving a client out."""

import itertools
import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.errors import CoveyError, is_users, mistake, user_line, warn
from covey.ir.intrinsics import Intrinsic
from covey.ir.program import Equation

BAD_WEIGHT = "its weight in cv.mean is negative or not finite"
OUT_OF_BOUNDS = "it gave cv.secure_sum a value that is negative or above the bound"
NO_WEIGHT = "cv.mean has no result, because no client with a weight above zero counted"


def not_finite(intrinsic: Intrinsic) -> str:
    return f"it gave cv.{intrinsic} a value that is not finite (NaN or infinity)"


def not_a_number(intrinsic: Intrinsic) -> str:
    return f"it gave cv.{intrinsic} a NaN"


def no_clients(intrinsic: Intrinsic) -> str:
    return f"cv.{intrinsic} has no result, because no client counted"


def overflow(intrinsic: Intrinsic | str) -> str:
    return f"the total in cv.{intrinsic} overflows its dtype; convert the values to a wider one"


class Unmet(CoveyError):
    """A requirement failed. That leaves a client out, or at the server makes the run void."""

    @classmethod
    def at(cls, equation: Equation, reason: str) -> "Unmet":
        return cls(f"{equation.source}: {reason}" if equation.source else reason)


class RemoteError(CoveyError):
    """An error in another process of a simulation, as its reason and its traceback."""

    def __str__(self) -> str:
        return str(self.args[0])


@dataclass
class Outcome:
    """The outputs of a program, and the clients that it left out, by position in the cohort.

    An output at the clients is a list with an item for each client, None for one left out. If a
    requirement failed at the server, `void` says which, and there are no outputs. `extras` are
    clients that were asked beyond the cohort, and take the positions after it. `masked` says that
    secure sums went through the masking protocol. `facts` are extra figures for the history.
    """

    outputs: list[Any] = field(default_factory=list)
    left_out: dict[int, Exception] = field(default_factory=dict)
    void: Unmet | None = None
    bytes_down: int = 0
    bytes_up: int = 0
    extras: list[int] = field(default_factory=list)
    masked: bool = False
    facts: dict[str, float] = field(default_factory=dict)


def reason_for(error: Exception) -> str:
    """One line or so on why a client was left out."""
    if isinstance(error, CoveyError):
        return str(error)
    return f"{user_line(error)}: its code raised {error!r}"


def names_by_reason(failures: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    """Group (client name, reason) pairs by reason, keeping the first ten names of each."""
    names = defaultdict(list)
    for name, reason in failures:
        names[reason].append(name)
    return {reason: who[:10] for reason, who in names.items()}


def traceback_of(error: Exception) -> str:
    """The traceback from the user's outermost line on, or nothing if covey raised on purpose."""
    if isinstance(error, RemoteError):
        return str(error.args[1])
    while isinstance(error, CoveyError) and isinstance(error.__cause__, Exception):
        error = error.__cause__
    frames = list(traceback.walk_tb(error.__traceback__))
    frames = list(itertools.dropwhile(lambda entry: not is_users(entry[0]), frames))
    if isinstance(error, CoveyError) or not frames:
        return ""
    lines = traceback.StackSummary.extract(iter(frames)).format()
    heading = "Traceback (most recent call last):\n"
    return "".join([heading, *lines, *traceback.format_exception_only(error)]).rstrip()


def warn_of_failures(outcome: Outcome, names: Sequence[str]) -> None:
    """Warn of the clients that were left out, naming the first few. Raise if the run is void."""
    refuse_if_all_crashed(outcome, names)
    failures = sorted(outcome.left_out.items())
    notes = [f"client {names[position]}: {reason_for(error)}" for position, error in failures[:5]]
    notes += traceback_of(failures[0][1]).splitlines() if failures else []
    heading = f"{len(failures)} of {len(names)} clients were left out"
    summary = "\n  ".join([heading, *notes]) if notes else ""
    if outcome.void:
        raise CoveyError(f"{outcome.void}\n  {summary}".strip())
    if summary:
        warn(summary)


def refuse_if_all_crashed(outcome: Outcome, names: Sequence[str]) -> None:
    """Raise if the code crashed at every client, which points to a bug and not to bad data."""
    crashes = {p: e for p, e in outcome.left_out.items() if not isinstance(e, Unmet)}
    if names and len(crashes) == len(names):
        what = f"every client failed, client {names[0]} with this"
        raise mistake(what, reason_for(crashes[0]), traceback_of(crashes[0])) from crashes[0]
