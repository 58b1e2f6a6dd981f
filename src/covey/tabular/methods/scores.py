"""Scoring a table's model on the held-out rows, from sums that can be masked."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers
from covey.tabular.methods.method import Metrics
from covey.tabular.network import Network, Params
from covey.tabular.pool import Pool
from covey.tabular.preparation import Examples
from covey.tabular.sums import Steps, bits_for, collected, known, summed, together

_BINS = 2**13  # for the AUC: log-odds from -27 to 27, and 0.001 wide near 0


@dataclass(frozen=True)
class Scorer:
    """Scores models on `examples`, of which all sites have `count`. With none, it gives nothing."""

    pool: Pool
    network: Network
    examples: Examples
    count: int
    has_auc: bool
    by_site: bool

    def scores(self, shared: Params, alone: Params | None) -> Steps[Metrics]:
        """The scores of the shared model, and of each site's own on its own rows."""
        if not self.count:
            return {}
        models = {"": shared} | ({} if alone is None else {"alone_": alone})
        outputs = {prefix: self._outputs(params) for prefix, params in models.items()}
        sums = np.array([self._sums(*each) for each in outputs.values()])

        def pooled(totals: Any) -> Metrics:
            each = zip(models, map(self._named, totals), strict=True)
            return {
                f"test_{prefix}{name}": x for prefix, found in each for name, x in found.items()
            }

        metrics, area, by_site = yield from together(
            summed(sums, then=pooled),
            self._pooled_auc(*outputs[""]) if self.has_auc else known(None),
            collected(self._own(outputs, sums), dict) if self.by_site else known(None),
        )
        metrics = metrics | ({"test_auc": area} if self.network.classes == 2 else {})
        return dict(metrics | ({"by_client": by_site} if self.by_site else {}))

    def _outputs(self, params: Params) -> tuple[Numbers, NDArray[Any]]:
        blocks = [(self.network.apply(params, x), y) for x, y in self.examples]
        blocks = blocks or [(np.zeros((0, self.network.outputs)), np.zeros(0, np.int32))]
        outputs, labels = map(np.concatenate, zip(*blocks, strict=True))
        return outputs, labels

    def _sums(self, outputs: Numbers, y: NDArray[Any]) -> list[float]:
        """The rows and their loss, and then the right answers, or else the labels' two sums."""
        sums = [len(y), self.network.losses(outputs, y).sum()]
        if self.network.classes:
            return [*sums, float(np.count_nonzero(self.network.predicted(outputs) == y))]
        return [*sums, y.sum(), y @ y]

    @np.errstate(all="ignore")
    def _named(self, sums: Numbers) -> dict[str, float]:
        loss, *rest = sums[1:] / sums[0]
        if self.network.classes:
            return {"loss": float(loss), "accuracy": float(rest[0])}
        preparation, variance = self.network.preparation, rest[1] - rest[0] ** 2
        r2 = 1 - 2 * loss / variance if variance > 1e-12 * rest[1] else np.nan
        error = preparation.scales[preparation.label].spread * np.sqrt(2 * loss)
        return {"loss": float(loss), "r2": float(r2), "rmse": float(error)}

    def _pooled_auc(self, outputs: Numbers, y: NDArray[Any]) -> Steps[float]:
        places = np.nan_to_num(np.arcsinh(outputs[:, 0]) / 8 + 0.5) * _BINS
        cells = places.clip(0, _BINS - 1).astype(int) + _BINS * y
        counts = np.bincount(cells, minlength=2 * _BINS).reshape(2, -1)
        return summed(counts, bits=bits_for(self.count), then=_area)

    def _own(self, outputs: dict[str, Any], sums: Numbers) -> dict[str, float]:
        """This site's scores, with NaN for those that rest on too few of its rows."""
        found, least = dict[str, float](), self.pool.least
        for (prefix, (z, y)), own in zip(outputs.items(), sums, strict=True):
            scores = self._named(own)
            if self.network.classes == 2:
                different, cells = np.unique(z[:, 0], return_inverse=True)
                counts = np.array(
                    [np.bincount(cells[y == c], None, len(different)) for c in (0, 1)]
                )
                scores["auc"] = np.nan if is_small(counts.sum(1), least).any() else _area(counts)
            found |= {prefix + name: x for name, x in scores.items()}
        found["rows"] = len(self.examples)
        return dict.fromkeys(found, np.nan) if is_small(len(self.examples), least) else found


def _area(counts: Any) -> float:
    """The AUC from each class's counts of rising scores. Those in one cell count as tied."""
    negatives, positives = counts.astype(float)
    pairs = negatives.sum() * positives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pairs) if pairs else np.nan
