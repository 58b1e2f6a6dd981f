"""Quantiles and extremes, from sums alone.

Each value is mapped to an integer key that preserves order, with fine resolution near the mean and
coarser resolution away from it. A radix search then finds the key at a given rank: each exchange
counts the next digit of the keys that share the prefix found so far.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey import language as cv
from covey.analytics.counts import cell_zeros, counted
from covey.analytics.pools import Pool, Selection, at_most, length_of, pool_of, values_in
from covey.analytics.spread import center_and_scale, flat_moments, own_moments, standardised
from covey.errors import mistake, whole_number
from covey.ir.trees import Array
from covey.language import Value

_DIGIT = 9  # bits
_ONE = np.float64(1).view(np.int64)
_SIZE_BITS = 56  # keys reach 2**16 deviations, which no value among 2**32 rows can exceed
_MAX_PASSES = 6
MAX_QUANTILES = 1024


def quantiles(rows: Any, of: Selection = None, *, at: Any, passes: int = 4) -> Value:
    """Find each column's quantiles, as NumPy defines them, in `2 + passes` exchanges.

    A value that lies `z` standard deviations from the mean is found to within
    `(1 + z) / 2**(9 * passes - 5)` standard deviations. The number with the fewest digits in that
    interval is taken, so values with few digits come out exactly. NaN is left out, and an integer
    of 2^53 or more skips the round.

    A quantile is NaN unless `min_cell` values lie at or below it, and as many at or above it. The
    search would show single rows to a coordinator that reads each site's sums, so all are NaN if a
    real site with a `min_cell` above 1 does not mask.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects an array from a batch of rows. The default is the batch itself.
        at: A share from 0 to 1, or up to 1,024 of them.
        passes: How many times to refine the search, at most 6. Raise it if there are outliers a
            million times the usual spread.

    Returns:
        An array at the server, with the quantiles along its last axis.

    Examples:
        >>> @cv.federated("{float32*}@CLIENTS")
        ... def median(rows):
        ...     return cv.analytics.quantiles(rows, at=[0.5], passes=2)
        >>> median([[1, 9, 4], [2, 30]]).round(3).tolist()
        [4.0]
    """
    at_most("the number of shares in `at`", length_of(at), MAX_QUANTILES)
    pool, shares = pool_of(rows), np.asarray(at)
    if shares.dtype.kind not in "fi" or not (shares.size and ((shares >= 0) & (shares <= 1)).all()):
        raise mistake("`at` must be shares from 0 to 1, such as [0.25, 0.5, 0.75]")
    if whole_number("passes", passes) > _MAX_PASSES:
        raise mistake(f"`passes` may be at most {_MAX_PASSES}")
    shape, moments = pool.shape_of(of), flat_moments(pool, of)

    def places(moments: Any) -> Array:
        return jnp.maximum(moments["count"][:, None] - 1, 0) * shares.ravel().astype(float)

    def ranks(moments: Any) -> Array:
        at = places(moments)
        return jnp.concatenate([jnp.floor(at), jnp.ceil(at)], 1).astype(np.int64)

    def between(values: Array, moments: Any, lacks_rows: Array, least: Array) -> Array:
        (low, high), at = jnp.split(values, 2, 1), places(moments)
        beyond = jnp.minimum(jnp.floor(at) + 1, moments["count"][:, None] - jnp.ceil(at))
        is_out = lacks_rows | moments["is_suppressed"][:, None] | (beyond < least)
        return pool.unless(is_out, low + (high - low) * (at % 1)).reshape(shape + shares.shape)

    found, lacks_rows = _at_ranks(pool, of, cv.map(ranks, moments), 2 * shares.size, passes)
    return cv.map(between, found, moments, lacks_rows, pool.pooled_least)


def extremes(rows: Any, of: Selection = None) -> Value:
    """Find each column's minimum and maximum.

    It takes one exchange. Under secure sums they are found as quantiles, in six. One row decides an
    extreme, so both are NaN if any client has a `min_cell` above 1. NaN is left out, and an integer
    of 2^53 or more skips the round.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects an array from a batch of rows. The default is the batch itself.

    Returns:
        At the server, each column's `min` and `max`.

    Examples:
        >>> @cv.federated("{float32*}@CLIENTS")
        ... def limits(rows):
        ...     return cv.analytics.extremes(rows)
        >>> found = limits([[1, 9, 4], [2, 30]])
        >>> float(found["min"]), float(found["max"])
        (1.0, 30.0)
    """
    pool = pool_of(rows)
    shape, own = pool.shape_of(of), own_moments(pool, of)

    def shown(own: Any, least: Array) -> Array:
        is_shown = (own["count"] > 0) & (least <= 1)
        return jnp.where(is_shown, jnp.stack([own["min"], -own["max"]]), np.inf)

    def finish(found: Array, hiding: Array) -> Any:
        low, high = jnp.moveaxis(jnp.where(jnp.isinf(found) | (hiding > 0), np.nan, found), -1, 0)
        return {"min": low.reshape(shape), "max": high.reshape(shape)}

    hiding = pool.sum(cv.map(lambda least: (least > 1).astype(np.int32), pool.least))
    if pool.secure:
        return cv.map(finish, quantiles(pool, of, at=[0.0, 1.0]), hiding)
    lowest = cv.min(pool.hiding(shown, own))
    return cv.map(lambda x, hiding: finish(x.T * np.array([1, -1]), hiding), lowest, hiding)


def _at_ranks(
    pool: Pool, of: Selection, ranks: Value, count: int, passes: int
) -> tuple[Value, Value]:
    """Find each column's values at its `count` zero-based `ranks`, and whether they lack rows."""
    width, moments = math.prod(pool.shape_of(of)), flat_moments(pool, of)
    zero = cell_zeros(width, count * 2**_DIGIT)
    known = cv.broadcast(moments)

    def first_alike(starts: Array, keys: Array) -> Array:
        """For each key, the first search in its column that has this prefix, or else `count`."""

        def tried(step: Array, slots: Array) -> Array:
            slot = (count - 1 - step).astype(np.int32)
            return jnp.where(keys == starts[:, slot], slot, slots)

        slots = jnp.full(keys.shape, count, np.int32)
        return lax.fori_loop(0, count, tried, slots, unroll=min(count, 16))

    def add(total: Any, batch: Any, is_real: Array, moments: Any, search: Any) -> Any:
        x = values_in(batch, is_real, of)
        keys = _key(standardised(x, moments)) >> search["shift"]
        slots = first_alike(search["starts"], keys >> _DIGIT)
        cells = slots * 2**_DIGIT + (keys % 2**_DIGIT).astype(np.int32)
        return counted(total, cells, ~jnp.isnan(x) & (slots < count))

    def running(counts: Array, before: Array, search: Any) -> Any:
        """A client's cumulative counts by digit: those to keep, and those to send."""
        below = jnp.take_along_axis(before, search["digits"][..., None], 2)
        slots = first_alike(search["starts"], search["starts"].T).T[..., None]
        counts = jnp.take_along_axis(counts.reshape(width, count, -1), slots, 1)
        own = jnp.concatenate([below, below + counts.cumsum(2)], 2)
        return own, own[..., 1:]

    def narrowed(search: Any, pooled: Array, ranks: Array) -> Any:
        digits = jnp.minimum((pooled <= ranks[..., None]).sum(2), 2**_DIGIT - 1)
        starts = search["starts"] * 2**_DIGIT + digits
        return {"starts": starts, "digits": digits, "shift": search["shift"] - _DIGIT}

    def finish(search: Any, moments: Any) -> Array:
        center, scale = (x[:, None] for x in center_and_scale(moments))
        keys = ((search["starts"] + end) << search["shift"] + _DIGIT for end in (0, 1))
        value = _simplest(*(center + scale * _value(key) for key in keys))
        value = jnp.where(moments["variance"][:, None] > 0, value, center)
        return jnp.where(moments["count"][:, None] > 0, value, np.nan)

    blank = np.zeros((width, count), np.int64)
    first = {"starts": blank, "digits": blank, "shift": np.int64(_SIZE_BITS + 1 - _DIGIT)}
    search = cv.value(first, cv.SERVER)
    own = cv.eval(lambda: jnp.zeros((width, count, 2**_DIGIT + 1), np.int64), cv.CLIENTS)
    lacks_rows = cv.value(np.False_, cv.SERVER)
    for _ in range(passes):
        told = cv.broadcast(search)
        counts = pool.totals(add, zero, known, told)
        own, sent = cv.map(running, counts, own, told)
        pooled, is_short = pool.sum_unless(lambda sent, least: (least > 1) & sent.any(), sent)
        search, lacks_rows = cv.map(narrowed, search, pooled, ranks), lacks_rows | is_short
    return cv.map(finish, search, moments), lacks_rows


def _key(z: Array) -> Array:
    size = jnp.minimum(lax.bitcast_convert_type(1 + abs(z), np.int64) - _ONE, 2**_SIZE_BITS - 1)
    return jnp.where(z < 0, 2**_SIZE_BITS - 1 - size, 2**_SIZE_BITS + size)


def _value(key: Array) -> Array:
    size = abs(key - 2**_SIZE_BITS)
    return jnp.sign(key - 2**_SIZE_BITS) * (lax.bitcast_convert_type(size + _ONE, np.float64) - 1)


def _simplest(low: Array, high: Array) -> Array:
    """The number with the fewest decimal digits in a slightly widened interval from low to high."""
    slack = (high - low) / 1024
    low, high = (low - slack)[..., None], (high + slack)[..., None]
    powers = jnp.floor(jnp.log10(high - low)).astype(np.int32) + np.array([1, 0], np.int32)
    tens = jnp.asarray([float(f"1e{n}") for n in range(309)])[abs(powers).clip(0, 308)]
    middle = (low + high) / 2
    near = jnp.where(powers < 0, jnp.rint(middle * tens) / tens, jnp.rint(middle / tens) * tens)
    fits = (low <= near) & (near <= high)
    return jnp.where(fits, near, jnp.where(fits, near, middle)[..., 1:])[..., 0] + 0.0
