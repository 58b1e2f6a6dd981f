"""How many rows fall in each cell, and the two ways in which small cells stay at their client."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.analytics.pools import Pool, Selection, at_most, pool_of, values_in, zeros
from covey.errors import mistake, whole_number
from covey.ir.trees import Array
from covey.language import Value

MAX_CELLS = 2**24  # of one statistic
MAX_BINS = 2**20  # of one column


def histogram(rows: Any, of: Selection = None, *, range: Any, bins: int = 10) -> Value:
    """Each column's `counts` between its `edges`, and how many are `below`, `above` or `hidden`.

    `range` is a pair of numbers or of arrays, or such a pair at the server. As in NumPy, only the
    last bin holds its upper edge.
    """
    pool, bins = pool_of(rows), bins_of("bins", bins)
    shape = pool.shape_of(of)
    cell_zeros(*shape, bins + 2)  # which refuses too many before the edges are made

    def spaced(low: Array, high: Array, xp: Any = jnp) -> Array:
        low, high = (xp.broadcast_to(x, shape).astype(float).reshape(-1, 1) for x in (low, high))
        return xp.concatenate([low + np.arange(bins) * ((high - low) / bins), high], 1)

    def cell_of(x: Array, edges: Array) -> Array:
        low, high, columns = edges[:, 0], edges[:, -1], np.arange(len(edges))
        guess = jnp.nan_to_num((x - low) * (bins / (high - low))).clip(0, bins - 1).astype(np.int32)
        guess += (x >= edges[columns, guess + 1]) & (guess < bins - 1)  # which mends any rounding
        guess -= x < edges[columns, guess]
        return jnp.where(x > high, bins + 1, guess + 1)

    def finish(counts: Array, hidden: Array, edges: Array) -> Any:
        parts = {"counts": counts[:, 1:-1], "edges": edges, "below": counts[:, 0]}
        parts |= {"above": counts[:, -1], "hidden": hidden}
        return {name: x.reshape(shape + x.shape[1:]) for name, x in parts.items()}

    if isinstance(range, Value):
        edges = cv.map(lambda pair: spaced(*pair), range)
    else:
        low, high = limits_of(range, shape)
        edges = cv.value(spaced(low.reshape(shape), high.reshape(shape), np), cv.SERVER)
    return cv.map(finish, *_cells(pool, of, bins + 2, cell_of, cv.broadcast(edges)), edges)


def category_counts(rows: Any, of: Selection = None, *, categories: int) -> Value:
    """Each column's `counts` of 0, 1 and so on, and how many are `other` or `hidden`."""
    pool, categories = pool_of(rows), bins_of("categories", categories)
    shape = pool.shape_of(of)

    def cell_of(x: Array) -> Array:
        is_known = (x >= 0) & (x < categories) & (x == jnp.floor(x))
        return jnp.where(is_known, x, categories).astype(np.int32)

    def finish(counts: Array, hidden: Array) -> Any:
        parts = {"counts": counts[:, :-1], "other": counts[:, -1], "hidden": hidden}
        return {name: x.reshape(shape + x.shape[1:]) for name, x in parts.items()}

    return cv.map(finish, *_cells(pool, of, categories + 1, cell_of))


def counted(counts: Array, cells: Array, is_counted: Array) -> Array:
    """`counts` with one more in the cell of each row and column, where it `is_counted`."""
    places = cells + np.arange(len(counts), dtype=np.int32) * counts.shape[1]
    places = jnp.where(is_counted, places, counts.size)
    return counts.ravel().at[places.ravel()].add(1, mode="drop").reshape(counts.shape)


def in_steps(running: Array, total: Array, least: Array) -> Array:
    """Running counts up to `total`, rounded so that each rise is of at least `least` rows."""
    step = jnp.maximum(least, 1).astype(running.dtype)
    last = (total // step - 1) * step  # after which one rise takes all the rest
    rounded = jnp.minimum((running + step // 2) // step * step, last)
    stepped = jnp.where(2 * running >= last + total, total, rounded) * (total >= step)
    return jnp.where(least > 1, stepped, running)


def merged(counts: Array, least: Array) -> Array:
    """Cells in order along the last axis, whose small ones have joined their neighbours."""
    running = counts.cumsum(-1)
    return jnp.diff(in_steps(running, running[..., -1:], least), prepend=0)


def limits_of(range: Any, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The lower and the upper limit of each column."""
    try:
        low, high = (np.broadcast_to(np.asarray(x, float), shape).ravel() for x in range)
        if (low < high).all() and np.isfinite(high - low).all():
            return low, high
    except (TypeError, ValueError):
        pass
    raise mistake("`range` must be (low, high), as finite numbers or with one for each column")


def bins_of(name: str, bins: Any) -> int:
    return at_most(f"`{name}`", whole_number(name, bins), MAX_BINS)


def cell_zeros(*shape: int, dtype: Any = np.int64) -> Any:
    if math.prod(shape) > MAX_CELLS:
        raise mistake(f"this statistic has over {MAX_CELLS:,} cells", "Ask for fewer.")
    return zeros(*shape, dtype=dtype)


def _cells(
    pool: Pool, of: Selection, size: int, cell_of: Callable[..., Array], *context: Value
) -> Value:
    """For each column, the counts of its cells, and how many rows were in those that are hidden."""
    width = math.prod(pool.shape_of(of))

    def add(total: Array, batch: Any, is_real: Array, *context: Any) -> Array:
        x = values_in(batch, is_real, of)
        return counted(total, cell_of(x, *context), ~jnp.isnan(x))

    def hide(counts: Array, least: Array) -> Any:
        shown = jnp.where(counts >= least, counts, 0)
        return shown, (counts - shown).sum(1)

    own = pool.totals(add, cell_zeros(width, size), *context, reach=math.sqrt(width))
    return pool.sum(pool.hiding(hide, own))
