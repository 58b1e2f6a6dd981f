"""The coordinator's part in a Kaplan-Meier estimate: a group's curve from its counts by time."""

from typing import Any

import numpy as np
from msgspec import Struct
from scipy import special

from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers
from covey.tabular.findings import Curve, Point
from covey.tabular.methods.ordering import Histogram

_ROUNDING = 1e-9


class Draft(Struct):
    """A curve that still lacks the times which only sites can give.

    Those are the values of bins: of `bins` for its first points, and of two in `medians` for the
    median and each of its limits. `cuts` has, for all rows and for events, the times before which
    their counts are shown.
    """

    curve: Curve
    bins: list[int]
    medians: list[list[int]]
    cuts: tuple[list[float], list[float]]


def limits_of(survival: Any, error: Any, alpha: float = 0.05) -> Any:
    """A pointwise confidence interval, on the scale of log(-log(survival))."""
    with np.errstate(all="ignore"):
        reach = special.ndtri(1 - alpha / 2) * error / (survival * np.log(survival))
        return np.where(survival == 1, 1, survival ** np.exp([-reach, reach]))


class Estimate:
    """One group's curve. Its arrays have an entry before the first bin, and one after each."""

    def __init__(self, bins: Histogram, group: int, least: int) -> None:
        censored, events = bins.counts[:, 2 * group : 2 * group + 2].T
        self._bins, self._least = bins, least
        self._events, gone = (np.r_[0, each.cumsum()] for each in (events, censored + events))
        self._left = gone[-1] - gone
        at_risk = self._left[:-1].clip(1)
        self._survival = np.r_[1, np.cumprod(1 - events / at_risk)]
        greenwood = np.r_[0, (events / at_risk / (at_risk - events).clip(1)).cumsum()]
        self._error = self._survival * greenwood**0.5
        # In a bin with several times, each censoring may have come before the events.
        lowest = np.cumprod(1 - events / (at_risk - censored * ~bins.is_tied).clip(1))
        self._bound = float((self._survival[1:] - lowest).max())

    def whole(self, ticks: Numbers, has_steps: bool) -> Draft:
        """With a point at each tick, and with `has_steps` at each event and at the last time."""
        before, after = (self._bins.places(ticks, is_at) for is_at in (False, True))
        is_step = (np.diff(self._events) > 0) | ((self._left[:-1] > 0) & (self._left[1:] == 0))
        steps = np.flatnonzero(is_step & has_steps)
        points = [self._point(0.0, i, i + 1) for i in steps.tolist()]
        points += [self._point(*each) for each in zip(ticks.tolist(), before, after, strict=True)]
        return self._draft(points, steps.tolist(), ([], []))

    def spaced(self, ticks: Numbers, grid: Numbers, is_asked: bool) -> Draft:
        """With only what no few rows decide.

        If the ticks were asked for, the curve there comes before the numbers at risk. Otherwise
        those come first, and then any of `grid`.
        """
        events, left = _Spaced(self._events[-1], self._least), _Spaced(self._left[0], self._least)
        before, after = (
            dict(zip(grid.tolist(), self._bins.places(grid, x), strict=True)) for x in (False, True)
        )
        counted, shown = list[float](), list[float]()

        def show(times: Numbers) -> None:
            for time in times.tolist():
                count, is_new = self._events[after[time]], time in ticks
                is_new = is_new or count not in events.counts
                if is_new and self._left[before[time]] >= self._least and events.allows(count):
                    events.counts.append(count)
                    shown.append(time)

        show(ticks[: len(ticks) * is_asked])
        for time in ticks.tolist():
            at_risk, count = self._left[before[time]], self._events[before[time]]
            if left.allows(at_risk) and (not before[time] or events.allows(count)):
                left.counts.append(at_risk)
                events.counts.append(count)
                counted.append(time)
        cuts = counted, sorted([*counted, *np.nextafter(shown, np.inf).tolist()])
        if not is_asked:
            show(ticks)
            show(np.setdiff1d(grid, ticks))
        points = []
        for time in sorted({*ticks.tolist(), *shown}):
            points.append(point := self._point(time, before[time], after[time]))
            point.at_risk, point.events = point.at_risk if time in counted else None, None
            if time not in shown:
                point.survival = point.error = None
        return self._draft(points, [], cuts)

    def _point(self, time: float, before: int, after: int) -> Point:
        survival, error = float(self._survival[after]), float(self._error[after])
        is_known = bool(self._left[before]) or not survival
        curve = (survival, error) if is_known else (None, None)
        return Point(time, int(self._left[before]), int(self._events[after]), *curve)

    def _draft(self, points: list[Point], bins: list[int], cuts: Any) -> Draft:
        lines = self._survival, *limits_of(self._survival, self._error)
        reached = [bool((line < 0.5 + _ROUNDING).any()) for line in lines]
        curve = Curve(int(self._left[0]), int(self._events[-1]), points, [], reached, self._bound)
        return Draft(curve, bins, list(map(self._half, lines)), cuts)

    def _half(self, line: Numbers) -> list[int]:
        """Where a line reaches one half, and where it falls below. The median lies midway."""
        reached, below = (np.flatnonzero(line < 0.5 + x) for x in (_ROUNDING, -_ROUNDING))
        places = [*reached[:1], *(below if len(below) else reached)[:1]]
        is_inside = all(min(self._events[i], self._left[i]) >= self._least for i in places)
        return [int(place) - 1 for place in places] if is_inside else []


class _Spaced:
    """Running counts up to a `total`, no two of which may differ by a small count."""

    def __init__(self, total: int, least: int) -> None:
        self.counts, self._least = [0, total], least

    def allows(self, count: int) -> bool:
        return not is_small(abs(np.array(self.counts) - count), self._least).any()
