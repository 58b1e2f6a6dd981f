"""Kaplan-Meier curves as tables and as a figure."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from covey.plotting import Drawing, shown_figure
from covey.report.figures import Line, draw_curves
from covey.report.results import (
    Result,
    TestResult,
    condition_in_words,
    frame_of,
    on_bounds,
    p_value,
    table_of,
)
from covey.report.runs import listed
from covey.report.statistics import DASH, Table
from covey.tabular import findings
from covey.tabular.findings import Curve, Point
from covey.tabular.methods.curves import limits_of
from covey.tabular.methods.kaplan_meier import KaplanMeier
from covey.tabular.question import Question

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class SurvivalCurves(Result):
    """Kaplan-Meier curves by group. A number that is suppressed or not reached is None.

    Attributes:
        logrank: The log-rank test, with its `statistic`, `pvalue` and `df`. One group has none.
    """

    def __init__(self, question: Question, found: findings.Curves, notes: list[str]) -> None:
        assert isinstance(question.method, KaplanMeier)
        self._found, self._formula, test = found, question.method.formula, found.logrank
        self.logrank = TestResult.of(test) if test else None
        super().__init__(found.flow, [*notes, *(on_bounds("", test) if test else ())])

    @property
    def table(self) -> pd.DataFrame:
        """Each `group` and `time`, with the number `at_risk`, the `events` so far, the `survival`,
        its `error` by Greenwood's formula, and its 95% limits `lower` and `upper`.
        """
        heading = ["group", "time", "at_risk", "events", "survival", "error", "lower", "upper"]
        rows = [
            [name, x.time, x.at_risk, x.events, x.survival, x.error, *limits]
            for name, curve in self._found.groups.items()
            for x, limits in zip(curve.points, _limits(curve.points), strict=True)
        ]
        return frame_of(Table("", heading, rows))

    @property
    def medians(self) -> pd.DataFrame:
        """Each group's `rows` and `events`, and its `median` time from `lower` to `upper`."""
        rows = [[name, x.rows, x.events, *x.median] for name, x in self._found.groups.items()]
        return frame_of(Table("", ["group", "rows", "events", "median", "lower", "upper"], rows), 1)

    def plot(self) -> "Figure":
        """Returns the curves with their bands, above the numbers at risk."""
        return shown_figure(self._drawings()["curves"])

    @property
    def _test_in_words(self) -> str:
        p = p_value(self.logrank.pvalue) if self.logrank else ""
        return f"Log-rank p {p.replace('<', '< ') if '<' in p else '= ' + p}" * bool(p)

    def _at_ticks(self, curve: Curve) -> list[Point]:
        by_time = {point.time: point for point in curve.points}
        return [by_time[time] for time in self._found.ticks]

    def _headline(self) -> str:
        return f"Kaplan-Meier curves of {self._outcome}, on {self._rows_in_words}"

    @property
    def _outcome(self) -> str:
        return f"{self._formula.time} until {condition_in_words(self._found.event)}"

    def _opening(self) -> Iterator[str]:
        by = listed(each.plain_name for each in self._formula.variables)
        yield (
            f"This shows the share of rows that are still without the event as time passes"
            f"{', by ' * bool(by)}{by}. The time is {self._outcome}."
        )
        if test := self.logrank:
            if max(test.bounds or [test.pvalue]) < 0.05:
                yield "The groups differ by the log-rank test, which by itself shows no cause."
            else:
                yield "The log-rank test shows no clear difference, which does not rule one out."
        if not self._found.is_whole:
            yield "The curves are coarse, since they join only some times by straight lines."

    def _tables(self) -> Iterator[Table]:
        groups = self._found.groups
        rows: list[list[Any]] = [[n, x.rows, x.events, _median(x)] for n, x in groups.items()]
        heading = ["Group", "Rows", "Events", "Median (95% CI)"]
        yield Table(
            "table",
            heading,
            rows,
            "Events and median times",
            self._test_in_words + "." * bool(self.logrank),
        )
        rows = [
            [name, point.time, point.at_risk, _chance(point.survival, *_limits([point])[0])]
            for name, curve in groups.items()
            for point in self._at_ticks(curve)
        ]
        yield Table("at_times", ["Group", "Time", "At risk", "No event (95% CI)"], rows, "Survival")

    def _data(self) -> Iterator[Table]:
        yield table_of("curves", self.table)
        yield table_of("medians", self.medians)
        if self.logrank:
            yield Table("logrank", ["statistic", "pvalue", "df"], [self.logrank[:3]])

    def _drawings(self) -> dict[str, Drawing]:
        lines, found = {}, self._found
        for name, curve in found.groups.items():
            points = [
                Point(0, None, None, 1, 0),
                *(x for x in curve.points if x.survival is not None),
            ]
            low, high = np.array(_limits(points), float).T
            at_risk = [
                DASH if x.at_risk is None else f"{x.at_risk:,}" for x in self._at_ticks(curve)
            ]
            lines[name] = Line(
                [x.time for x in points], [x.survival for x in points], low, high, at_risk
            )
        by = [each.plain_name for each in self._formula.variables]
        about = {
            "axis": self._formula.time,
            "note": "\n".join(filter(None, [self._test_in_words, *by[: len(by) == 1]])),
            "has_steps": found.is_whole,
        }
        return {"curves": functools.partial(draw_curves, lines=lines, ticks=found.ticks, **about)}  # type: ignore[arg-type]

    def _methods(self) -> Iterator[str]:
        test = ", and were compared by the log-rank test" * bool(self.logrank)
        yield f"Kaplan-Meier curves have pointwise log-log intervals{test}."
        if not self._found.is_whole:
            yield "Figures join the exact estimates at some times by straight lines."


def _limits(points: list[Point]) -> list[list[float | None]]:
    limits = limits_of(*np.array([(x.survival, x.error) for x in points], float).T)
    return np.where(np.isnan(limits), np.array(None), limits).T.tolist()  # type: ignore[no-any-return]


def _median(curve: Curve) -> str:
    median, low, high = (
        "not reached"
        if not is_reached
        else DASH
        if time is None
        else f"{time:,.0f}"
        if time >= 1000
        else f"{time:.3g}"
        for time, is_reached in zip(curve.median, curve.reached, strict=True)
    )
    return median if median == low == high else f"{median} ({low} to {high})"


def _chance(survival: float | None, low: float | None, high: float | None) -> str:
    limits = "" if low is None else f" ({low:.1%} to {high:.1%})"
    return DASH if survival is None else f"{survival:.1%}{limits}"
