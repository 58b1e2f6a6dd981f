"""A model's scores under differential privacy. Each site adds its own noise to a few sums.

Together the releases cost as much as one with the question's multiplier times `factor`.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.expressions import Numbers
from covey.tabular.findings import Estimate, Scores
from covey.tabular.network import Network
from covey.tabular.pool import Pool
from covey.tabular.sums import Steps, summed

_GRID = np.arange(-8, 8.25, 0.5)  # of log-odds, on which the quantiles are found
_FOR_QUANTILES = 0.1  # of the cost, which grows with the inverse square of a multiplier
_OF_BRIER = 0.4  # the weight of a row's squared error, beside its 1 in a count
_DRAWS, _MOST_BINS = 2000, 64
_RANGES = {"rmse": (0, math.inf), "mae": (0, math.inf), "r2": (-math.inf, 1)}
_NOTE = (
    "these scores have noise. With a chance of 95% or more, each lies within its error of the "
    "exact score of the same rows. The intervals leave out how other rows would score."
)
# From totals, along their last axis, to each score and the most by which its bins mislead.
Scoring = Callable[[Any], dict[str, tuple[Any, Any]]]


def noisy_scores(
    pool: Pool,
    network: Network,
    outputs: Numbers,
    y: NDArray[Any],
    threshold: float,
    factor: float,
    of: str,
) -> Steps[Scores]:
    assert pool.rules.noise
    preparation, outputs = network.preparation, np.nan_to_num(outputs, posinf=1e6, neginf=-1e6)
    each = pool.rules.noise.multiplier * math.sqrt(len(pool.sites))
    if network.classes == 2:
        first, factor = factor / _FOR_QUANTILES**0.5, factor / (1 - _FOR_QUANTILES) ** 0.5
        own = np.bincount(np.searchsorted(_GRID, outputs[:, 0]), minlength=len(_GRID) + 1)
        (counts,) = yield from summed(*pool.noised([(own, 1)], factor=first))
        edges = _quantiles(counts, each * first, each * factor)
        sums, reach, scoring = _of_two(network, outputs, y, edges, threshold)
    else:
        sums, reach, scoring = (_of_many if network.classes else _of_numbers)(network, outputs, y)
    (totals,) = yield from summed(*pool.noised([(sums, reach)], factor=factor))
    noise = np.random.default_rng(0).normal(0, each * factor * reach, (_DRAWS, len(totals)))
    found = Scores(of, preparation.label, preparation.class_names, len(pool.sites), notes=[_NOTE])
    found.threshold, found.has_noise = threshold if network.classes == 2 else None, True
    values, drawn = scoring(totals), scoring(totals + noise)
    found.rows = round(float(values.pop("rows")[0]))
    for name, (value, bias) in values.items():
        low, high = _RANGES.get(
            name, (0, 2 if (name, network.classes > 2) == ("brier", True) else 1)
        )
        error = float(np.quantile(abs(drawn[name][0] - value), 0.95) + max(bias, 0))
        value, first, last = np.clip([value, value - error, value + error], low, high).tolist()
        found.estimates[name] = Estimate(value, first, last, min(error, high - low))
    return found


def _quantiles(counts: Numbers, noise: float, later: float) -> Numbers:
    """Edges for as many bins as balance the AUC's error from ties against that from noise."""
    kept = np.where(counts > 2 * noise, counts, 0)
    if not kept.any():
        return np.zeros(0)
    bins = int(np.clip(0.8 * (kept.sum() / later / 4) ** (2 / 3), 2, _MOST_BINS))
    shares = (kept + 1e-9).cumsum()[:-1] / kept.sum()
    return np.asarray(np.interp(np.arange(1, bins) / bins, shares, _GRID))


def _of_two(
    network: Network, outputs: Numbers, y: Any, edges: Numbers, threshold: float
) -> tuple[Numbers, float, Scoring]:
    edges = np.union1d(edges, [0, cut := np.log(threshold) - np.log1p(-threshold)])
    size, cells = len(edges) + 1, np.searchsorted(edges, outputs[:, 0], "right")
    counts = np.bincount(cells + size * y, minlength=2 * size)
    half, at = np.searchsorted(edges, [0, cut], "right")

    def scoring(totals: Any) -> dict[str, tuple[Any, Any]]:
        negatives, positives = totals[..., :size], totals[..., size:-1]
        n, p = negatives.sum(-1).clip(1), positives.sum(-1).clip(1)
        pairs = (positives * (negatives.cumsum(-1) - negatives / 2)).sum(-1)
        right = negatives[..., :half].sum(-1) + positives[..., half:].sum(-1)
        return {
            "rows": (n + p, 0),
            "auc": (pairs / n / p, (negatives * positives).sum(-1) / 2 / n / p),
            "sensitivity": (positives[..., at:].sum(-1) / p, 0),
            "specificity": (negatives[..., :at].sum(-1) / n, 0),
            "brier": (totals[..., -1] / _OF_BRIER / (n + p), 0),
            "accuracy": (right / (n + p), 0),
        }

    squares = _OF_BRIER * np.square(network.slopes(outputs, y)).sum()
    return np.append(counts, squares), math.hypot(1, _OF_BRIER), scoring


def _of_many(network: Network, outputs: Numbers, y: Any) -> tuple[Numbers, float, Scoring]:
    def scoring(totals: Any) -> dict[str, tuple[Any, Any]]:
        rows = (totals[..., 0] + totals[..., 1]).clip(1)
        brier, accuracy = 2 * totals[..., 2] / rows, totals[..., 0] / rows
        return {"rows": (rows, 0), "brier": (brier, 0), "accuracy": (accuracy, 0)}

    right = np.count_nonzero(network.predicted(outputs) == y)
    squares = np.square(network.slopes(outputs, y)).sum() / 2
    return np.array([right, len(y) - right, squares]), math.sqrt(2), scoring


def _of_numbers(network: Network, outputs: Numbers, y: Any) -> tuple[Numbers, float, Scoring]:
    """Predictions are clipped to the label's range, as the labels are."""
    label, scales = network.preparation.label, network.preparation.scales
    if not (ends := network.preparation.schema.columns[label].range):
        raise CoveyError(f"with an `epsilon`, [columns] must give the `range` of `{label}`")
    width, scale = ends[1] - ends[0], scales[label]
    z, y = (
        ((scale.center + scale.spread * x - ends[0]) / width).clip(0, 1) for x in (outputs.T[0], y)
    )

    def scoring(totals: Any) -> dict[str, tuple[Any, Any]]:
        rows = (2 * totals[..., 0]).clip(1)
        absolute, squares, first, second = (totals[..., i] / rows for i in range(1, 5))
        return {
            "rows": (rows, 0),
            "rmse": (width * squares.clip(0) ** 0.5, 0),
            "mae": (width * absolute, 0),
            "r2": (1 - squares / (second / 4 - first**2).clip(1e-4), 0),
        }

    z, y = np.nan_to_num(z), np.nan_to_num(y)  # as from a scale of 0, which would undo the noise
    errors, y = abs(y - z), y - 0.5
    sums = [len(y) / 2, errors.sum(), errors @ errors, y.sum(), 4 * y @ y]
    return np.array(sums), math.sqrt(3.5), scoring
