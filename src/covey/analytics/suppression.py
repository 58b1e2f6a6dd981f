"""Which counts to suppress, so that no small one is shown or follows from those that are.

These functions are local code. A count is small if it is above 0 and below `least`.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.ir.trees import Array


def is_small(count: Array, least: Array) -> Array:
    return (count > 0) & (count < least)


def suppressed_cells(counts: Array, least: Array) -> Array:
    """For each row of `counts`, its small cells and enough of their neighbours to cover them.

    The row's total is known, so the suppressed cells' total is too. They reach out from the small
    ones until that total would allow every small cell any small count.
    """
    small, size = is_small(counts, least), counts.shape[1]
    places = jnp.arange(size)
    before = lax.cummax(jnp.where(small, places, -size), 1)
    after = lax.cummin(jnp.where(small, places, 2 * size), 1, reverse=True)
    distance = jnp.minimum(jnp.minimum(places - before, after - places), size)
    rows = np.arange(len(counts))[:, None]
    within = jnp.zeros((len(counts), size + 1), counts.dtype).at[rows, distance].add(counts)
    is_short = within.cumsum(1) < least * (small.sum(1, keepdims=True) + 1)
    return (distance <= is_short.sum(1, keepdims=True)) & small.any(1, keepdims=True)


def shown_times(counts: Array, least: Array) -> Array:
    """The times at which a survival curve may be shown, from its counts by outcome and interval.

    No outcome has a small count between two such times, before the first or after the last.
    """
    later = counts.sum(1, keepdims=True) - counts.cumsum(1)

    def step(since: Array, interval: Any) -> tuple[Array, Array]:
        since += interval[0]
        is_shown = ~(is_small(since, least) | is_small(interval[1], least)).any()
        return jnp.where(is_shown, 0, since), is_shown

    return lax.scan(step, jnp.zeros(2, counts.dtype), (counts.T[:-1], later.T[:-1]))[1]
