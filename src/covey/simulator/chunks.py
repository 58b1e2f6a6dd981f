"""Cutting a cohort into chunks, and running them on threads in a fixed order.

Chunks depend on the cohort and its data alone, never on the number of workers. Since their totals
are merged in order, any number of workers gives the same bits.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from typing import Any, TypeVar

from covey.compiler.fold import Arrays
from covey.ir.program import Var

MAX_CHUNK_ROWS = 2048  # a chunk takes no further client once it has this many
_MAX_CHUNK_CLIENTS = 64
_MAX_CHUNK_BYTES = 2**26  # of what its clients hold beside their rows
_CHUNKS = 8  # about so many at least: more would suit more cores, but each has a cost

T = TypeVar("T")


@dataclass
class ChunkResult:
    """The fold's total over a chunk; and by position in the cohort, outputs and failures."""

    total: list[Arrays]
    bytes_up: int = 0
    outputs: dict[int, dict[Var, Any]] = field(default_factory=dict)
    left_out: dict[int, Exception] = field(default_factory=dict)


def chunk_capacity(cohort: int, bytes_each: int) -> int:
    """The most clients that a chunk may have."""
    return max(1, min(_MAX_CHUNK_CLIENTS, -(-cohort // 4), _MAX_CHUNK_BYTES // max(bytes_each, 1)))


def cut(positions: Sequence[int], rows: Sequence[int], capacity: int) -> list[list[int]]:
    """Chunks of about equal work, the largest clients first so that none holds up the end."""
    target = min((sum(rows) + len(rows)) / _CHUNKS, MAX_CHUNK_ROWS)
    chunks: list[list[int]] = []
    work = 0
    for size, position in sorted(zip(rows, positions, strict=True), key=lambda pair: -pair[0]):
        if not chunks or work + size / 2 >= target or len(chunks[-1]) == capacity:
            chunks.append([])
            work = 0
        chunks[-1].append(position)
        work += size + 1
    return chunks


def in_order(
    pool: Executor, work: Callable[[Any], T], items: Iterable[Any], ahead: int
) -> Iterator[T]:
    """`map` on a pool, with at most `ahead` results in memory."""
    remaining = iter(items)
    pending: deque[Future[T]] = deque(
        pool.submit(work, item) for item in itertools.islice(remaining, ahead)
    )
    try:
        while pending:
            result = pending.popleft().result()
            pending.extend(pool.submit(work, item) for item in itertools.islice(remaining, 1))
            yield result
    finally:
        for future in pending:
            future.cancel()
