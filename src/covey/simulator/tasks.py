"""An exchange's client side: how its cohort is cut into chunks, and how each of those is run."""

from collections.abc import Sequence

import jax

from covey.compiler.fold import Fold
from covey.compiler.plan import Exchange
from covey.data.clients import Unloaded
from covey.data.table import Rows
from covey.ir.program import Group
from covey.runtime.stages import Values
from covey.simulator import chunks, devices
from covey.simulator.chunks import Chunk, ChunkResult
from covey.simulator.fused import FusedTask, can_fuse
from covey.simulator.holdings import ClientValues
from covey.simulator.loading import loaded
from covey.simulator.stepped import SteppedTask
from covey.types.analysis import bytes_of


class ClientWork:
    """A user's Python function may not be safe to run twice at once, so then it `is_serial`."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, work = exchange, exchange.work
        self._fused = FusedTask(exchange) if can_fuse(exchange) else None
        self._stepped = SteppedTask(exchange)
        self.merge = jax.jit(Fold(exchange).merge, donate_argnums=0)
        self.is_serial = not all(equation.is_pure for equation in work.equations)
        broadcast = {*exchange.down, *exchange.context}
        held = [var for var in (*work.inputs, *exchange.separate) if var not in broadcast]
        self._bytes_each = sum(bytes_of(var.type.member) or 0 for var in held)

    def cut(
        self, client_values: ClientValues, positions: list[int], cohort: int
    ) -> tuple[Sequence[list[int]], int]:
        """Each chunk's positions, and their capacity, which goes by a usual `cohort`'s size."""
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
            capacity = min(
                self._fused.room(client_values.shared, self.loaded(first), bytes_each), cohort
            )
            return chunks.evenly(
                [p for _, p in chunks.largest_first(positions, rows)], capacity
            ), capacity
        if examples:  # whose sizes are not known yet
            capacity = chunks.chunk_capacity(cohort, bytes_each, chunks.CHUNKS)
            return chunks.evenly(positions, capacity), capacity
        capacity = chunks.chunk_capacity(cohort, bytes_each)
        return chunks.cut(positions, rows, capacity), capacity

    def differing(self, client_values: ClientValues) -> Group:
        return tuple(var for var in self.exchange.work.inputs if var not in client_values.shared)

    def loaded(self, chunk: Chunk) -> Chunk:
        return loaded(chunk, devices.is_too_large if self._fused else lambda table: False)

    def run(self, shared: Values, chunk: Chunk) -> ChunkResult:
        """The chunk must be `loaded`."""
        result = self._fused(shared, chunk) if self._fused and chunk.positions else None
        result = result or self._stepped(shared, chunk)
        result.left_out |= chunk.failed
        return result
