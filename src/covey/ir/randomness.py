"""Where random values and shuffles come from: a hash of the seed, round, party and draw.

It is repeatable and statistically sound, but no secret: whoever knows the seed knows every draw.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Seeds = NDArray[np.uint64]


def derive(seeds: Any, labels: Any) -> Seeds:
    """An independent seed for each pair of seed and label, by the SplitMix64 mixer."""
    with np.errstate(over="ignore"):
        step = (np.asarray(labels, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        bits = np.asarray(seeds, np.uint64) + step
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return np.asarray(bits ^ (bits >> np.uint64(31)))


def root_seed(seed: int) -> Seeds:
    """Turn a user's integer seed, of any size, into a 64-bit one."""
    return np.asarray(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


def server_seed(seed: Seeds) -> Seeds:
    return derive(seed, 0)


def client_seeds(seed: Seeds, clients: Any) -> Seeds:
    """A seed for each client, by its position in the whole population."""
    return derive(derive(seed, 1), clients)


def keys(seeds: Seeds, draw: int) -> NDArray[np.uint32]:
    """A JAX key for each party's seed, along a new last axis."""
    bits = derive(seeds, draw)
    return np.stack([bits >> np.uint64(32), bits & np.uint64(2**32 - 1)], -1).astype(np.uint32)


def epochs_for(
    counts: Any, size: int, epochs: int, steps: int | None, drop_last: bool = False
) -> NDArray[np.int64]:
    """How many passes each party starts over its rows: `epochs`, or enough for `steps` batches."""
    counts = np.atleast_1d(counts).astype(np.int64)
    if steps is None:
        return np.full(len(counts), epochs)
    batches = np.maximum(counts // size if drop_last else -(-counts // size), 1)
    passes: NDArray[np.int64] = -(-steps // batches)
    return passes


def row_order(
    seeds: Seeds, counts: Any, epochs: NDArray[np.int64], draw: int | None
) -> NDArray[np.int64]:
    """Row numbers for every epoch of every party, end to end; shuffled unless `draw` is None."""
    lengths = np.repeat(counts, epochs)
    rows = _counting(lengths)
    if draw is None:
        return rows
    epoch_seeds = derive(np.repeat(derive(seeds, draw), epochs), _counting(epochs))
    ranks = derive(np.repeat(epoch_seeds, lengths), rows)
    # One sort, by the epoch in the highest bits and then by the rank, is far faster than two.
    bits = len(lengths).bit_length()
    passes = np.repeat(np.arange(len(lengths), dtype=np.uint64), lengths)
    return rows[np.argsort(passes << (64 - bits) | ranks >> bits)]


def passes(
    seed: Seeds,
    count: int,
    size: int | None,
    epochs: int,
    steps: int | None,
    draw: int | None,
    drop_last: bool = False,
) -> list[list[NDArray[np.int64]]]:
    """The row numbers of one party's batches, epoch by epoch. The last may go beyond `steps`."""
    size = size or max(count, 1)
    started = epochs_for(count, size, epochs, steps, drop_last)
    orders = row_order(seed, count, started, draw).reshape(started[0], count)
    starts = range(0, count - count % size * drop_last, size)
    return [[order[start : start + size] for start in starts] for order in orders]


def _counting(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """0, 1, 2 and so on, starting again after each length."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def stacked(rows: Iterable[Sequence[Any]]) -> list[NDArray[Any]]:
    """The columns of a sequence whose elements are flat tuples."""
    return [np.stack(column) for column in zip(*rows, strict=True)]
