"""The codec that rounds each entry to a few bits."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.aggregators.codecs import Codec, Message
from covey.compression.bits import checked_bits, pack, random_bits, unpack
from covey.errors import mistake, whole_number
from covey.ir.trees import Array

_MAX_BLOCK = 2**16


def quantize(bits: int = 8, *, block: int = 1024, rotate: bool = False) -> Codec:
    """Round to `bits` bits, up or down at random so that the result is unbiased.

    The levels span the range of each `block` entries. With `rotate`, a block is first turned by
    random signs and a Hadamard matrix, which spreads its outliers over all its entries.
    """
    if whole_number("block", block) not in (2**power for power in range(3, 17)):
        raise mistake(f"`block` must be a power of two from 8 to {_MAX_BLOCK:,}, not {block}")
    return Quantize(checked_bits(bits), int(block), bool(rotate))


class Quantize(Codec):
    def __init__(self, bits: int, block: int, rotate: bool) -> None:
        self.bits, self._block, self.rotate = bits, block, rotate
        self._top = 2**bits - 1

    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        count = -(-len(vector) // self._block)
        width = 8 * -(-len(vector) // (8 * count))
        if self.rotate:
            width = self._block if count > 1 else 1 << (width - 1).bit_length()
        padding = jnp.full(
            count * width - len(vector), 0 if self.rotate else vector[-1], vector.dtype
        )
        blocks = jnp.concatenate([vector, padding]).reshape(count, 8, -1)
        message: Message = self._each(self._encoded, blocks, random_bits(own, count, 4))
        return message | ({"key": own} if self.rotate else {})

    def decode(self, message: Message, size: int, shared: Array) -> Array:
        codes, low, high = message["codes"], message["low"], message["high"]
        keys = random_bits(message["key"] if self.rotate else (), len(low), 4)
        return self._each(self._decoded, codes, low, high, keys).ravel()[:size]

    def _each(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """`function` of each block, on as many at a time as fit in a processor's cache."""
        return lax.map(lambda one: function(*one), arrays, batch_size=2**18 // self._block)

    def _encoded(self, block: Array, keys: Array) -> Message:
        if self.rotate:
            block = _turned(block * _signs(keys, block))
        low, high = block.min(), block.max()
        scale = jnp.where(high - low > 1e-30, self._top / (high - low), 0)
        chance = ((random_bits(keys[2:], *block.shape) >> 16).astype(block.dtype) + 0.5) / 2**16
        codes = jnp.minimum((block - low) * scale + chance, self._top).astype(np.uint8)
        return {"codes": pack(codes, self.bits), "low": low, "high": high}

    def _decoded(self, codes: list[Array], low: Array, high: Array, keys: Array) -> Array:
        block = low + unpack(codes, self.bits).astype(low.dtype) * ((high - low) / self._top)
        return _turned(block, back=True) * _signs(keys, block) if self.rotate else block


def _signs(keys: Array, block: Array) -> Array:
    return 1 - 2 * (random_bits(keys[:2], *block.shape) >> 31).astype(block.dtype)


def _turned(block: Array, back: bool = False) -> Array:
    """The block times a Hadamard matrix, as two small products."""
    power = block.size.bit_length() - 1
    first, second = sorted((power // 2, power - power // 2), reverse=back)
    return _times_hadamard(_times_hadamard(block, first).T, second).reshape(8, -1)


def _times_hadamard(block: Array, power: int) -> Array:
    matrix = functools.reduce(np.kron, [np.array([[1, 1], [1, -1]]) / 2**0.5] * power)
    return jnp.matmul(block.reshape(-1, 2**power), matrix.astype(block.dtype), precision="highest")
