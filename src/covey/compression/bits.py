"""Building blocks for codecs: bit packing, cheap random bits, and finding the largest entries."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.errors import mistake, whole_number

Array = Any
_ROW = 32


def checked_bits(bits: int) -> int:
    if whole_number("bits", bits) > 8:
        raise mistake(f"`bits` must be from 1 to 8, not {bits}")
    return int(bits)


def in_eighths(codes: Array) -> Array:
    """Reshape a vector to eight rows, padding it with zeros."""
    return jnp.pad(codes, (0, -len(codes) % 8)).reshape(8, -1)


def pack(codes: Array, bits: int) -> list[Array]:
    """Pack eight rows of unsigned codes below 2**bits into `bits` rows of bytes.

    Each code is cut into fields of 8, 4, 2 or 1 bits, which fill bytes exactly. The result has one
    array for each field.
    """
    packed = []
    for start, width in _fields(bits):
        parts = jnp.split((codes >> start & 2**width - 1).astype(np.uint8), 8 // width)
        packed.append(sum(part << i * width for i, part in enumerate(parts)))
    return packed


def unpack(packed: list[Array], bits: int) -> Array:
    codes, dtype = 0, np.uint8 if bits <= 8 else np.uint32
    for rows, (start, width) in zip(packed, _fields(bits), strict=True):
        parts = rows >> jnp.arange(0, 8, width, dtype=np.uint8)[:, None, None] & 2**width - 1
        codes |= parts.reshape(8, -1).astype(dtype) << start
    return codes


def _fields(bits: int) -> list[tuple[int, int]]:
    widths = [8] * (bits // 8) + [width for width in (4, 2, 1) if bits & width]
    return [(sum(widths[:i]), width) for i, width in enumerate(widths)]


def random_bits(key: Array, *shape: int) -> Array:
    """Return uniform uint32s, from MurmurHash3's mixer over a counter. They are not cryptographic.

    On a CPU, JAX's own generator takes longer than all the rest of a codec.
    """
    bits = lax.iota(np.uint32, int(np.prod(shape))).reshape(shape)
    for word in key:
        bits ^= word
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits


def largest(vector: Array, count: int) -> Array:
    """Return the positions of the `count` entries of greatest magnitude in float32, in no order.

    XLA's own top-k keeps a heap, which is slow for a large `count`. This splits the vector into
    groups, and searches only the `count` groups with the greatest maxima.
    """
    sizes = abs(vector).astype(np.float32).view(np.int32)  # the bits sort as the floats do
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
