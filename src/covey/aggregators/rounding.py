"""Codecs that round each entry: to a 16-bit float, to a few bits, or to less than one."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.aggregators.codecs import Codec, Message
from covey.compression.bits import checked_bits, pack, random_bits, unpack
from covey.describing.calls import recorded
from covey.errors import mistake, whole_number
from covey.ir.trees import Array

_MAX_BLOCK = 2**16
# By the entries in a group of `compress`: a ratio that it reaches, and the mean of the largest size
# among so many standard normal values.
_GROUPS = {
    1: (30, 0.798),
    4: (40, 1.465),
    8: (60, 1.783),
    16: (90, 2.077),
    32: (150, 2.347),
    64: (250, 2.596),
    128: (450, 2.828),
}
MAX_RATIO = max(ratio for ratio, _ in _GROUPS.values())
_CODES = 64  # the fewest in a block, which share its scale
_SMALL_UPLOAD = 1024  # bytes of codes, below which groups are made smaller


@recorded
def bfloat16() -> Codec:
    """Round each entry to the nearest `bfloat16`, which takes two bytes.

    The format has the range of `float32` and 8 bits of precision, so an entry changes by at most
    0.4%. As a `download`, it halves the size of `float32` parameters.

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.bfloat16())
        >>> aggregate = cv.federated("{float32[2]}@CLIENTS")(lambda updates: aggregator(updates))
        >>> aggregate([[3.14159, 1001.0]]).tolist()
        [3.140625, 1000.0]
    """
    return Bfloat16()


class Bfloat16(Codec):
    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        return {"values": vector.astype(jnp.bfloat16)}

    def decode(self, message: Message, size: int, shared: Array) -> Array:
        return message["values"]


@recorded
def quantize(bits: int = 8, *, block: int = 1024, rotate: bool = False) -> Codec:
    """Round each entry to a few bits, up or down at random so that the result is unbiased.

    The levels are evenly spaced between the least and the greatest entry of each block, which
    travel with the packed codes. It may follow `sparsify` or `top_k`, and may be a `download`. With
    4 bits or fewer, the server damps the result, as described under `Codec`. Before `secure`, it
    only sets the bits of that step's grid.

    Args:
        bits: The bits for each entry, from 1 to 8.
        block: The most entries that share one range: a power of two from 8 to 65,536.
        rotate: Whether to rotate each block first by random signs and a Hadamard matrix, which
            spreads outliers over all its entries. The last block is then padded with zeros.

    Examples:
        With two bits, the levels here are 0, 1, 2 and 3.

        >>> aggregator = cv.aggregators.chain(cv.aggregators.quantize(2))
        >>> aggregate = cv.federated("{float32[4]}@CLIENTS")(lambda updates: aggregator(updates))
        >>> low, first, second, high = aggregate([[0.0, 0.5, 2.5, 3.0]]).tolist()
        >>> low, first in (0, 1), second in (2, 3), high
        (0.0, True, True, 3.0)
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
        message: Message = _each(self._encoded, self._block, blocks, random_bits(own, count, 4))
        return message | ({"key": own} if self.rotate else {})

    def decode(self, message: Message, size: int, shared: Array) -> Array:
        codes, low, high = message["codes"], message["low"], message["high"]
        keys = random_bits(message["key"] if self.rotate else (), len(low), 4)
        return _each(self._decoded, self._block, codes, low, high, keys).ravel()[:size]

    def _variance(self, size: int, clients: int) -> float:
        """Assumes normal entries, for which a block spans about 6.4 standard deviations."""
        return float(6.4 / self._top) ** 2 / 6 / clients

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


@dataclass(frozen=True)
class Compress(Codec):
    """The codec of `compress`: the largest entry in each group of a randomly rotated block.

    Only that entry's place and sign travel, with one scale for the block. The scale makes the error
    orthogonal to the block, and so unbiased as far as the rotation is uniform. It rotates twice,
    since after one Hadamard matrix a large entry would decide every code. Each client has its own
    rotation, so the clients' errors average out.
    """

    ratio: float

    sparse = True

    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        count, width, group = self._shape(len(vector))

        def encoded(block: Array, keys: Array) -> Message:
            unit = jnp.maximum(abs(block).max(), np.finfo(block.dtype).tiny)  # avoids overflow
            block = block / unit
            turned = _turned(_turned(block * _signs(keys, block)) * _signs(keys[2:], block))
            groups = turned.reshape(group, 8, -1)
            # Sizes sort as their bits do. The code rides in the lowest, since argmax is slow.
            codes = 2 * lax.broadcasted_iota(np.int32, groups.shape, 0) + (groups > 0)
            best = (abs(groups).astype(np.float32).view(np.int32) & ~255 | codes).max(0)
            sizes = abs(groups).max(0)
            scale = unit * (jnp.square(block).sum() / jnp.maximum(sizes.sum(), 1e-3))
            return {"codes": pack(best.astype(np.uint8), group.bit_length()), "scale": scale}

        blocks = jnp.pad(vector, (0, count * width - len(vector))).reshape(count, 8, -1)
        message: Message = _each(encoded, width, blocks, random_bits(own, count, 4))
        return message | {"key": own}

    def decode(self, message: Message, size: int, shared: Array) -> Array:
        count, width, group = self._shape(size)

        def decoded(packed: list[Array], scale: Array, keys: Array) -> Array:
            codes = unpack(packed, group.bit_length())
            is_sent = codes >> 1 == np.arange(group, dtype=np.uint8)[:, None, None]
            block = jnp.where(is_sent, 2 * (codes & 1).astype(scale.dtype) - 1, 0)
            block = _turned(block, back=True)
            block = _turned(block * _signs(keys[2:], block), back=True)
            return block * _signs(keys, block) * scale

        keys = random_bits(message["key"], count, 4)
        return _each(decoded, width, message["codes"], message["scale"], keys).ravel()[:size]

    def _variance(self, size: int, clients: int) -> float:
        count, width, group = self._shape(size)
        _, largest = _GROUPS[group]
        return (group / largest**2 - 1) * size / (count * width) / clients

    def _shape(self, size: int) -> tuple[int, int, int]:
        """How many blocks there are, their width, and how many entries share a code."""
        wanted = min(g for g, (ratio, _) in _GROUPS.items() if ratio >= self.ratio)
        fitting = [g for g in _GROUPS if size * g.bit_length() >= 8 * _SMALL_UPLOAD * g]
        group = min(wanted, max(fitting, default=1))
        width = min(max(2 << (size - 1).bit_length(), 64), max(1024, _CODES * group))
        return -(-size // width), width, group


def _each(function: Callable[..., Any], width: int, *arrays: Any) -> Any:
    """Map `function` over the blocks, in batches that fit a processor's cache."""
    return lax.map(lambda one: function(*one), arrays, batch_size=2**18 // width)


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
