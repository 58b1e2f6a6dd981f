"""Federated k-means: a step of Lloyd's algorithm (Lloyd 1982) on the cohort's pooled rows.

each client:  for each centre c, the count n_c of its rows nearest to c, and s_c = sum (x - c)
the server:   c = c + sum s_c / sum n_c;  a centre with no rows stays where it is
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.algorithms.algorithm import Algorithm
from covey.data.columns import read_columns
from covey.data.labels import inputs_and_labels
from covey.errors import mistake
from covey.ir.trees import Array
from covey.language import Value


def kmeans(centers: Any) -> Algorithm:
    """k-means from these first centres, one a row. `train_loss` is the mean squared distance."""
    first = read_columns(centers, "the centres").arrays[0]
    if (
        first.ndim != 2
        or first.dtype.kind not in "fiu"
        or not np.isfinite(first).all()
        or not first.size
    ):
        raise mistake("`centers` must be finite numbers, with a row for each cluster")
    first = first if first.dtype.kind == "f" else first.astype(np.float32)

    def add(totals: Any, batch: Any, centers: Array) -> Any:
        x = (inputs_and_labels(batch) or [batch])[0]
        if getattr(x, "shape", ())[1:] != centers.shape[1:]:
            raise mistake(f"kmeans needs rows of {centers.shape[1]} numbers, as its centres have")
        offsets = x[:, None].astype(centers.dtype) - centers
        distances = jnp.square(offsets).sum(2)
        nearest = distances.argmin(1)[:, None] == jnp.arange(len(first))
        sums = (nearest[..., None] * offsets).sum(0)
        return jax.tree.map(jnp.add, totals, (sums, nearest.sum(0), distances.min(1).sum()))

    def move(centers: Array, sums: Array, counts: Array, distance: Array) -> Any:
        moved = centers + (sums / jnp.maximum(counts, 1)[:, None]).astype(centers.dtype)
        return {"centers": moved}, {"train_loss": distance / counts.sum(), "counts": counts}

    def one_round(state: Value, rows: Value) -> Any:
        totals = cv.reduce(add, (0.0, 0, 0.0), cv.batches(rows, 32), cv.broadcast(state.centers))
        return tuple(cv.map(move, state.centers, *cv.sum(totals)))

    return Algorithm(one_round, {"centers": first})
