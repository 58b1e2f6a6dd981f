"""The numbers by which runs are compared, as the columns of tables."""

import decimal
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.errors import first_of, mistake
from covey.job.best import Best, direction_of
from covey.report import runs as reported
from covey.report.run_groups import RunGroup
from covey.report.runs import RunReport, duration, is_number, number, size, titled

_TOLERANCE = 1e-6  # relative, so that a float32 0.9 reaches 0.9


def in_rounds(count: float) -> str:
    return f"{count:,.1f}".removesuffix(".0")


@dataclass(frozen=True)
class Column:
    """`name` is its name in a data frame, and `title` in a table that is read."""

    name: str
    title: str
    value_of: Callable[[RunReport], float]
    format: Callable[[float], str] = number
    has_spread: bool = True
    absent: str = "\u2013"

    def numbers(self, group: RunGroup) -> tuple[float, float]:
        """The mean and the standard deviation. An epsilon is the largest, which holds for each."""
        if self.name == "epsilon":
            return float(np.max(list(map(self.value_of, group.runs)))), math.nan
        return group.mean(self.value_of)

    def text(self, group: RunGroup) -> str:
        mean, spread = self.numbers(group)
        if math.isnan(mean):
            known = sum(not math.isnan(self.value_of(run)) for run in group.runs)
            is_partial = known and self.name == "rounds_to_target"
            return f"only {known} of {len(group.runs)} seeds" if is_partial else self.absent
        if len(group.runs) == 1 and self.format is number and self.name in group.runs[0].metrics:
            return number(group.runs[0].last(self.name))  # which keeps a whole number whole
        has_spread = self.has_spread and not math.isnan(spread)
        return self.format(mean) + f" ± {float(f'{spread:.2g}'):g}" * has_spread


@dataclass(frozen=True)
class Target:
    """A `value` of a `score` to reach. With `is_default`, covey chose the value.

    With `is_of_some`, it left out runs that never improve when it did so.
    """

    score: str
    sign: int  # 1 if higher is better, and else -1
    value: float
    is_default: bool
    is_of_some: bool = False

    @property
    def in_words(self) -> str:
        return f"{titled(f'to_reach_{self.score}')} {self.value:g}"

    def round_in(self, run: RunReport) -> float:
        """The first round that reached it, or NaN."""
        least = self.sign * self.value - _TOLERANCE * abs(self.value)
        reached = np.flatnonzero(self.sign * np.array(run.values(self.score)) >= least)
        return float(reached[0] + 1) if reached.size else math.nan

    def bytes_in(self, run: RunReport) -> float:
        round = self.round_in(run)
        return math.nan if math.isnan(round) else bytes_so_far(run)[int(round) - 1]


def bytes_so_far(run: RunReport) -> list[float]:
    """After each round, all that has been sent in both directions."""
    sent = np.nansum([run.values("bytes_up"), run.values("bytes_down")], 0)
    return list(itertools.accumulate(sent.tolist()))


def checked_score(score: Any, metrics: Sequence[str]) -> str:
    if score not in metrics:
        raise mistake(f"no run has the score {score!r}", f"They have {first_of(metrics, 20)}.")
    return str(score)


def target_of(
    runs: Sequence[RunReport], metrics: Sequence[str], score: str | None, value: float | None
) -> Target | None:
    """By default, the first score that all runs have, at the best value that all of them reach.

    A run that never improves has no say in that, unless none does.
    """
    if score is None:
        shared = (m for m in metrics if all(m in run.metrics for run in runs) and direction_of(m))
        if (score := next(shared, None)) is None and value is None:
            return None
        if score is None:
            advice = f"Name one as well. The runs have {first_of(metrics, 20)}."
            raise mistake("cannot tell which score the target is for", advice)
    direction = str(score)[:4] if str(score).startswith(("min:", "max:")) else ""
    score = checked_score(str(score).removeprefix(direction), metrics)
    if not (direction := direction or direction_of(score)):
        advice = f'Name it as "max:{score}" or "min:{score}".'
        raise mistake(f"cannot tell whether a higher `{score}` is better", advice)
    sign = 1 if direction == "max:" else -1
    if value is not None:
        return Target(score, sign, value, is_default=False)
    curves = [sign * np.array(run.values(score)) for run in runs]
    curves = [each for each in curves if not np.isnan(each).all()]
    lowest = min(map(np.nanmax, curves))
    worst = min(map(np.nanmax, filter(_improves, curves)), default=lowest)
    digits = decimal.Context(3, decimal.ROUND_FLOOR).create_decimal(f"{worst:.7g}")
    return Target(score, sign, sign * float(digits) + 0.0, True, bool(worst > lowest))


def _improves(curve: Any) -> bool:
    """Whether it ever rises above its first value. One that is scored only at its end may have."""
    known = curve[~np.isnan(curve)]
    return bool(known.max() > known[0] or (len(known) == 1 and not np.isnan(curve[-1])))


def at_last_round(metric: str) -> Column:
    if metric == "epsilon":
        return Column(
            metric, "Epsilon", _epsilon, lambda x: reported.epsilon(x if x < math.inf else None)
        )
    return Column(metric, titled(metric), lambda run: _or_nan(run.last(metric)))


def at_best_round(runs: Sequence[RunReport], metrics: Sequence[str]) -> list[Column]:
    """The best validation round, and then its test and validation scores, if any run has one."""
    rounds = {id(run): _best_round(run) for run in runs}

    def value_of(name: str, run: RunReport) -> float:
        round = rounds[id(run)]
        if round and run.is_of_table and name.startswith("test_"):
            return _or_nan(run.last(name))  # since it ends by scoring the best round's trees
        return _or_nan(run.history[round - 1].get(name)) if round else math.nan

    def columns() -> Iterator[Column]:
        yield Column("best_round", "Round", functools.partial(value_of, "round"), in_rounds)
        for name in metrics:
            if name.startswith(("test_", "validation_")):
                yield Column(f"best_{name}", titled(name), functools.partial(value_of, name))

    return [each for each in columns() if not all(math.isnan(each.value_of(run)) for run in runs)]


def to_target(target: Target) -> list[Column]:
    return [
        Column("rounds_to_target", "Rounds", target.round_in, in_rounds, absent="never"),
        Column("bytes_to_target", "Bytes", target.bytes_in, size, has_spread=False),
    ]


def _total(name: str, title: str, format: Callable[[float], str]) -> Column:
    return Column(name, title, lambda run: run.total(name), format, has_spread=False)


COSTS = [
    Column("rounds", "Rounds", lambda run: len(run.history), in_rounds, has_spread=False),
    _total("bytes_up", "Sent by the clients", size),
    _total("bytes_down", "Sent to them", size),
    _total("seconds", "Time in rounds", duration),
    _total("left_out", "Left out", in_rounds),
]


def _best_round(run: RunReport) -> int:
    criterion = run.settings.best or ""
    return Best(run.history, criterion).round if criterion[4:].startswith("validation_") else 0


def _epsilon(run: RunReport) -> float:
    """With no noise it is infinite."""
    value = run.last("epsilon")
    return math.inf if value is None else _or_nan(value)


def _or_nan(value: Any) -> float:
    return float(value) if is_number(value) else math.nan
