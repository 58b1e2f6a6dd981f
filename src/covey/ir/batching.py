"""Which rows make up each of a party's batches."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.ir.randomness import Seeds, derive


def epochs_for(counts: Any, size: int, epochs: int, steps: int | None) -> NDArray[np.int64]:
    """How many passes each party starts over its rows: `epochs`, or enough for `steps` batches."""
    counts = np.atleast_1d(counts).astype(np.int64)
    if steps is None:
        return np.full(len(counts), epochs)
    batches = np.maximum(-(-counts // size), 1)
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


def _counting(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    """0, 1, 2 and so on, starting again after each length."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def stacked(rows: Iterable[Sequence[Any]]) -> list[NDArray[Any]]:
    """The columns of a sequence whose elements are flat tuples."""
    return [np.stack(column) for column in zip(*rows, strict=True)]
