"""A chunk of clients run one by one, as a site runs them. This can run any task."""

import jax
import numpy as np

from covey.compiler.fold import Fold
from covey.compiler.plan import Exchange
from covey.ir.bodies import cause_of
from covey.ir.precision import full_precision
from covey.runtime.stages import StageRunner, Values
from covey.simulator.chunks import Chunk, ChunkResult


class SteppedTask:
    def __init__(self, exchange: Exchange) -> None:
        fold = Fold(exchange)
        self._exchange = exchange
        self._stage = StageRunner(exchange.work)
        self._zero, self._accumulate = jax.jit(fold.zero), jax.jit(fold.accumulate)

    def __call__(self, shared: Values, chunk: Chunk) -> ChunkResult:
        exchange = self._exchange
        differing = [var for var in exchange.work.inputs if var not in shared]
        with full_precision():
            result = ChunkResult(self._zero())
            for position, seed, own in zip(chunk.positions, chunk.seeds, chunk.own, strict=True):
                try:
                    values = shared | dict(zip(differing, own, strict=True))
                    values |= self._stage(values, seed, chunk.entropy.of_client(seed))
                    upload = [values[var] for var in exchange.aggregated]
                    kept = jax.block_until_ready([values[var] for var in exchange.separate])
                    result.total = jax.block_until_ready(self._accumulate(result.total, upload))
                except Exception as error:
                    result.left_out[position] = cause_of(error)
                    continue
                result.bytes_up += sum(np.asarray(values[var]).nbytes for var in exchange.up)
                result.outputs[position] = kept
        return result
