"""MindSpore Federated's codec as a step."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.codecs import Codec, Message
from covey.compression import mindspore as rules
from covey.compression.bits import checked_bits, in_eighths, pack, unpack
from covey.errors import mistake, share_of
from covey.ir.trees import Array
from covey.language import Value
from covey.types import SERVER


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
