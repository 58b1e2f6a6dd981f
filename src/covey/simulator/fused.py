"""A chunk of clients as one compiled loop, which is where the simulator's speed comes from.

Rows stay in their table, and each batch is gathered by row number. Counts of clients and of steps
are data, so only the size of a short last batch needs code of its own.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey import types
from covey.compiler.fold import Arrays, Fold
from covey.compiler.plan import Exchange
from covey.data.table import Rows, Table
from covey.ir import intrinsics as op
from covey.ir import randomness
from covey.ir.batching import epochs_for, row_order
from covey.ir.bodies import TracedBody
from covey.ir.callbacks import cause_of
from covey.ir.mechanisms import NOISY
from covey.ir.outcome import Unmet
from covey.ir.precision import full_precision
from covey.ir.program import Var
from covey.ir.trees import Array
from covey.simulator.chunks import ChunkResult
from covey.simulator.holdings import Holdings
from covey.simulator.loops import Batching, View, run_equation
from covey.types.analysis import tensors

_MAX_BATCH_SIZES = 32  # beyond so many, compiling each only when it is met starts sooner
_XLA_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # chunks keep the cores busy already
    "xla_cpu_copy_insertion_use_region_analysis": True,  # updates more weights in place
    "xla_cpu_prefer_vector_width": 512,  # where the processor has such registers
}

ChunkRunner = Callable[[Sequence[int]], ChunkResult]


def can_fuse(exchange: Exchange) -> bool:
    """Whether the task is traced code with no noise, whose loops and outputs have fixed shapes."""
    task = exchange.work
    states = [var for e in task.equations if e.intrinsic is op.REDUCE for var in e.results]
    return (
        all(isinstance(body, TracedBody) for e in task.equations for body in e.bodies)
        and not any(equation.intrinsic in NOISY for equation in task.equations)
        and all(
            e.operands[0][0] in task.inputs for e in task.equations if e.intrinsic is op.BATCHES
        )
        and not any(map(_is_sequence, exchange.separate))
        and all(tensors(v.type)[0].fixed_shape is not None for v in (*states, *exchange.separate))
    )


class FusedTask:
    def __init__(self, exchange: Exchange) -> None:
        equations = exchange.work.equations
        self._exchange, self._fold = exchange, Fold(exchange)
        self._sequences = [var for var in exchange.work.inputs if _is_sequence(var)]
        self._keys = [e for e in equations if e.intrinsic is op.KEY]
        self._batchings = [e for e in equations if e.intrinsic is op.BATCHES]
        requirements = [e for e in equations if e.intrinsic is op.REQUIRE]
        # Testing each update for NaN costs a tenth of a round, so the chunk's total is tested.
        self._requirements = [e for e in requirements if not e.settings["spoils_total"]]
        self._tests_total = len(self._requirements) < len(requirements)
        self._compiled: dict[Any, tuple[Callable[..., Any], int]] = {}

    def prepare(
        self, holdings: Holdings, positions: Sequence[int], capacity: int, stepped: ChunkRunner
    ) -> ChunkRunner:
        """A function that runs a chunk of these clients, or leaves it to `stepped` if it cannot."""
        reads = [var for var in self._exchange.work.inputs if not _is_sequence(var)]
        shared = [var for var in reads if var in holdings.shared]
        own = [var for var in reads if var not in holdings.shared]
        tables = [_table_of(holdings, var, positions) for var in self._sequences]
        if any(len({holdings.own[v][p].shape for p in positions}) > 1 for v in own):
            return stepped
        found = {var: table for var, table in zip(self._sequences, tables, strict=True) if table}
        if len(found) < len(tables):
            return stepped
        batchings = tuple(
            Batching.of(e, found[e.operands[0][0]], capacity) for e in self._batchings
        )
        if any(len(batching.short) > _MAX_BATCH_SIZES for batching in batchings):
            return stepped

        with full_precision():
            common = jax.device_put([holdings.shared[var] for var in shared])
        common = common, [table.on_device for table in found.values()]

        def arguments(chunk: Sequence[int]) -> Any:
            return (*common, *self._pack(holdings, chunk, own, batchings, capacity))

        example = arguments(positions[:1])
        identity = batchings, tuple(x.shape for x in jax.tree.leaves(example))
        if identity not in self._compiled:
            self._compiled[identity] = self._compile(shared, own, batchings, example)
        compiled, bytes_each = self._compiled[identity]

        def run(chunk: Sequence[int]) -> ChunkResult:
            try:
                with full_precision():
                    total, failures, outputs = jax.block_until_ready(compiled(*arguments(chunk)))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if cause_of(error) is error:
                    raise
                return stepped(chunk)  # a model in Python raised, at some client
            failures = np.asarray(failures)
            if self._tests_total and not _is_finite(total):
                return stepped(chunk)  # which finds out who is to blame
            return self._unpack(chunk, total, failures, outputs, bytes_each)

        return run

    def _pack(
        self,
        holdings: Holdings,
        chunk: Sequence[int],
        own: list[Var],
        batchings: tuple[Batching, ...],
        capacity: int,
    ) -> tuple[Any, ...]:
        """A chunk's own arguments, each padded to a size that is the same for every chunk."""
        seeds = holdings.seeds[chunk]
        stacked = [np.stack([holdings.own[var][p] for p in chunk]) for var in own]
        stacked += [randomness.keys(seeds, e.settings["draw"]) for e in self._keys]
        spans = {
            var: np.array([(r.start, len(r)) for r in map(holdings.own[var].__getitem__, chunk)])
            for var in self._sequences
        }
        orders = []
        for equation, batching in zip(self._batchings, batchings, strict=True):
            starts, counts = spans[equation.operands[0][0]].T
            epochs = epochs_for(counts, batching.size, batching.epochs, batching.steps)
            lengths = counts * epochs
            order = row_order(seeds, counts, epochs, equation.settings["draw"])
            order = (order + np.repeat(starts, lengths)).astype(batching.index_dtype)
            firsts = np.cumsum(lengths) - lengths
            orders.append((_padded(order, batching.capacity), _padded(firsts, capacity)))
        return (
            [_padded(array, capacity) for array in stacked],
            [_padded(span, capacity) for span in spans.values()],
            orders,
            np.int64(len(chunk)),
            np.zeros(capacity, np.int32),
        )

    def _unpack(
        self, chunk: Sequence[int], total: Any, failures: Array, outputs: Arrays, bytes_each: int
    ) -> ChunkResult:
        result = ChunkResult(total)
        for i in np.flatnonzero(failures).tolist():
            equation = self._requirements[failures[i] - 1]
            result.left_out[chunk[i]] = Unmet.at(equation, equation.settings["reason"])
        result.bytes_up = bytes_each * (len(chunk) - len(result.left_out))
        for var, stack in zip(self._exchange.separate, map(np.asarray, outputs), strict=True):
            for i, position in enumerate(chunk):
                result.outputs.setdefault(position, {})[var] = np.array(stack[i])
        return result

    def _compile(
        self, shared: list[Var], own: list[Var], batchings: tuple[Batching, ...], example: Any
    ) -> tuple[Callable[..., Any], int]:
        """The loop over a chunk, and the bytes that it sees each client upload."""
        exchange, bytes_each = self._exchange, 0
        stacked_vars = [*own, *(e.results[0] for e in self._keys)]

        def loop(*arguments: Any) -> Any:
            common, tables, stacked, spans, orders, count, no_failures = arguments

            def one_client(i: Array, carry: Any) -> Any:
                nonlocal bytes_each
                total, failures, outputs = carry
                values = dict(zip(shared, common, strict=True))
                values |= {var: x[i] for var, x in zip(stacked_vars, stacked, strict=True)}
                for var, columns, span in zip(self._sequences, tables, spans, strict=True):
                    values[var] = View(columns, span[i, 0], span[i, 1])
                for e, batching, (order, firsts) in zip(
                    self._batchings, batchings, orders, strict=True
                ):
                    rows = values[e.operands[0][0]]
                    values[e.results[0]] = replace(
                        rows, start=firsts[i], order=order, batching=batching
                    )
                for equation in exchange.work.equations:
                    run_equation(equation, values)
                bytes_each = sum(values[v].size * values[v].dtype.itemsize for v in exchange.up)

                failure = jnp.int32(0)
                for number, e in reversed(list(enumerate(self._requirements, 1))):
                    failure = jnp.where(values[e.operands[0][0]], failure, number)
                added = self._fold.accumulate(total, [values[var] for var in exchange.aggregated])
                total = jax.tree.map(functools.partial(jnp.where, failure == 0), added, total)
                kept = zip(outputs, exchange.separate, strict=True)
                outputs = [stack.at[i].set(values[var]) for stack, var in kept]
                return total, failures.at[i].set(failure), outputs

            blanks = [
                jnp.zeros((len(no_failures), *(t.fixed_shape or ())), t.numpy)
                for var in exchange.separate
                for t in tensors(var.type)
            ]
            return lax.fori_loop(0, count, one_client, (self._fold.zero(), no_failures, blanks))

        with full_precision():
            return jax.jit(loop).lower(*example).compile(_XLA_OPTIONS), bytes_each


def _is_finite(total: list[Arrays]) -> bool:
    return all(np.isfinite(np.asarray(array)).all() for part in total for array in part)


def _is_sequence(var: Var) -> bool:
    return isinstance(var.type.member, types.Sequence)


def _table_of(holdings: Holdings, var: Var, positions: Sequence[int]) -> Table | None:
    """The table that holds every client's sequence, if one does."""
    first = holdings.own[var][positions[0]] if var in holdings.own else None
    return first.table if isinstance(first, Rows) else None


def _padded(array: Array, length: int) -> Array:
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
