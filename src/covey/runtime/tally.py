"""From parties' totals to scores. This needs no model, so a coordinator can do it."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from covey.ir.trees import Array


@dataclass(frozen=True)
class Tally:
    """Totals have a field for `loss`, `rows`, any built-in `scores` and the user's `own`."""

    scores: list[str]
    own: list[str]

    @property
    def names(self) -> list[str]:
        return ["loss", *self.scores, *self.own]

    def of_party(self, totals: Any) -> dict[str, float]:
        """The scores of one party that has rows."""
        return self._finished(totals) | {name: float(totals[name][0]) for name in self.own}

    def pooled(self, parties: list[Any]) -> dict[str, float]:
        """The scores of all rows together. A metric that gives one number a party has none."""
        scores = self._finished(jax.tree.map(lambda *parts: np.sum(parts, 0), *parties))
        for name in self.own:
            means, counts = np.array([party[name] for party in parties]).T
            scores[name] = float(np.average(means, weights=counts)) if counts.all() else np.nan
        return scores

    def _finished(self, totals: Any) -> dict[str, float]:
        return {
            name: float((_r2 if name == "r2" else _ratio)(*map(np.asarray, totals[name])))
            for name in ("loss", *self.scores)
        }


def _ratio(total: Array, count: Array) -> Array:
    return total / count if count else np.nan


def _r2(error: Array, squares: Array, sums: Array, rows: Array) -> Array:
    spread = squares - np.square(sums).sum() / rows
    return 1 - error / spread if spread > 1e-12 * squares else np.nan
