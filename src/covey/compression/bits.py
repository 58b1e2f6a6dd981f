"""Whole numbers packed to a given width, and random bits that cost little."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.errors import mistake, whole_number

Array = Any


def checked_bits(bits: int) -> int:
    if whole_number("bits", bits) > 8:
        raise mistake(f"`bits` must be from 1 to 8, not {bits}")
    return int(bits)


def in_eighths(codes: Array) -> Array:
    """A vector as eight rows, with zeros to fill the last."""
    return jnp.pad(codes, (0, -len(codes) % 8)).reshape(8, -1)


def pack(codes: Array, bits: int) -> list[Array]:
    """Eight rows of unsigned codes below 2**bits, as `bits` rows of bytes.

    Their bits are cut into fields of 8, 4, 2 and 1, which fill bytes, and each makes an array.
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
    """Uniform uint32s, by two rounds of MurmurHash3's mixer over a counter. They are no secret.

    On a CPU, JAX's own generator takes longer than all the rest of a codec.
    """
    bits = lax.iota(np.uint32, int(np.prod(shape))).reshape(shape)
    for word in key:
        bits ^= word
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
        bits ^= bits >> 16
    return bits
