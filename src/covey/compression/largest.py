"""Finding a vector's largest entries. XLA's own way keeps a heap, which is slow when it is long."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.compression.bits import Array

_ROW = 32


def largest(vector: Array, count: int) -> Array:
    """The positions of the `count` entries of greatest magnitude in float32, in no order.

    They lie in the `count` groups that have the greatest maxima, so only those are searched.
    """
    sizes = abs(vector).astype(np.float32).view(np.int32)  # which keeps their order
    group = math.isqrt(len(sizes) // count)
    if group < 3:
        return _greatest(sizes, count)
    groups = jnp.pad(sizes, (0, -len(sizes) % group), constant_values=-1).reshape(group, -1)
    best = _greatest(groups.max(0), count)
    members = (best + groups.shape[1] * jnp.arange(group, dtype=np.int32)[:, None]).ravel()
    return members[_greatest(groups.ravel()[members], count)]


def _greatest(sizes: Array, count: int) -> Array:
    def next_bit(i: Array, least: Array) -> Array:
        tried = least | (2**30 >> i).astype(np.int32)
        return jnp.where((sizes >= tried).sum(dtype=np.int32) >= count, tried, least)

    least = lax.fori_loop(0, 31, next_bit, np.int32(0))
    above, tied = _ranks(sizes > least), _ranks(sizes == least)
    slots = jnp.where(
        sizes > least, above - 1, jnp.where(sizes == least, above[-1] + tied - 1, count)
    )
    return jnp.zeros(count, np.int32).at[slots].set(lax.iota(np.int32, len(sizes)), mode="drop")


def _ranks(flags: Array) -> Array:
    """A running count. As a matrix product it is several times faster than `jnp.cumsum`."""
    rows = jnp.pad(flags, (0, -len(flags) % _ROW)).reshape(-1, _ROW).astype(np.float32)
    within = (rows @ np.tri(_ROW, dtype=np.float32).T).astype(np.int32)
    before = jnp.cumsum(within[:, -1], dtype=np.int32) - within[:, -1]
    return (within + before[:, None]).ravel()[: len(flags)]
