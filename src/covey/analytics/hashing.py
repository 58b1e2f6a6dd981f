"""Hashes for sketches, in local code. They spread values evenly, and hide nothing."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.ir.trees import Array
from covey.numerics import mixed


def as_words(values: Array) -> Array:
    """Each row's bits, as a row of uint32. Integers of any width agree, and so do floats."""
    rows, width = values.shape[0], math.prod(values.shape[1:])
    values = values.reshape(rows, width)
    if values.dtype == np.uint8:
        fours = jnp.pad(values, [(0, 0), (0, -width % 4)]).reshape(rows, -(-width // 4), 4)
        return (fours.astype(np.uint32) << np.arange(0, 32, 8, dtype=np.uint32)).sum(2, np.uint32)
    if jnp.issubdtype(values.dtype, jnp.floating):
        values = lax.bitcast_convert_type(
            jnp.where(values == 0, 0, values.astype(np.float64)), np.uint64
        )
    bits = values.astype(np.uint64)
    return jnp.concatenate([bits, bits >> 32], 1).astype(np.uint32)


def hashed(words: Array) -> Array:
    """A uint64 for each row of words."""
    places = np.arange(1, words.shape[-1] + 1, dtype=np.uint64) << np.uint64(32)
    return mixed(mixed(words.astype(np.uint64) + places).sum(-1))
