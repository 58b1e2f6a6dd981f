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
from covey.describing.calls import recorded
from covey.errors import mistake, share_of, whole_number
from covey.ir.trees import Array
from covey.language import Value
from covey.types import SERVER


@recorded
def sparsify(keep: float, *, at_least: int = 1) -> Codec:
    """Send a random share of the entries, rescaled by 1 / `keep` so that the result is unbiased.

    All clients of a round use the same mask, in which every position is equally likely, so no
    positions travel and it works before `secure`. `quantize` may follow it. The server damps the
    result, as described under `Codec`.

    Args:
        keep: The share of entries to send, above 0 and at most 1.
        at_least: The fewest entries to send. A shorter update is sent whole.

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.sparsify(0.5))
        >>> aggregate = cv.federated("{float32[4]}@CLIENTS")(lambda updates: aggregator(updates))
        >>> sorted(aggregate([[1.0, 1.0, 1.0, 1.0]]).tolist())
        [0.0, 0.0, 2.0, 2.0]
    """
    return Sparsify(keep, whole_number("at_least", at_least))


@recorded
def top_k(keep: float) -> Codec:
    """Send the entries of largest magnitude, and carry the rest over to the client's next update.

    For an update of `n` entries, each position that is sent takes about log2(n) bits, and each
    client stores `n` numbers between rounds, so it runs only in a job. `quantize` may follow it.
    The chain cannot end in a median, a trimmed mean, Krum or `secure`. If it keeps under half, the
    server damps the result, as described under `Codec`.

    Args:
        keep: The share of entries to send, above 0 and at most 1.

    Examples:
        The second entry is held back in the first round, and sent twice over in the second.

        >>> aggregator = cv.aggregators.chain(cv.aggregators.top_k(0.5))
        >>> def one_round(state, rows):  # a client's update is the sum of its rows
        ...     return state, {"mean": aggregator(cv.sequence_sum(rows))}
        >>> algorithm = cv.Algorithm(one_round, {})
        >>> run = cv.simulate(cv.Job(algorithm, cv.data.from_clients([[[3.0, 2.0]]]), rounds=2))
        >>> [line["mean"] for line in run.history]
        [[3.0, 0.0], [0.0, 4.0]]
    """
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
        """Draw one position from each of `count` nearly equal intervals, which avoids a shuffle.

        The intervals start at a random offset and wrap around, so all positions are equally likely.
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
        """Counts as 0 if half or more is kept, since the smaller half holds little of the norm."""
        return super()._variance(size, clients) if self._keep < 0.5 else 0.0

    def encode(self, vector: Array, shared: Array, own: Array) -> Message:
        positions = largest(vector, self.count(len(vector)))
        packed = pack(in_eighths(positions.astype(np.uint32)), len(vector).bit_length())
        return {"values": vector[positions], "positions": packed}

    def decode(self, message: Message, size: int, shared: Array) -> Array:
        values = message["values"]
        positions = unpack(message["positions"], size.bit_length()).ravel()[: len(values)]
        return jnp.zeros(size, values.dtype).at[positions].add(values, mode="drop")


@recorded
def mindspore(rate: float = 0.4, *, bits: int = 8) -> Codec:
    """Compress as MindSpore Federated does: a mask set by the round, then min-max quantization.

    As in the original, dropped entries are neither rescaled nor carried forward, so updates shrink
    to `rate` of their size, and there is no damping. The mask is not uniform: at rate 0.4, the
    first entry is kept in every round from 2 to 35,591. As a `download` it has no mask, and at 8
    bits sends a quarter of the bytes of `float32`.

    The mask and the rounding are those of `cv.compression.mindspore`. But this step encodes the
    update itself, not its product with `data_size`, so a code may differ by one.

    Args:
        rate: The share of entries to send. A rate that keeps none is refused.
        bits: The bits for each entry that is sent, from 1 to 8.

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.mindspore(0.5))
        >>> def one_round(state, rows):  # a client's update is the sum of its rows
        ...     return state, {"mean": aggregator(cv.sequence_sum(rows))}
        >>> algorithm = cv.Algorithm(one_round, {})
        >>> run = cv.simulate(cv.Job(algorithm, cv.data.from_clients([np.ones((1, 4))]), rounds=1))
        >>> sorted(run.history[0]["mean"])
        [0.0, 0.0, 1.0, 1.0]
    """
    return Mindspore(share_of("rate", rate), checked_bits(bits))


@dataclass(frozen=True)
class Mindspore(Codec):
    """MindSpore's codec. Its `shared` argument is the round's number. A download has no `rate`."""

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
        """Return the positions that are sent, and the index of the array that each belongs to."""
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
