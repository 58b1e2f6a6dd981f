"""Histograms and category counts."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.analytics.pools import Pool, Selection, at_most, pool_of, values_in, zeros
from covey.analytics.suppression import is_small, suppressed_cells
from covey.errors import mistake, whole_number
from covey.ir.trees import Array
from covey.language import Value

MAX_CELLS = 2**24  # in one statistic
MAX_BINS = 2**20  # of one column


def histogram(rows: Any, of: Selection = None, *, range: Any, bins: int = 10) -> Value:
    """Count each column's values in bins of equal width, in one exchange.

    As in NumPy, only the last bin includes its upper edge. NaN is not counted. A cell with fewer
    rows than `min_cell` is NaN, and so are enough of its neighbours that no subtraction gives it.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects an array from a batch of rows. The default is the batch itself.
        range: `(low, high)`, as numbers or as arrays with an entry for each column. It may also be
            such a pair at the server.
        bins: The number of bins, at most 2^20.

    Returns:
        At the server, each column's `counts` and `edges`, how many values are `below` and `above`
        the range, and how many were `hidden` in suppressed cells.

    Examples:
        >>> @cv.federated("{float32*}@CLIENTS")
        ... def ages(rows):
        ...     return cv.analytics.histogram(rows, range=(0, 90), bins=3)
        >>> found = ages([[12, 35, 41], [58, 97]])
        >>> found["counts"].tolist(), int(found["above"])
        ([1, 3, 0], 1)
    """
    pool, bins = pool_of(rows), bins_of("bins", bins)
    shape = pool.shape_of(of)
    cell_zeros(*shape, bins + 2)  # refuse too many cells before the edges are allocated

    def spaced(low: Array, high: Array, xp: Any = jnp) -> Array:
        low, high = (xp.broadcast_to(x, shape).astype(float).reshape(-1, 1) for x in (low, high))
        return xp.concatenate([low + np.arange(bins) * ((high - low) / bins), high], 1)

    def cell_of(x: Array, edges: Array) -> Array:
        low, high, columns = edges[:, 0], edges[:, -1], np.arange(len(edges))
        guess = jnp.nan_to_num((x - low) * (bins / (high - low))).clip(0, bins - 1).astype(np.int32)
        guess += (x >= edges[columns, guess + 1]) & (guess < bins - 1)  # correct for rounding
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
    """Count how often each column has each of the values 0, 1, 2 and so on, in one exchange.

    NaN is not counted. Cells with fewer rows than `min_cell` are suppressed as in `histogram`.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects an array from a batch of rows. The default is the batch itself.
        categories: The number of categories, at most 2^20.

    Returns:
        At the server, each column's `counts`, how many values are `other` than a category, and how
        many were `hidden` in suppressed cells.

    Examples:
        >>> @cv.federated("{int32*}@CLIENTS")
        ... def labels(rows):
        ...     return cv.analytics.category_counts(rows, categories=3)
        >>> found = labels([[0, 2, 2], [2, 7]])
        >>> found["counts"].tolist(), int(found["other"])
        ([1, 0, 3], 1)
    """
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
    """Add 1 to `counts[column, cell]` for each entry of `cells` where `is_counted` is true."""
    places = cells + np.arange(len(counts), dtype=np.int32) * counts.shape[1]
    places = jnp.where(is_counted, places, counts.size)
    return counts.ravel().at[places.ravel()].add(1, mode="drop").reshape(counts.shape)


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
    """Return each column's pooled cell counts, and its number of rows in hidden cells."""
    width = math.prod(pool.shape_of(of))

    def add(total: Array, batch: Any, is_real: Array, *context: Any) -> Array:
        x = values_in(batch, is_real, of)
        return counted(total, cell_of(x, *context), ~jnp.isnan(x))

    def sent(counts: Array, least: Array) -> Any:
        flags = suppressed_cells(counts, least)
        return jnp.where(flags, 0, counts), flags.astype(np.int32), counts.sum(1)

    def shown(counts: Array, flags: Array, total: Array, least: Array) -> Any:
        is_out = (flags > 0) | suppressed_cells(jnp.where(flags > 0, 0, counts), least)
        hidden = total - jnp.where(is_out, 0, counts).sum(1)
        return pool.unless(is_out, counts), pool.unless(is_small(hidden, least), hidden)

    own = pool.totals(add, cell_zeros(width, size), *context, reach=math.sqrt(width))
    if not pool.suppresses:
        return cv.map(lambda counts: (counts, 0 * counts[:, 0]), pool.sum(own))
    return cv.map(shown, *pool.sum(cv.map(sent, own, pool.own_least)), pool.pooled_least)
