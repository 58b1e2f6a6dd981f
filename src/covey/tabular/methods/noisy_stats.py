"""A table's statistics under differential privacy. Each site adds its own noise to every sum."""

import math
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from covey.errors import CoveyError
from covey.tabular import spec, summary
from covey.tabular.methods import bins
from covey.tabular.methods.method import Answer, Metrics, State
from covey.tabular.methods.survival import Curve
from covey.tabular.pool import Pool
from covey.tabular.preparation import require_limits
from covey.tabular.selection import has_value
from covey.tabular.sums import Steps, summed


@dataclass
class NoisyStats(Answer):
    """One release of all the counts and sums. Nothing about them is chosen from the rows."""

    pool: Pool
    wishes: spec.Stats

    def __post_init__(self) -> None:
        require_limits(self.pool.rows.selection.kinds)
        if self.wishes.quantiles or self.wishes.correlations or self.wishes.distinct:
            raise CoveyError("with an `epsilon`, [stats] can have only `bins` and `survival`")

    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]:
        pool, wishes, kinds = self.pool, self.wishes, self.pool.rows.selection.kinds
        ranges = {name: column.range for name, column in kinds.items() if column.range}
        edges = {name: bins.edges(*ends, wishes.bins or 1) for name, ends in ranges.items()}
        curve = wishes.survival and Curve(wishes.survival, 1)  # since noise adds up over steps
        # Each group has arrays by name, and the most by which one row moves one of them.
        groups: list[tuple[dict[str, Any], float]] = [
            ({"": [len(pool.rows)]}, 1),
            ({name: self._moments(name, *ends) for name, ends in ranges.items()}, math.sqrt(3)),
            ({name: self._counts(name) for name in kinds if name not in ranges}, 1),
            ({n: self._binned(n, edges[n], ranges[n]) for n in ranges if wishes.bins}, 1),
            ({"": curve.counts(curve.cells(pool.rows))} if curve else {}, 1),
        ]
        parts = [(np.concatenate([*x.values()]), reach * len(x) ** 0.5) for x, reach in groups if x]
        totals = iter(np.concatenate((yield from summed(*pool.noised(parts)))))
        rows, moments, counts, binned, outcomes = (
            {name: np.fromiter(totals, float, len(own)) for name, own in arrays.items()}
            for arrays, _ in groups
        )
        found = summary.Summary(len(pool.sites), _whole(rows[""])[0], {})
        for name, column in kinds.items():
            if name in ranges:
                found.columns[name] = numbers = _numbers(moments[name], *ranges[name])
                if name in binned:
                    numbers.histogram = bins.histogram(edges[name], _whole(binned[name]), 0)
                continue
            *cells, other, missing = _whole(counts[name])
            known = max(round(counts[name][:-1].sum()), 0), missing, 0
            by_name = dict[str, int | None](zip(column.categories or (), cells, strict=True))
            found.columns[name] = (
                summary.Categories(*known, by_name, other) if cells else summary.Texts(*known)
            )
        if curve and pool.rules.noise:
            slack = 6 * pool.rules.noise.multiplier * math.sqrt(len(parts) * len(pool.sites))
            found.survival = curve.summary(curve.estimate(outcomes[""], slack), {})
        return state, {"statistics": msgspec.to_builtins(found)}

    def _moments(self, name: str, low: float, high: float) -> Any:
        u = np.clip((2 * self.pool.rows.filled(name) - low - high) / (high - low), -1, 1)
        return [len(u), len(self.pool.rows) - len(u), u.sum(), (2 * u * u - 1).sum()]

    def _counts(self, name: str) -> Any:
        """The rows in each category, then with another value, and then with none."""
        rows = self.pool.rows
        if listed := rows.selection.kinds[name].categories:
            cells = rows.coded(name).among(listed) % (len(listed) + 2)
            return np.bincount(cells, minlength=len(listed) + 2)
        return np.bincount(~has_value(rows.numbers(name)), minlength=2)

    def _binned(self, name: str, edges: Any, ends: tuple[float, float]) -> Any:
        cells = bins.cells(self.pool.rows.filled(name).clip(*ends), edges)
        return np.bincount(cells, minlength=len(edges) + 1)


def _numbers(totals: Any, low: float, high: float) -> summary.Numbers:
    (count, missing, first, second), half = totals.tolist(), (high - low) / 2
    counts = max(round(count), 0), max(round(missing), 0), 0
    if count < 2:
        return summary.Numbers(*counts, None, None, None)
    mean = min(max(first / count, -1), 1)
    variance = min(max((second / count + 1) / 2 - mean**2, 0), 1) * count / (count - 1) * half**2
    return summary.Numbers(*counts, low + half * (1 + mean), variance, math.sqrt(variance))


def _whole(counts: Any) -> list[int]:
    """Counts as whole numbers of at least 0, since noise makes them fractional or negative."""
    return [max(round(count), 0) for count in counts.tolist()]
