"""All that a paper reports of a model's predictions, from masked sums and under the rules.

The coordinator gets each class's rows in fine cells of the log-odds. The analyst gets curves only
at edges that do not depend on any one row's label.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from scipy import special

from covey.tabular.audit import Partition
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers
from covey.tabular.findings import CalibrationGroup, Estimate, Scores, Segment
from covey.tabular.methods import estimates
from covey.tabular.methods.scores import BINS, Scorable, bins_of, log_odds_at
from covey.tabular.network import Network
from covey.tabular.pool import Pool
from covey.tabular.selection import Selected
from covey.tabular.sums import Integers, Steps, bits_for, collected, known, summed, together

MOST_LOSS = 2.0**14  # of a row, so that the sums of a model that has diverged still fit
MOST_CLASSES = 32  # that each get an AUC
_SEGMENTS, _SEGMENTS_WITH_RULES, _GROUPS = 200, 40, 10
_CLASSES = "classes"
Estimates = dict[str, Estimate]


@dataclass
class Validation:
    """Scores `outputs` for `rows`, whose labels are `y`. `threshold` is a probability."""

    pool: Pool
    network: Network
    rows: Selected
    outputs: Numbers
    y: NDArray[Any]
    allowed: Scorable
    threshold: float
    notes: list[str] = field(default_factory=list)

    def scores(self, of: str) -> Steps[Scores]:
        """`of` says in words which rows these are."""
        classes, preparation = self.network.classes, self.network.preparation
        found = Scores(of, preparation.label, preparation.class_names, len(self.pool.sites))
        found.rows, found.least, found.notes = self.allowed.count, self.pool.least, self.notes
        further: Steps[Estimates] = known({})
        if self.allowed.has_classes and classes <= MOST_CLASSES:
            further = self._of_two(found) if classes == 2 else self._of_each_class()
        (sums,), more, by_site = yield from together(
            summed(self._sums),
            further,
            collected(self._own(), dict) if self.allowed.by_site else known({}),
        )
        found.estimates = more | self._from_sums(sums)
        counts = {site: own.pop(_CLASSES) for site, own in by_site.items() if _CLASSES in own}
        found.classes_by_site = msgspec.convert(counts, dict[str, list[int]])
        found.by_site = msgspec.convert(by_site, dict[str, Estimates])
        return found

    @functools.cached_property
    def _sums(self) -> Numbers:
        network, outputs, y = self.network, self.outputs, self.y
        if not network.classes:
            return estimates.error_sums(outputs[:, 0], y)
        losses, squares = network.losses(outputs, y), np.square(network.slopes(outputs, y)).sum(1)
        losses = np.minimum(losses, MOST_LOSS)
        right = np.count_nonzero(network.predicted(outputs) == y)
        moments = losses.sum(), losses @ losses, squares.sum(), squares @ squares
        return np.array([len(y), right, *moments])

    def _from_sums(self, sums: Numbers) -> Estimates:
        rows, preparation = sums[0], self.network.preparation
        if not self.network.classes:
            return estimates.of_errors(sums, preparation.scales[preparation.label].spread)
        return {
            "brier": estimates.mean(rows, sums[4], sums[5], 2),
            "accuracy": estimates.share(sums[1], rows),
            "loss": estimates.mean(rows, *sums[2:4]),
        }

    def _own(self) -> Any:
        """This site's scores, without those that rest on too few of its rows."""
        if not (self.allowed.by_site and len(self.y)) or self.allowed.is_hidden:
            return {}
        found: Estimates = {"rows": Estimate(len(self.y))}
        if self.network.classes == 2:
            z, cells = np.unique(self.outputs[:, 0], return_inverse=True)
            counts = np.array([np.bincount(cells[self.y == c], None, len(z)) for c in (0, 1)])
            if counts.any(1).all():
                line = estimates.recalibration_line(z, counts)
                sums = estimates.recalibration_sums(z, counts.sum(0), counts[1], line)
                found |= {"auc": msgspec.structs.replace(estimates.auc(counts), error=0)}
                found |= estimates.calibration(line, sums)
        own = msgspec.to_builtins(found | self._from_sums(self._sums))
        if self.network.classes:  # none of which is small, or the site would be hidden
            own[_CLASSES] = np.bincount(self.y, minlength=self.network.classes).tolist()
        return own

    def _of_each_class(self) -> Steps[Estimates]:
        """Each class's AUC against all others, and their mean."""
        chances = self.network.expected(self.outputs).clip(1e-15, 1 - 1e-15)
        cells = bins_of(np.log(chances) - np.log1p(-chances)).T
        own = [_counts(x, self.y == c, BINS) for c, x in enumerate(cells)]

        def areas(*totals: Integers) -> Any:
            return msgspec.to_builtins(list(map(estimates.auc, totals)))

        told = yield from summed(*own, bits=bits_for(self.allowed.count), then=areas)
        found, classes = msgspec.convert(told, list[Estimate]), self.network.preparation.classes
        values = [(x.value, x.error) for x in found if x.value is not None]
        value, error = np.mean(values, 0).tolist() if values else (None, 0)
        each = {f"auc of {name}": x for name, x in zip(classes, found, strict=True)}
        return {"auc": Estimate(value, error=error)} | each

    def _of_two(self, found: Scores) -> Steps[Estimates]:
        """The AUC, the calibration and the scores at the threshold. Fills in the curves."""
        z, cut = self.outputs[:, 0], np.log(self.threshold) - np.log1p(-self.threshold)
        cells, at = bins_of(z) + (z >= cut), int(bins_of(cut)) + 1  # the threshold splits its bin
        lows = np.insert(log_odds_at(np.arange(BINS)), at, cut)

        def told(counts: Integers) -> Any:
            (filled,) = np.nonzero(counts.any(0))
            middles = (lows + np.append(lows[1:], lows[-1]))[filled] / 2
            areas = estimates.auc(counts), estimates.average_precision(counts)
            edges = _edges(counts, at, self.pool.least)
            line = estimates.recalibration_line(middles, counts[:, filled])
            return msgspec.to_builtins(areas), line, edges, np.add.reduceat(counts, [0, *edges], 1)

        own = _counts(cells, self.y, BINS + 1)
        areas, line, edges, counts = yield from summed(
            own, bits=bits_for(self.allowed.count), then=told
        )
        shown = yield from self._audited(cells, edges, at)
        counts = np.add.reduceat(counts, [0, *(edges.index(x) + 1 for x in shown or ())], 1)
        firsts = _groups(counts.sum(0))
        groups = np.searchsorted(np.array([0, *(shown or ())])[firsts[1:]], cells, "right")
        chances = np.bincount(groups, special.expit(z), len(firsts)) * 1.0
        sums, chances = yield from summed(estimates.recalibration_sums(z, 1, self.y, line), chances)
        more = dict(zip(["auc", "average_precision"], msgspec.convert(areas, list[Estimate])))  # noqa: B905
        more |= estimates.calibration(line, sums)
        if shown is None:
            return more
        thresholds = [
            0,
            *(self.threshold if x == at else special.expit(lows[x]) for x in shown),
        ]
        found.segments = list(map(Segment, map(float, thresholds), *counts.tolist()))
        found.calibration = [*_calibration(np.add.reduceat(counts, firsts, 1), chances)]
        if at in shown:
            below, above = (x.sum(1) for x in np.split(counts, [shown.index(at) + 1], 1))
            found.threshold, more = self.threshold, more | estimates.at_threshold(below, above)
        return more

    def _audited(self, cells: Integers, edges: list[int], at: int) -> Steps[list[int] | None]:
        """The edges that may be shown beside earlier results, or None if no count may be.

        The threshold's edge, `at`, is the last to go.
        """
        pool, label = self.pool, self.network.preparation.label
        if not pool.has_rules:
            return edges
        about = (
            f"the classes of `{label}` by their prediction",
            self.rows.selection.sources([label]),
        )

        def hidden(edges: list[int], is_trial: bool = False) -> Steps[Any]:
            """Which segments have a hidden count. If none has, the table is to be released."""
            places, size = np.searchsorted(edges, cells, "right") * 2 + self.y, 2 * len(edges) + 2
            table = Partition("table", *about, self.rows.labelled(places, size), size)
            yield from pool.check([rows := pool.set_of(self.rows, "the scored rows"), table])
            pool.audit.withdraw([rows, table] if is_trial or table.hidden.any() else [rows])
            return table.hidden.reshape(-1, 2).any(1)

        left = edges
        if at in edges and (yield from hidden([at], is_trial=True)).any():
            left = [edge for edge in edges if edge != at]
        while (hides := (yield from hidden(left))).any() and left:
            left = _merged(left, hides, at)
        if hides.any():
            self.notes.append(f"the curves are suppressed, since they would tell of {pool.few}")
            return None
        if at not in left:
            self.notes.append(
                f"the scores at the threshold {self.threshold:g} are suppressed, since alone or "
                f"with an earlier result they would tell of {pool.few}. Read those at a point of "
                "the ROC curve, or choose another `threshold`."
            )
        yield from pool.settle()
        return left


def _counts(cells: Integers, y: NDArray[Any], size: int) -> Integers:
    return np.bincount(cells + size * y.astype(int), minlength=2 * size).reshape(2, -1)


def _edges(counts: Integers, at: int, least: int) -> list[int]:
    """The cells at which segments begin, with `at` unless it would leave a small count.

    They are chosen among quantiles. An edge right after a class's fifth row would give its label.
    """
    below, total = np.pad(counts.cumsum(1), ((0, 0), (1, 0))).T, int(counts.sum())
    pieces = min(total // (2 * least), _SEGMENTS_WITH_RULES) if least > 1 else _SEGMENTS
    ranks = np.arange(1, pieces) * total / max(pieces, 1)
    quantiles = np.unique(np.searchsorted(below.sum(1), ranks)).tolist()

    def can_part(start: int, edge: int, end: int) -> bool:
        sides = np.array([below[edge] - below[start], below[end] - below[edge]])
        return not is_small(sides, least).any() and bool(sides.any(1).all() or edge == at)

    ends = [0, *[at] * can_part(0, at, len(below) - 1), len(below) - 1]
    edges = [0]
    for end in ends[1:]:
        for edge in quantiles:
            if edges[-1] < edge < end and edge != at and can_part(edges[-1], edge, end):
                edges.append(edge)
        edges.append(end)
    return edges[1:-1]


def _merged(edges: list[int], hides: Any, at: int) -> list[int]:
    """Without the edges beside a hidden segment, or else with only `at`, or else with none."""
    beside = {edge for edge, a, b in zip(edges, hides, hides[1:], strict=False) if a or b} - {at}
    if beside:
        return [edge for edge in edges if edge not in beside]
    return [at] if len(edges) > 1 else []


def _groups(sizes: Integers) -> NDArray[np.int64]:
    """The first segment of each group in a calibration curve. They are about tenths of the rows."""
    tenths = ((sizes.cumsum() - sizes / 2) * _GROUPS // sizes.sum()).clip(0, _GROUPS - 1)
    return np.flatnonzero(np.diff(tenths, prepend=-1))


def _calibration(counts: Integers, chances: Numbers) -> Iterator[CalibrationGroup]:
    for rows, events, total in zip(
        counts.sum(0).tolist(), counts[1].tolist(), chances, strict=True
    ):
        if rows:
            yield CalibrationGroup(rows, float(total / rows), estimates.share(events, rows))
