"""Codecs that send only some entries, among them MindSpore Federated's."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.codecs import Codec, Message
from covey.compression import mindspore as rules
from covey.compression.bits import checked_bits, in_eighths, largest, pack, random_bits, unpack
from covey.errors import mistake, share_of, whole_number
from covey.ir.trees import Array
from covey.language import Value
from covey.types import SERVER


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


def mindspore(rate: float = 0.4, *, bits: int = 8) -> Codec:
    """MindSpore's mask for the round's number, and its min-max rounding of each array.

    As in the original, what is dropped is neither made up for nor carried forward, so updates
    shrink. As a download it has no mask.
    """
    return Mindspore(share_of("rate", rate), checked_bits(bits))


@dataclass(frozen=True)
class Mindspore(Codec):
    """`shared` is the round's number. A download has no `rate`."""

    rate: float | None
    bits: int
    sizes: tuple[int, ...] = ()

    sparse = True

    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        positions, owners = self._kept(shared)
        values = vector[positions].astype(np.float32)
        low, high = (
            extreme(values, owners, len(self.sizes), indices_are_sorted=True)
            for extreme in (jax.ops.segment_min, jax.ops.segment_max)
        )
        step = rules.step_of(low, high, self.bits)[owners]
        codes = rules.codes_of(values, low[owners], step, self.bits, self.rate is not None)
        return {
            "codes": pack(in_eighths(codes.view(np.uint8)), self.bits),
            "low": low,
            "high": high,
        }

    def decode(self, message: Message, size: int, shared: Array) -> Array:
        (positions, owners), spare = self._kept(shared), 8 - self.bits
        codes = (unpack(message["codes"], self.bits).ravel()[: len(owners)] << spare).view(
            np.int8
        ) >> spare
        step = rules.step_of(message["low"], message["high"], self.bits)[owners]
        values = rules.values_of(codes, message["low"][owners], step, self.bits)
        return jnp.zeros(size, np.float32).at[positions].set(values, unique_indices=True)

    def _kept(self, round: Array) -> tuple[Array, Array]:
        """The positions that travel, and the array that each lies in."""
        size = sum(self.sizes)
        positions = jnp.arange(size)
        if self.rate is not None:
            count = rules.count_kept(self.rate, size)
            (positions,) = jnp.nonzero(rules.shuffled(round, count, size), size=count)
        return positions, jnp.searchsorted(np.cumsum(self.sizes), positions, side="right")

    def _fitted(self, sizes: tuple[int, ...]) -> tuple[Codec, Value]:
        if self.rate is None:
            return replace(self, sizes=sizes), cv.value(0, SERVER)
        if not rules.count_kept(self.rate, sum(sizes)):
            what = f"mindspore at rate {self.rate} keeps none of these {sum(sizes):,} numbers"
            raise mistake(what, "Use a higher rate.")
        round, keep = memory.recall("Mindspore", 1, SERVER)
        keep(round + 1)
        return replace(self, sizes=sizes), round

    def _for_downloads(self) -> Codec:
        return replace(self, rate=None)
