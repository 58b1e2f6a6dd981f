"""Counts, means, variances and correlations. NaN stands for a missing value."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.analytics.counts import cell_zeros, limits_of
from covey.analytics.pools import Pool, Selection, pool_of, values_in, zeros
from covey.analytics.suppression import is_small
from covey.ir.trees import Array
from covey.language import Value
from covey.numerics import MAX_WHOLE

_ROUNDED = (
    "some whole numbers reach 2^53, beyond which a float64 loses digits. In `of`, subtract a "
    "starting value, or convert them to floats."
)


def count(rows: Any, of: Selection = None) -> Value:
    """Count the rows, or the rows in which each of some flags is true, in one exchange.

    A count is NaN if it, or the count of the other rows, is above 0 and below `min_cell`.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that makes an array of flags from a batch of rows. Zero and NaN count as
            false. By default, all rows are counted.

    Examples:
        >>> @cv.federated("{float32*}@CLIENTS")
        ... def counts(rows):
        ...     return cv.analytics.count(rows), cv.analytics.count(rows, lambda age: age >= 65)
        >>> [int(n) for n in counts([[30, 70, 41], [82, 55]])]
        [5, 2]
    """
    pool = pool_of(rows)
    shape = pool.shape_of(of) if of else ()

    def add(total: Array, batch: Any, is_real: Array) -> Array:
        flags = abs(values_in(batch, is_real, of)) > 0 if of else is_real
        return total + flags.sum(0).reshape(shape)

    def is_rare(counts: tuple[Array, Array], least: Array) -> Array:
        return is_small(counts[0], least) | is_small(counts[1] - counts[0], least)

    def finish(counts: tuple[Array, Array], lacks_rows: Array, least: Array) -> Array:
        return pool.unless(lacks_rows | is_rare(counts, least), counts[0])

    own = pool.totals(add, zeros(*shape), reach=math.sqrt(math.prod(shape)))
    if not pool.suppresses:
        return pool.sum(own)
    return cv.map(
        finish, *pool.sum_unless(is_rare, cv.zip((own, own_rows(pool)))), pool.pooled_least
    )


def own_rows(pool: Pool) -> Value:
    return pool.totals(lambda total, _, is_real: total + is_real.sum(), zeros(), reach=1)


def moments(rows: Any, of: Selection = None, *, range: Any = None) -> Value:
    """Compute each column's count, mean and sample variance, in two exchanges.

    Squares are taken about the mean in `float64`, so values such as 10^9 ± 0.01 lose no digits. An
    integer of 2^53 or more skips the round. Under secure sums, a sum of squares must be below
    2^195. In `algorithm`, statistics that are given the same function as `of` share their moments.

    All of a column's results are NaN if it has fewer values than `min_cell`, or if all but so few
    of them are 0, or 1, since the mean would then count them.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects an array from a batch of rows. The default is the batch itself.
        range: `(low, high)`, as numbers or as arrays with an entry for each column. Noise needs it,
            and values are then clipped to it. Without noise it is ignored.

    Returns:
        At the server, each column's `count`, `mean` and `variance`, and how many values were
        `missing` (NaN). `hidden` is 0, or NaN if the column is suppressed.

    Examples:
        >>> @cv.federated("{float32*}@CLIENTS")
        ... def summary(rows):
        ...     return cv.analytics.moments(rows)
        >>> found = summary([[1, 2, np.nan], [6]])
        >>> [round(float(found[name]), 3) for name in ("count", "missing", "mean", "variance")]
        [3.0, 1.0, 3.0, 7.0]
    """
    pool = pool_of(rows)
    shape = pool.shape_of(of)
    if pool.noise and range is not None:
        return _in_shape(_bounded(pool, of, *limits_of(range, shape)), shape)

    def shown(found: Any) -> Any:
        names = "count", "missing", "mean", "variance"
        results = {name: found[name] for name in names} | {"hidden": 0 * found["count"]}
        return {name: pool.unless(found["is_suppressed"], x) for name, x in results.items()}

    return _in_shape(cv.map(shown, flat_moments(pool, of)), shape)


def flat_moments(pool: Pool, of: Selection) -> Value:
    """Pool the moments of the flattened columns: first the mean, then the squares about it."""

    def pooled_mean(total: Any) -> Array:
        return total["sum"] / jnp.maximum(total["count"], 1)

    def first(own: Any) -> Any:
        counts = {name: own[name] for name in ("count", "missing", "zeros", "ones")}
        return counts | {"sum": own["count"] * (own["origin"] + own["mean"])}

    def second(own: Any, mean: Array) -> Any:
        offset, n = own["origin"] - mean + own["mean"], own["count"]
        squares = jnp.where(n > 0, own["squares"] + n * offset**2, 0)
        return n * offset, squares

    def kept_in(sums: Any, own: Any, least: Array) -> Any:
        return [jnp.where(_is_rare(own, least), 0, x) for x in sums]

    def finish(total: Any, lacks_rows: Array, mean: Array, about: Any, least: Array) -> Any:
        n, (offset, squares) = total["count"], about
        variance = jnp.maximum(squares - offset**2 / n, 0) / (n - 1)
        return {
            "count": n,
            "missing": total["missing"],
            "mean": mean + offset / n,
            "variance": jnp.where(n > 1, variance, np.nan),
            "is_suppressed": lacks_rows | _is_rare(total, least),
        }

    if ("moments", of) not in pool.shared:
        own = own_moments(pool, of)
        total, lacks_rows = pool.sum_unless(_is_rare, cv.map(first, own), wide=True)
        sums = cv.map(second, own, cv.broadcast(mean := cv.map(pooled_mean, total)))
        about = pool.sum(cv.map(kept_in, sums, own, pool.own_least), wide=True)
        pool.shared["moments", of] = cv.map(
            finish, total, lacks_rows, mean, about, pool.pooled_least
        )
    return pool.shared["moments", of]  # type: ignore[no-any-return]


def _is_rare(counts: Any, least: Array) -> Array:
    """Whether each column has few values, or few that are not 0, or few that are not 1."""
    n = counts["count"]
    return is_small(jnp.stack([n, n - counts["zeros"], n - counts["ones"]]), least).any(0)


def own_moments(pool: Pool, of: Selection) -> Value:
    """Compute each client's moments and extremes, merging batches as in Chan et al. (1979).

    For precision, values are measured from an `origin`: the least of a column's first values.
    """

    def add(own: Any, batch: Any, is_real: Array) -> Any:
        x = values_in(batch, is_real, of)
        has = ~jnp.isnan(x)
        low, high = jnp.where(has, x, np.inf).min(0), jnp.where(has, x, -np.inf).max(0)
        n, before = has.sum(0), own["count"]
        origin = jnp.where((before == 0) & (n > 0), low, own["origin"])
        mean = jnp.where(has, x - origin, 0).sum(0) / jnp.maximum(n, 1)
        step, share = mean - own["mean"], n / jnp.maximum(before + n, 1)
        squares = jnp.where(has, x - origin - mean, 0) ** 2
        return {
            "count": before + n,
            "missing": own["missing"] + is_real.sum() - n,
            "zeros": own["zeros"] + (x == 0).sum(0),
            "ones": own["ones"] + (x == 1).sum(0),
            "origin": origin,
            "mean": own["mean"] + step * share,
            "squares": own["squares"] + squares.sum(0) + step**2 * before * share,
            "min": jnp.where(before == 0, low, jnp.minimum(own["min"], low)),
            "max": jnp.where(before == 0, high, jnp.maximum(own["max"], high)),
        }

    if ("own", of) not in pool.shared:
        width = math.prod(pool.shape_of(of))
        zero = dict.fromkeys(("count", "missing", "zeros", "ones"), zeros(width))
        floats = "origin", "mean", "squares", "min", "max"
        zero |= dict.fromkeys(floats, zeros(width, dtype=np.float64))
        pool.shared["own", of] = own = pool.totals(add, zero)
        if pool.selected(of).dtype in (np.int64, np.uint64):
            pool.require_none(pool.sum(cv.map(_is_rounded, own)), _ROUNDED)
    return pool.shared["own", of]  # type: ignore[no-any-return]


def _is_rounded(own: Any) -> Array:
    is_huge = (own["count"] > 0) & (jnp.maximum(-own["min"], own["max"]) >= MAX_WHOLE)
    return is_huge.any().astype(np.int32)


def standardised(x: Array, moments: Any) -> Array:
    center, scale = center_and_scale(moments)
    return (x - center) * (1 / scale)


def center_and_scale(moments: Any) -> tuple[Array, Array]:
    scale = jnp.sqrt(moments["variance"])
    return jnp.nan_to_num(moments["mean"]), jnp.where(scale > 0, scale, 1)


def correlations(rows: Any, of: Selection = None) -> Value:
    """Compute Pearson's correlation for each pair of columns, in three exchanges.

    Each pair uses the rows in which neither value is NaN. A pair with fewer such rows than
    `min_cell` is NaN, and so is any with a column that `moments` suppresses. An integer of 2^53 or
    more skips the round.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects an array from a batch of rows. The default is the batch itself.

    Returns:
        A square matrix at the server, with NaN where a column is constant.

    Examples:
        >>> @cv.federated("{float32[2]*}@CLIENTS")
        ... def matrix(rows):
        ...     return cv.analytics.correlations(rows)
        >>> matrix([[[1, 1], [2, 3]], [[3, 2]]]).round(3).tolist()
        [[1.0, 0.5], [0.5, 1.0]]
    """
    pool = pool_of(rows)
    width = math.prod(pool.shape_of(of))

    def add(total: Array, batch: Any, is_real: Array, moments: Any) -> Array:
        z = standardised(values_in(batch, is_real, of), moments)
        has, z = (~jnp.isnan(z)).astype(z.dtype), jnp.nan_to_num(z)
        return total + jnp.stack([has.T @ has, z.T @ has, (z * z).T @ has, z.T @ z])

    def sent(total: Array, own: Any, least: Array) -> Array:
        is_rare = _is_rare(own, least)
        return jnp.where(is_rare | is_rare[:, None], 0, total)

    def finish(total: Array, lacks_rows: Array, is_suppressed: Array, least: Array) -> Array:
        n, sums, squares, products = total
        spread = squares - sums**2 / n
        spread = jnp.where(spread > 1e-10 * jnp.maximum(squares, 1), spread, np.nan)
        found = jnp.clip((products - sums * sums.T / n) / jnp.sqrt(spread * spread.T), -1, 1)
        is_out = lacks_rows | is_small(n, least) | is_suppressed | is_suppressed[:, None]
        return pool.unless(is_out, found)

    zero, pooled = cell_zeros(4, width, width, dtype=np.float64), flat_moments(pool, of)
    own = pool.totals(add, zero, cv.broadcast(pooled))
    own = cv.map(sent, own, own_moments(pool, of), pool.own_least)
    sums = pool.sum_unless(lambda total, least: is_small(total[0], least), own)
    return cv.map(finish, *sums, pooled["is_suppressed"], pool.pooled_least)


def _bounded(pool: Pool, of: Selection, low: Array, high: Array) -> Value:
    middle, half = (low + high) / 2, (high - low) / 2

    def add(total: Array, batch: Any, is_real: Array) -> Array:
        u = jnp.clip((values_in(batch, is_real, of) - middle) / half, -1, 1)
        has, u = ~jnp.isnan(u), jnp.nan_to_num(u)
        return total + jnp.stack([has, is_real[:, None] & ~has, u, 2 * u * u - has]).sum(1)

    def finish(total: Array) -> Any:
        n, missing = jnp.maximum(total[:2], 0)
        mean = jnp.clip(total[2] / n, -1, 1)
        variance = jnp.clip((total[3] / n + 1) / 2 - mean**2, 0, 1) * n / (n - 1)
        counts = {"count": n, "missing": missing, "hidden": 0 * n}
        defined = jnp.where(n >= 2, 1, np.nan)
        return counts | {
            "mean": (middle + half * mean) * defined,
            "variance": variance * half**2 * defined,
        }

    zero = zeros(4, len(low), dtype=np.float64)
    return cv.map(finish, pool.sum(pool.totals(add, zero, reach=math.sqrt(3 * len(low)))))


def _in_shape(columns: Value, shape: tuple[int, ...]) -> Value:
    if len(shape) == 1:
        return columns
    return cv.map(lambda tree: jax.tree.map(lambda x: x.reshape(shape), tree), columns)
