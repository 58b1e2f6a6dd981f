"""Codecs that send only some entries."""

import jax.numpy as jnp
import numpy as np

from covey.aggregators.codecs import Codec, Message
from covey.compression.bits import in_eighths, largest, pack, random_bits, unpack
from covey.errors import share_of, whole_number
from covey.ir.trees import Array


def sparsify(keep: float, *, at_least: int = 1) -> Codec:
    """Send a random share `keep` of the entries, scaled up so that the result is unbiased.

    All clients of a round draw the same mask, so no positions travel. It keeps `at_least` so many
    entries, or all.
    """
    return Sparsify(keep, whole_number("at_least", at_least))


def top_k(keep: float) -> Codec:
    """Send the largest share `keep` of the entries. A client adds the rest to its next update."""
    return TopK(keep, 1)


class _Sparse(Codec):
    sparse, final = True, False

    def __init__(self, keep: float, at_least: int) -> None:
        self._keep, self._at_least = share_of("keep", keep), at_least

    def count(self, size: int) -> int:
        return max(min(self._at_least, size), round(self._keep * size))

    def _variance(self, size: int, clients: int) -> float:
        return size / self.count(size) - 1


class Sparsify(_Sparse):
    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        return {"values": vector.at[self._mask(len(vector), shared)].get(mode="promise_in_bounds")}

    def decode(self, message: Message, size: int, shared: Array) -> Array:
        values = message["values"] * (size / self.count(size))
        places = jnp.zeros(size, values.dtype).at[self._mask(size, shared)]
        return places.set(values, unique_indices=True, mode="promise_in_bounds")

    def _mask(self, size: int, key: Array) -> Array:
        """One position from each of `count` stretches of nearly one length, which takes no shuffle.

        The stretches start at a random place and wrap round, so every position is as likely.
        """
        count = self.count(size)
        index = jnp.arange(count, dtype="uint64")
        start, end = index * size // count, (index + 1) * size // count
        position = start + (random_bits(key, count) * (end - start) >> 32)
        position += (key[0].astype("uint64") << 32 | key[1]) % size
        return jnp.where(position < size, position, position - size).astype(np.uint32)


class TopK(_Sparse):
    error_feedback = True

    def _variance(self, size: int, clients: int) -> float:
        """The smaller half of the entries holds little of a vector."""
        return super()._variance(size, clients) if self._keep < 0.5 else 0.0

    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        positions = largest(vector, self.count(len(vector)))
        packed = pack(in_eighths(positions.astype(np.uint32)), len(vector).bit_length())
        return {"values": vector[positions], "positions": packed}

    def decode(self, message: Message, size: int, shared: Array) -> Array:
        values = message["values"]
        positions = unpack(message["positions"], size.bit_length()).ravel()[: len(values)]
        return jnp.zeros(size, values.dtype).at[positions].add(values, mode="drop")
