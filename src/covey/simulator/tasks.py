"""An exchange's client side: cutting it into chunks, and running those on threads."""

import itertools
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Protocol

import jax
import numpy as np

from covey import numerics
from covey.compiler.fold import Fold
from covey.compiler.plan import Exchange, known_bytes
from covey.data.clients import Unloaded
from covey.data.table import Rows
from covey.errors import whole_number
from covey.ir import allocator, repeatable
from covey.ir import intrinsics as op
from covey.ir.bodies import cause_of
from covey.ir.precision import full_precision
from covey.ir.program import Group, Values
from covey.ir.random_rows import RandomRows
from covey.runtime.stages import StageRunner
from covey.simulator import chunks, fused
from covey.simulator.caching import as_here
from covey.simulator.chunks import Chunk, ChunkResult, ClientValues, Total, Tree, loaded
from covey.simulator.fused import FusedTask, can_fuse
from covey.types import Tensor, Type
from covey.types.analysis import bytes_of


class SteppedTask:
    """Runs a chunk one client at a time, for work that `FusedTask` cannot take."""

    def __init__(self, exchange: Exchange) -> None:
        fold = Fold(exchange)
        self._exchange = exchange
        self._stage = StageRunner(exchange.work)
        self._zero, self._accumulate = repeatable.jit(fold.zero), repeatable.jit(fold.accumulate)
        self._begin = repeatable.jit(
            lambda *upload: fold.accumulate(fold.zero(), upload),
            donate_argnums=_to_donate(exchange, fold),
        )

    def __call__(self, shared: Values, chunk: Chunk) -> ChunkResult:
        exchange = self._exchange
        differing = [var for var in exchange.work.inputs if var not in shared]
        with full_precision():
            result = ChunkResult([])
            total: Total | None = None
            for position, seed, own in zip(chunk.positions, chunk.seeds, chunk.own, strict=True):
                try:
                    values = shared | dict(zip(differing, own, strict=True))
                    values |= self._stage(values, seed, chunk.entropy.of_client(seed))
                    kept = jax.block_until_ready([values[var] for var in exchange.separate])
                    bytes_up = sum(np.asarray(values[var]).nbytes for var in exchange.up)
                    upload = [values[var] for var in exchange.aggregated]
                    added = (
                        self._begin(*upload) if total is None else self._accumulate(total, upload)
                    )
                    total = jax.block_until_ready(added)
                except Exception as error:
                    result.left_out[position] = cause_of(error)
                    continue
                result.bytes_up += bytes_up
                result.outputs[position] = kept
            result.total = self._zero() if total is None else total
        return result


def _to_donate(exchange: Exchange, fold: Fold) -> list[int]:
    """The positions in a large upload of arrays that its total may overwrite.

    Each was made by compiled code for this client, and no other code can have kept it.
    """
    if fold.nbytes < numerics.LARGE_BYTES:
        return []
    compiled = {e for e in exchange.work.equations if e.intrinsic is op.MAP and e.is_traceable}
    others = set(exchange.work.equations) - compiled
    own = {var for e in compiled for var in e.results} - {*exchange.separate}
    own -= {var for e in others for var in e.reads}
    wanted, positions = Counter[Type](fold.types), []
    for position, var in enumerate(exchange.aggregated):
        if var in own and bytes_of(type := var.type.member) and wanted[type]:
            wanted[type] -= 1
            positions.append(position)
    return positions


class ClientWork:
    """The clients' side of one exchange, which it cuts into chunks and runs.

    `is_serial` says that it calls a user's Python function, which may not be thread-safe.
    `is_large` says that a total, of `total_bytes`, is so large that few must be alive at once.
    """

    def __init__(self, exchange: Exchange, vectorize: bool | None = None) -> None:
        self.exchange, work = exchange, exchange.work
        self._fused = FusedTask(exchange, vectorize) if can_fuse(exchange) else None
        self.is_vectorized = bool(self._fused and self._fused.side_by_side)
        self._stepped = SteppedTask(exchange)
        fold = Fold(exchange)
        self._merge, self.total_bytes = repeatable.jit(fold.merge, donate_argnums=0), fold.nbytes
        self.is_large = self.total_bytes >= numerics.LARGE_BYTES
        self.is_serial = not all(equation.is_pure for equation in work.equations)
        broadcast = {*exchange.down, *exchange.context}
        held = [var for var in (*work.inputs, *exchange.separate) if var not in broadcast]
        self._bytes_each = known_bytes(held)

    def tree(self) -> Tree:
        return Tree(self._merge, in_turn=self.is_large)

    def cut(
        self, client_values: ClientValues, positions: list[int], cohort: int
    ) -> tuple[Sequence[list[int]], int]:
        """Returns each chunk's positions, and the chunk capacity for the usual `cohort` size."""
        if not positions:
            return [[]], 1
        own = self.differing(client_values)
        first = client_values.chunk(positions[:1], own, 1)
        examples = [x.clients.table for x in first.own[0] if isinstance(x, Unloaded)]
        bytes_each = self._bytes_each + sum(x.nbytes for t in examples for x in t.columns)
        tables = [
            client_values.own[v]
            for v, x in zip(own, first.own[0], strict=True)
            if isinstance(x, Rows)
        ]
        rows = [sum(len(sequence[p]) for sequence in tables) for p in positions]
        if self._fused and self._fused.side_by_side:
            held = [x.table for x in first.own[0] if isinstance(x, Rows)]
            for table in filter(fused.is_too_large, held):  # whose rows come with each chunk
                bytes_each += sum(x.nbytes for x in table.columns) // (len(table.bounds) - 1)
            capacity = min(
                self._fused.room(client_values.shared, self.loaded(first), bytes_each), cohort
            )
            return chunks.evenly(
                [p for _, p in chunks.largest_first(positions, rows)], capacity
            ), capacity
        lazy = [
            client_values.own[var]
            for var, x in zip(own, first.own[0], strict=True)
            if isinstance(x, Unloaded)
        ]
        if self.is_large and not self._fused:  # so that no worker holds a total while it trains
            cohort = 1
        if len(lazy) == 1 and not self._fused and lazy[0][positions[0]].size is not None:
            rows = [count + lazy[0][p].size for count, p in zip(rows, positions, strict=True)]
        elif examples:  # whose sizes may not be known yet
            capacity = chunks.chunk_capacity(cohort, bytes_each, chunks.CHUNKS)
            return chunks.evenly(positions, capacity), capacity
        capacity = chunks.chunk_capacity(cohort, bytes_each)
        parts = chunks.CHUNKS * (1 if self._fused else 4)  # beside stepping, a chunk costs little
        one = replace(first, capacity=capacity)
        group = self._fused.group_size(client_values.shared, one) if self._fused else 1
        return chunks.cut(positions, rows, capacity, parts, group), capacity

    def differing(self, client_values: ClientValues) -> Group:
        return tuple(var for var in self.exchange.work.inputs if var not in client_values.shared)

    def loaded(self, chunk: Chunk) -> Chunk:
        return loaded(chunk, fused.is_too_large if self._fused else lambda table: False)

    def run(self, shared: Values, chunk: Chunk) -> ChunkResult:
        """Runs a chunk that `loaded` has prepared, as one compiled loop if possible."""
        is_in_tables = not any(isinstance(x, RandomRows) for own in chunk.own for x in own)
        is_ready = chunk.positions and is_in_tables
        result = self._fused(shared, chunk) if self._fused and is_ready else None
        result = result or self._stepped(shared, chunk)
        result.left_out |= chunk.failed
        return result


class Workers(Protocol):
    def run(
        self, task: ClientWork, shared: Values, count: int, chunk: Callable[[int], Chunk]
    ) -> Iterator[ChunkResult]:
        """Runs `count` chunks, and yields their results in order, ready for a `Tree`."""


class Threads:
    """Runs chunks on a thread pool. The caller's thread loads rows, a few chunks ahead."""

    def __init__(self, count: int | None = None) -> None:
        count = fused.cores() if count is None else whole_number("workers", count)
        self._count = 1 if fused.device_memory() else count  # one chunk fills an accelerator
        self._pool = ThreadPoolExecutor(self._count, "covey")  # which end when it is collected

    def run(
        self, task: ClientWork, shared: Values, count: int, chunk: Callable[[int], Chunk]
    ) -> Iterator[ChunkResult]:
        chunks = (task.loaded(chunk(number)) for number in range(count))
        if task.is_large:  # compiling leaves tens of megabytes in small freed blocks
            allocator.trim()
        if task.is_serial:
            yield from (task.run(shared, each) for each in chunks)
            return
        shared, pending = on_device(shared), deque[Future[ChunkResult]]()
        most = chunks_at_once(self._count, task.total_bytes)
        try:
            for _ in range(count):
                for each in itertools.islice(chunks, most - len(pending)):
                    pending.append(self._pool.submit(as_here(task.run), shared, each))
                yield pending.popleft().result()
        finally:
            for future in pending:
                future.cancel()


def chunks_at_once(workers: int, total_bytes: int) -> int:
    """How many chunks may be running, or waiting with their totals for an earlier one to finish."""
    fewest = workers + (workers - 1) // 2
    return max(fewest, min(3 * workers, 2 * numerics.LARGE_BYTES // max(total_bytes, 1)))


def on_device(shared: Values) -> Values:
    """Copies the shared arrays to the device once, so that each chunk need not."""
    numbers = {
        var: x
        for var, x in shared.items()
        if isinstance(var.type.member, Tensor) and x.dtype.kind != "U"
    }
    with full_precision():
        return shared | dict(zip(numbers, jax.device_put([*numbers.values()]), strict=True))
