"""Cutting a cohort into chunks, and merging their totals in a fixed order.

Chunks depend on the cohort and its data alone, and their totals always merge as the same tree. So
any number of threads or machines gives the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from covey.compiler.fold import Arrays
from covey.ir.randomness import Seeds
from covey.privacy.streams import Entropy

MAX_CHUNK_ROWS = 2048  # a chunk takes no further client once it has this many
CHUNKS = 8  # about so many at least: more would suit more cores, but each has a cost
_MAX_CHUNK_CLIENTS = 64
_MAX_BRANCH = 8  # chunks
_MAX_CHUNK_BYTES = 2**26  # of what its clients hold beside any rows that are in memory anyway

Total = list[Arrays]


@dataclass
class Chunk:
    """Clients by their `positions` in the cohort. For each, `own` has the inputs that differ.

    No chunk of its exchange has more clients than `capacity`. `failed` could not load their rows.
    """

    positions: list[int]
    seeds: Seeds
    own: list[list[Any]]
    capacity: int
    entropy: Entropy
    failed: dict[int, Exception] = field(default_factory=dict)


@dataclass
class ChunkResult:
    """The fold's total over so many `chunks`; and by position, separate outputs and failures."""

    total: Total
    bytes_up: int = 0
    outputs: dict[int, list[Any]] = field(default_factory=dict)
    left_out: dict[int, Exception] = field(default_factory=dict)
    chunks: int = 1


def chunk_capacity(cohort: int, bytes_each: int, parts: int = CHUNKS // 2) -> int:
    """The most clients that a chunk may have, if there are to be at least so many `parts`."""
    by_size = _MAX_CHUNK_BYTES // max(bytes_each, 1)
    return max(1, min(_MAX_CHUNK_CLIENTS, -(-cohort // parts), by_size))


def fewest_chunks(capacity: int) -> int:
    """About how many chunks the smallest cohort has that `chunk_capacity` gives this capacity."""
    return 1 if capacity == 1 else CHUNKS // 2


def cut(positions: Sequence[int], rows: Sequence[int], capacity: int) -> list[list[int]]:
    """Chunks of about equal work, the largest clients first so that none holds up the end."""
    target = min((sum(rows) + len(rows)) / CHUNKS, MAX_CHUNK_ROWS)
    chunks: list[list[int]] = []
    work = 0
    for size, position in largest_first(positions, rows):
        if not chunks or work + size / 2 >= target or len(chunks[-1]) == capacity:
            chunks.append([])
            work = 0
        chunks[-1].append(position)
        work += size + 1
    return chunks


def largest_first(positions: Sequence[int], rows: Sequence[int]) -> list[tuple[int, int]]:
    return sorted(zip(rows, positions, strict=True), key=lambda pair: -pair[0])


def evenly(positions: list[int], capacity: int) -> list[list[int]]:
    return [positions[start : start + capacity] for start in range(0, len(positions), capacity)]


def branches(chunks: int, workers: int) -> Iterator[range]:
    """Runs of chunks that a `Tree` takes merged. They shrink, so that the workers end together."""
    start = 0
    while start < chunks:
        most = min(max((chunks - start) // workers, 1), start & -start or _MAX_BRANCH, _MAX_BRANCH)
        yield range(start, start := start + 2 ** (most.bit_length() - 1))


class Tree:
    """Merges totals in pairs, then those in pairs, and so on, holding one for each level.

    A run of 2^k chunks that starts at a multiple of 2^k may come already merged.
    """

    def __init__(self, merge: Callable[[Total, Total], Total]) -> None:
        self._merge, self._levels = merge, list[tuple[Total, int]]()

    def add(self, total: Total, chunks: int = 1) -> None:
        while self._levels and self._levels[-1][1] == chunks:
            total, chunks = self._merge(self._levels.pop()[0], total), 2 * chunks
        self._levels.append((total, chunks))

    def total(self) -> Total:
        total = self._levels.pop()[0]
        while self._levels:
            total = self._merge(self._levels.pop()[0], total)
        return total
