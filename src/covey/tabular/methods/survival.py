"""A Kaplan-Meier curve, from counts of events and censorings on a grid of times."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular import spec
from covey.tabular.audit import Partition
from covey.tabular.cells import MISSING
from covey.tabular.disclosure import is_small
from covey.tabular.pool import Pool
from covey.tabular.selection import Selected
from covey.tabular.summary import Survival
from covey.tabular.sums import Steps, summed

_FINE = 4096  # steps, of which the question's times are some


def which_event(column: str) -> str:
    return (
        f"`{column}` has values other than 0 and 1. In `survival`, say which value is the event, "
        'as positive = 2 or positive = "yes".'
    )


@dataclass(frozen=True)
class Curve:
    """The curve that `wish` asks for, computed in `parts` steps between two of its times."""

    wish: spec.SurvivalEntry
    parts: int

    @property
    def size(self) -> int:
        """The number of cells for one outcome. The last has the rows beyond the grid."""
        return self.wish.steps * self.parts + 2

    def cells(self, rows: Selected) -> NDArray[np.int64]:
        """Each row's cell: censored ones, then events, and then odd, negative and missing ones."""
        wish, times = self.wish, rows.numbers(self.wish.time)
        if positive := spec.texts(wish.positive):
            codes = rows.coded(wish.event).among(positive)
            events = np.where(codes == MISSING, np.nan, codes >= 0)
        else:
            events = rows.numbers(wish.event)
        cells = np.searchsorted(self._times(self.parts), times) + self.size * (events == 1)
        faults = np.isnan(times) | np.isnan(events), times < 0, (events != 0) & (events != 1)
        return np.asarray(np.select(faults, 2 * self.size + np.array([2, 1, 0]), cells))

    def counts(self, cells: NDArray[np.int64]) -> NDArray[np.int64]:
        return np.bincount(cells, minlength=2 * self.size + 3)[:-1]

    def estimate(self, counts: NDArray[Any], slack: float = 0) -> dict[str, Any]:
        """The curve's fields. Faults of up to `slack` rows are taken for noise."""
        if counts[-2] > slack:
            raise CoveyError(which_event(self.wish.event))
        if counts[-1] > slack:
            advice = "Correct them, or list their values under `missing`."
            raise CoveyError(f"some rows have a `{self.wish.time}` below 0. {advice}")
        both = counts[:-2].reshape(2, -1)
        at_risk, (censored, events) = (
            np.maximum(both.sum(0)[::-1].cumsum()[::-1], 0)[:-1],
            both[:, :-1],
        )
        hazard = np.divide(events, at_risk, out=np.zeros(len(events)), where=at_risk > 0)
        # Noisy counts may be negative. Let those errors cancel before making the curve monotone.
        survival = np.minimum.accumulate(np.cumprod(1 - hazard.clip(-1, 1)).clip(0, 1))
        left = at_risk - events
        greenwood = np.divide(hazard, left, out=np.zeros(len(left)), where=left > 0).cumsum()
        error = survival * greenwood.clip(0) ** 0.5
        curve = {"survival": survival, "error": error, "at_risk": at_risk}
        starts = np.r_[0, 1 : len(survival) : self.parts]
        sums = {"events": events, "censored": censored}
        return {name: x[:: self.parts] for name, x in curve.items()} | {
            name: np.add.reduceat(x, starts) for name, x in sums.items()
        }

    def summary(self, fields: dict[str, Any], shown: dict[str, Any]) -> Survival:
        lists = {
            n: np.where(shown.get(n, True), x, np.array(None)).tolist() for n, x in fields.items()
        }
        return Survival(self._times(1), hidden=lists["survival"].count(None), **lists)

    def _times(self, parts: int) -> list[float]:
        steps = range(self.wish.steps * parts + 1)
        return [float(f"{step * self.wish.every / parts:.12g}") for step in steps]


def survival(pool: Pool, rows: Partition, wish: spec.SurvivalEntry) -> Steps[Survival | None]:
    """The exact curve, shown where enough events lie between one point and the next."""
    curve, least, selected = Curve(wish, -(-_FINE // wish.steps)), pool.least, pool.rows
    if pool.has_rules and not pool.is_pooled:
        pool.notes.append("the survival curve is suppressed. Ask three sites or more, masked.")
        return None
    cells, sources = curve.cells(selected), selected.selection.sources([wish.time, wish.event])
    (counts,) = yield from summed(curve.counts(cells))
    fields, (all_censored, all_events) = curve.estimate(counts), counts[:-2].reshape(2, -1)
    if wish.positive and not all_events.any():
        what = f"no row's `{wish.event}` is {spec.texts(wish.positive)}"
        raise CoveyError(f"{what}. In `survival`, give the event's value as `positive`.")
    if not pool.has_rules:
        return curve.summary(fields, {})
    events, censored = fields["events"].cumsum(), fields["censored"].cumsum()
    is_point = _spaced(events, all_events.sum(), np.ones(len(events), bool), least)
    is_counted = _spaced(censored, all_censored.sum(), is_point, least)

    # The counts between two such points make a table, which must suit the other results too.
    ends = np.flatnonzero(is_counted) * curve.parts
    size = 2 * (len(ends) + 1) + 1
    spans = np.searchsorted(ends, cells % curve.size) * 2 + cells // curve.size
    spans[cells >= 2 * curve.size] = size - 1
    table = Partition("table", "the survival curve", sources, selected.labelled(spans, size), size)
    has = (selected.labelled(spans == size - 1, 2) == 1).view(np.uint8)
    yield from pool.check([rows, table, values := Partition("values", table.name, sources, has)])
    yield from pool.settle()
    is_point &= values.is_shown
    is_counted &= values.is_shown and not table.hidden.any()
    if not is_point.all():
        pool.notes.append(
            f"the survival curve is shown only where {least} events or more lie between its points"
        )
    is_still = (all_events + all_censored)[:-1][:: curve.parts] == 0
    is_span = is_counted & np.r_[True, is_counted[:-1]]
    shown = {"survival": is_point, "error": is_point, "at_risk": is_counted & is_still}
    return curve.summary(fields, shown | {"events": is_span, "censored": is_span})


def _spaced(running: Any, total: int, allowed: Any, least: int) -> NDArray[np.bool]:
    """The `allowed` places at which a running count has no small step since the last, or left."""
    is_shown, last = np.zeros(len(running), bool), 0
    for i in np.flatnonzero(allowed & ~is_small(total - running, least)):
        if not is_small(running[i] - last, least):
            is_shown[i], last = True, running[i]
    return is_shown
