"""Kaplan-Meier curves by group, with their medians and the log-rank test.

The coordinator works them out from counts in the order of the times. Under the disclosure rules,
a curve is shown only at round times that have enough events between them.
"""

import math
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
import numpy as np
from msgspec import Meta

from covey.errors import CoveyError
from covey.tabular.audit import Partition
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers
from covey.tabular.findings import Curve, Curves, Test
from covey.tabular.formulas.terms import Formula
from covey.tabular.methods.cases import Cases, complete_cases
from covey.tabular.methods.curves import Draft, Estimate
from covey.tabular.methods.flow import FLOW, flow_of
from covey.tabular.methods.groups import groups_of, require_groups
from covey.tabular.methods.method import Answer, Found, Method
from covey.tabular.methods.ordering import Histogram
from covey.tabular.methods.quantiles import at_ranks
from covey.tabular.methods.rank_tests import log_rank_test
from covey.tabular.pool import Pool
from covey.tabular.selection import Selection
from covey.tabular.spec import Positive
from covey.tabular.sums import Integers, Steps, together

MAX_TIMES = 200
_TICKS, _POINTS = 7, 250  # at most, on a curve's axis and under the rules on the curve
_COUNTS = 2**17  # in one exchange


class KaplanMeier(Method, frozen=True, tag="kaplan_meier"):
    about = (
        "survival curves by group, with their medians and the log-rank test, for which the "
        "coordinator sees the pooled counts at each time"
    )
    formula: Formula
    times: Annotated[list[Annotated[float, Meta(ge=0, le=1e12)]], Meta(max_length=MAX_TIMES)] = []
    until: Positive | None = None

    def __post_init__(self) -> None:
        if not self.formula.time or self.formula.strata:
            raise ValueError("the formula does not suit `kaplan_meier`")
        if self.times and self.until:
            raise ValueError("give either `times` or `until`")

    @property
    def by_site(self) -> bool:
        return self.formula.has_site

    def in_words(self, selection: Selection) -> Iterator[str]:
        groups = " and ".join(each.name for each in self.formula.variables)
        yield (
            f"a survival curve of {self.formula.time} until {self.formula.outcome}, with its median"
            + f", in each group of {groups}, and the log-rank test" * bool(groups)
        )
        yield "for the coordinator only, the counts of events and censorings at each time"
        yield FLOW

    def prepare(self, pool: Pool) -> Steps[Answer]:
        formula = self.formula
        if pool.has_rules and not pool.is_pooled:
            raise CoveyError(
                "survival curves need the sites' times. Ask three sites or more, masked."
            )
        cases = yield from complete_cases(pool, formula.columns, by_site=self.by_site)
        times, (events, event) = cases.times(formula.time or ""), cases.events(formula.outcome)
        groups, _ = yield from together(groups_of(cases, formula.variables), cases.refuse_faults())
        flow, *_ = yield from together(
            flow_of(cases), *(pool.check([each]) for each in groups.sets)
        )
        require_groups(cases, groups)
        yield from pool.settle()
        ticks, grid = yield from self._grid(cases)
        size = 2 * len(groups.names)
        bins = Histogram(times, groups.places * 2 + (events > 0), size)
        told, places, *edges = yield from bins.search(
            _COUNTS // (size + 2),
            lambda: self._drafted(pool, bins, ticks, grid),
            grid,
            lambda counts: counts[:, 1::2].any(1),
        )
        drafts, logrank = msgspec.json.decode(told, type=tuple[list[Draft], Test | None])
        if not any(each.curve.events for each in drafts):
            raise CoveyError(f"no row has {event}, so there is no curve")
        if pool.has_rules:
            yield from self._check(cases, times, groups.places, events > 0, drafts)
        values = dict(zip(places.tolist(), (yield from bins.values(*edges)).tolist(), strict=True))
        curves = [self._finished(each, values) for each in drafts]
        pool.notes += _notes(pool, curves, logrank, len(curves) > 1)
        named, is_whole = (
            dict(zip(groups.names, curves, strict=True)),
            not (pool.has_rules or self.times),
        )
        found = Curves(flow, event, named, ticks.tolist(), is_whole, logrank)
        return Found({"statistics": msgspec.to_builtins(found)})

    def _grid(self, cases: Cases) -> Steps[tuple[Numbers, Numbers]]:
        """The times of the numbers at risk, and all those that a point may have under the rules."""
        if self.times:
            return np.unique(self.times), np.unique(self.times)
        if not (end := self.until):
            last = cases.count - max(cases.pool.least, 1)
            (end,) = yield from at_ranks(cases.rows, self.formula.time or "", cases.count, [last])
        ticks = _round_times(end, _TICKS)
        return ticks, np.union1d(ticks, _round_times(end, _POINTS))

    def _drafted(self, pool: Pool, bins: Histogram, ticks: Numbers, grid: Numbers) -> list[Any]:
        """The curves and the test, and the bins whose times they need."""
        events, is_asked = bins.counts[:, 1::2], bool(self.times)
        estimates = [Estimate(bins, group, pool.least) for group in range(events.shape[1])]
        drafts = [
            each.spaced(ticks, grid, is_asked)
            if pool.has_rules
            else each.whole(ticks, not is_asked)
            for each in estimates
        ]
        test = log_rank_test(events, events + bins.counts[:, ::2], bins.is_tied)
        test = None if is_small(events.sum(0), pool.least).any() else test
        wanted = {place for each in drafts for part in (each.bins, *each.medians) for place in part}
        places = np.array(sorted(wanted), np.int64)
        return [msgspec.json.encode((drafts, test)), places, bins.lows[places], bins.highs[places]]

    def _check(
        self, cases: Cases, times: Numbers, groups: Integers, has_event: Any, drafts: list[Draft]
    ) -> Steps[None]:
        """The rows and the events between the ticks are tables, which must suit other results."""
        sources = cases.rows.selection.sources(self.formula.columns)
        tables, starts = [], []
        for side, is_counted in enumerate([np.ones(len(times), bool), has_event]):
            cuts, cells = [draft.cuts[side] for draft in drafts], np.zeros(len(times), np.int64)
            starts.append(np.cumsum([0, *(len(each) + 1 for each in cuts)]))
            for group, each in enumerate(cuts):
                rows = groups == group
                cells[rows] = starts[side][group] + np.searchsorted(each, times[rows], "right")
            size = int(starts[side][-1])
            labels = cases.rows.labelled(cells, size).copy()
            labels[np.flatnonzero(cases.rows.kept)[~is_counted]] = 0
            tables.append(Partition("table", "the survival curves", sources, labels, size))
        # Each is checked by itself, since their own differences are only counts of censorings.
        events = Partition(
            "table", "the count of events", sources, (tables[1].labels > 0).view(np.uint8)
        )
        yield from together(
            cases.pool.check([cases.set, tables[0]]), cases.pool.check([events, tables[1]])
        )
        yield from cases.pool.settle()
        for group, draft in enumerate(drafts):
            hidden = [
                x.hidden[at[group] : at[group + 1]] for x, at in zip(tables, starts, strict=True)
            ]
            # A count up to some time is shown only if no cell before that is hidden.
            ends = [
                min(np.array([*cuts, np.inf])[x], default=np.inf)
                for cuts, x in zip(draft.cuts, hidden, strict=True)
            ]
            curve = draft.curve
            if hidden[1].any() or is_small(curve.rows - (curve.events or 0), cases.pool.least):
                curve.events = None
            for point in curve.points:
                if point.time >= ends[0] and point.at_risk != curve.rows:
                    point.at_risk = None
                if self.times and np.nextafter(point.time, np.inf) >= ends[1]:
                    point.survival = point.error = None

    def _finished(self, draft: Draft, values: dict[int, float]) -> Curve:
        curve = draft.curve
        curve.median = [(values[x[0]] + values[x[1]]) / 2 if x else None for x in draft.medians]
        for point, place in zip(curve.points, draft.bins, strict=False):
            point.time = values[place]
        by_time = {x.time: x for x in curve.points if x.time <= (self.until or math.inf)}
        curve.points = [by_time[time] for time in sorted(by_time)]
        return curve


def _round_times(end: float, most: int) -> Numbers:
    """From 0 to `end`, in at most `most` steps of a round size."""
    unit = 10.0 ** math.floor(math.log10((end or 1) / most))
    sizes = (1, 2, 3, 5, 10) if most == _TICKS else (1, 2, 5, 10)
    step = next(unit * size for size in sizes if unit * size * most >= end)
    return np.array([float(f"{i * step:.12g}") for i in range(int(end / step + 1e-9) + 1)])


def _notes(
    pool: Pool, curves: list[Curve], logrank: Test | None, has_groups: bool
) -> Iterator[str]:
    if pool.has_rules:
        yield (
            f"a curve or a number at risk is left out where it would differ by {pool.few} from the "
            "one before, or from an earlier result. Times further apart show more."
        )
    if has_groups and not logrank:
        few = f", or one has {pool.few} with an event" * pool.has_rules
        yield f"there is no log-rank test, since the groups share no time at risk{few}"
    if bound := max(each.bound for each in curves):
        yield f"not all times could be put in order, so a curve may be up to {bound:.2g} too high"
