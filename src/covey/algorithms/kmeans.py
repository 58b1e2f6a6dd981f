"""Federated k-means."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators.chains import Steps, aggregator_of
from covey.aggregators.combiners import Mean
from covey.algorithms.algorithm import Algorithm
from covey.data.columns import inputs_and_labels, read_columns
from covey.errors import mistake
from covey.ir.trees import Array
from covey.language import Value


def kmeans(centers: Any, *, aggregator: Steps | None = None) -> Algorithm:
    """Federated k-means: one step of Lloyd's algorithm a round on the cohort's pooled rows.

        each client:  for each centre c,  n_c = the number of its rows x nearest to c
                                          s_c = the sum of x - c over those rows
        the server:   c = c + sum s_c / sum n_c

    A centre with no rows stays where it is, and labels are ignored. The result is
    `run.weights["centers"]`. The history has each cluster's `counts`, and the mean squared distance
    to the nearest centre as `train_loss`.

    Args:
        centers: The initial centres, as a matrix with one row for each cluster.
        aggregator: A step or chain from `cv.aggregators`. Its steps see each client's `s_c` divided
            by that client's number of rows. It must end in a mean, and may have neither `gaussian`
            nor a codec that drops entries.

    References:
        Lloyd, 1982, "Least Squares Quantization in PCM".

    Examples:
        >>> clients = cv.data.from_clients([[[0.0], [9.0]], [[2.0], [11.0]]])
        >>> algorithm = cv.algorithms.kmeans(np.array([[3.0], [7.0]]))
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> run.weights["centers"].round(3).tolist()
        [[1.0], [10.0]]
    """
    first = read_columns(centers, "the centres").arrays[0]
    if (
        first.ndim != 2
        or first.dtype.kind not in "fiu"
        or not np.isfinite(first).all()
        or not first.size
    ):
        raise mistake("`centers` must be finite numbers, with a row for each cluster")
    first = first if first.dtype.kind == "f" else first.astype(np.float32)
    aggregate = aggregator_of(aggregator)
    if any(codec.sparse for codec in aggregate.codecs):
        raise mistake(
            "kmeans takes no codec that drops entries: a step goes all the way to the new centres, "
            "so making up for what was dropped overshoots them",
            "Use cv.aggregators.quantize.",
        )
    if not isinstance(aggregate.combiner, Mean):
        raise mistake(
            "kmeans must end in the mean: it divides each centre's pull by its share of the rows, "
            "and another combiner would take the two from different clients",
            "Bound the pulls with cv.aggregators.clip.",
        )

    def add(totals: Any, batch: Any, centers: Array) -> Any:
        x = (inputs_and_labels(batch) or [batch])[0]
        if getattr(x, "shape", ())[1:] != centers.shape[1:]:
            raise mistake(f"kmeans needs rows of {centers.shape[1]} numbers, as its centres have")
        offsets = x[:, None].astype(centers.dtype) - centers
        distances = jnp.square(offsets).sum(2)
        nearest = distances.argmin(1)[:, None] == jnp.arange(len(first))
        sums = (nearest[..., None] * offsets).sum(0)
        return jax.tree.map(jnp.add, totals, (sums, nearest.sum(0), distances.min(1).sum()))

    def per_row(sums: Array, counts: Array) -> Any:
        rows = jnp.maximum(counts.sum(), 1).astype(sums.dtype)
        return sums / rows, counts.astype(sums.dtype) / rows, counts.sum()

    def move(centers: Array, pull: Array, shares: Array) -> Array:
        step = jnp.where(shares[:, None] > 0, pull / shares[:, None], 0)
        return centers + step.astype(centers.dtype)

    def one_round(state: Value, rows: Value) -> Any:
        batches, centers = cv.batches(rows, 32), cv.broadcast(state.centers)
        sums, counts, distance = cv.reduce(add, (0.0, 0, 0.0), batches, centers)
        pull, shares, size = cv.map(per_row, sums, counts)
        moved = cv.map(move, state.centers, aggregate(pull, size), aggregate.beside(shares, size))
        distance, counts, size = aggregate.sum((distance, counts, size))
        return {"centers": moved}, {"train_loss": distance / size, "counts": counts}

    return Algorithm(one_round, {"centers": first})
