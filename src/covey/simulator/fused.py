"""A chunk of clients as one compiled loop, which is where the simulator's speed comes from.

Rows stay in their table, and each batch is gathered by row number. Counts of clients and of steps
are data, so only the size of a short last batch needs code of its own. On an accelerator, a chunk's
clients take their steps side by side.
"""

import functools
import os
import threading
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
from covey.ir import randomness, repeatable
from covey.ir.bodies import cause_of
from covey.ir.mechanisms import NOISY
from covey.ir.outcome import Unmet
from covey.ir.precision import full_precision
from covey.ir.program import Values, Var
from covey.ir.randomness import epochs_for, row_order
from covey.ir.trees import Array
from covey.simulator.chunks import Chunk, ChunkResult, fewest_chunks
from covey.simulator.loops import MAX_BATCH_SIZES, Batching, View, run_equation
from covey.types.analysis import tensors

_MAX_SIDE_BY_SIDE = 1024
_XLA_OPTIONS: dict[str, Any] = repeatable.OPTIONS | {
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",  # chunks keep the cores busy already
    "xla_cpu_copy_insertion_use_region_analysis": True,  # updates more weights in place
    "xla_cpu_prefer_vector_width": 512,  # where the processor has such registers
}


@functools.cache
def device_memory() -> int | None:
    """The accelerator's memory limit in bytes, however much is free. None on a CPU."""
    device = jax.devices()[0]
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")


def is_too_large(table: Table) -> bool:
    """Whether a table must stay in the host's memory, with each chunk's rows copied over."""
    limit = device_memory()
    return limit is not None and sum(column.nbytes for column in table.columns) > limit / 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def can_fuse(exchange: Exchange) -> bool:
    """Whether the task is traced code with no noise, whose loops and outputs have fixed shapes."""
    task = exchange.work
    states = [var for e in task.equations if e.intrinsic is op.REDUCE for var in e.results]
    return (
        all(equation.is_traceable for equation in task.equations)
        and not any(equation.intrinsic in NOISY for equation in task.equations)
        and all(
            e.operands[0][0] in task.inputs for e in task.equations if e.intrinsic is op.BATCHES
        )
        and not any(map(_is_sequence, exchange.separate))
        and all(map(_has_fixed_shape, (*states, *exchange.separate)))
    )


class FusedTask:
    def __init__(self, exchange: Exchange) -> None:
        equations = exchange.work.equations
        self._exchange = exchange
        self._sequences = [var for var in exchange.work.inputs if _is_sequence(var)]
        self._keys = [e for e in equations if e.intrinsic is op.KEY]
        self._batchings = [e for e in equations if e.intrinsic is op.BATCHES]
        requirements = [e for e in equations if e.intrinsic is op.REQUIRE]
        # Testing each update for NaN costs a tenth of a round, so the chunk's total is tested.
        self._requirements = [e for e in requirements if not e.settings["spoils_total"]]
        self._tests_total = len(self._requirements) < len(requirements)
        self._compiled, self._compiling = dict[Any, tuple[Any, int]](), threading.Lock()
        bodies = [body for e in (*equations, *exchange.aggregations) for body in e.bodies]
        self.side_by_side = device_memory() is not None and all(b.is_vectorizable for b in bodies)
        self._fold = Fold(exchange, self.side_by_side)

    def __call__(self, shared: Values, chunk: Chunk) -> ChunkResult | None:
        """Runs the chunk, or returns None if it must be run one client at a time."""
        if (prepared := self._prepared(shared, chunk)) is None:
            return None
        (compiled, bytes_each), arguments = prepared
        try:
            with full_precision():
                total, failures, outputs = jax.block_until_ready(compiled(*arguments))
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if cause_of(error) is error:
                raise
            return None  # a model in Python raised, at some client
        if self._tests_total and not _is_finite(total):
            return None  # to find out who is to blame
        return self._unpack(chunk.positions, total, np.asarray(failures), outputs, bytes_each)

    def room(self, shared: Values, one: Chunk, bytes_each: int) -> int:
        """How many clients like this `one` fit side by side in half the accelerator's memory."""
        prepared = self._prepared(shared, one) if one.positions else None
        if prepared is None:
            return 1
        used = prepared[0][0].memory_analysis()
        # Side by side, a loop keeps the old state beside the new, for clients that have finished.
        bytes_each += 2 * used.temp_size_in_bytes + used.output_size_in_bytes
        return int(np.clip((device_memory() or 0) // (2 * bytes_each), 1, _MAX_SIDE_BY_SIDE))

    def _prepared(self, shared: Values, chunk: Chunk) -> tuple[tuple[Any, int], Any] | None:
        """The compiled loop and its arguments."""
        inputs = self._exchange.work.inputs
        differing = [var for var in inputs if var not in shared]
        own = dict(zip(differing, zip(*chunk.own, strict=True), strict=True))
        if not all(var in own and isinstance(own[var][0], Rows) for var in self._sequences):
            return None
        rows = {var: own.pop(var) for var in self._sequences}
        if any(len({array.shape for array in arrays}) > 1 for arrays in own.values()):
            return None
        batchings = tuple(
            Batching.of(e, rows[e.operands[0][0]][0].table, chunk.capacity, self.side_by_side)
            for e in self._batchings
        )
        if any(len(batching.short) > MAX_BATCH_SIZES for batching in batchings):
            return None
        common = [var for var in inputs if var in shared]
        arguments = (
            [shared[var] for var in common],
            [each[0].table.on_device for each in rows.values()],
            *self._pack(chunk, own, rows, batchings),
        )
        identity = batchings, tuple(x.shape for x in jax.tree.leaves(arguments))
        with self._compiling:
            if identity not in self._compiled:
                try:
                    self._compiled[identity] = self._compile(common, [*own], batchings, arguments)
                except Exception:
                    if all(map(_has_fixed_shape, own)):
                        raise
                    return None  # these clients' sizes do not fit, but others' may
        return self._compiled[identity], arguments

    def _pack(
        self, chunk: Chunk, own: Values, rows: Values, batchings: tuple[Batching, ...]
    ) -> tuple[Any, ...]:
        """A chunk's own arguments, each padded to a size that is the same for every chunk."""
        seeds, capacity = chunk.seeds, chunk.capacity
        stacked = list(map(np.stack, own.values()))
        stacked += [randomness.keys(seeds, e.settings["draw"]) for e in self._keys]
        spans = {var: np.array([(r.start, len(r)) for r in each]) for var, each in rows.items()}
        orders = []
        for equation, batching in zip(self._batchings, batchings, strict=True):
            starts, counts = spans[equation.operands[0][0]].T
            epochs = epochs_for(
                counts, batching.size, batching.epochs, batching.steps, batching.drop_last
            )
            lengths = counts * epochs
            order = row_order(seeds, counts, epochs, equation.settings["draw"])
            order = (order + np.repeat(starts, lengths)).astype(batching.index_dtype)
            firsts = np.cumsum(lengths) - lengths
            orders.append((_padded(order, batching.capacity), _padded(firsts, capacity)))
        return (
            [_padded(array, capacity) for array in stacked],
            [_padded(span, capacity) for span in spans.values()],
            orders,
            np.int64(len(seeds)),
            np.zeros(capacity, np.int32),
        )

    def _unpack(
        self, positions: list[int], total: Any, failures: Array, outputs: Arrays, bytes_each: int
    ) -> ChunkResult:
        result = ChunkResult(total)
        for i in np.flatnonzero(failures).tolist():
            equation = self._requirements[failures[i] - 1]
            result.left_out[positions[i]] = Unmet.at(equation, equation.settings["reason"])
        result.bytes_up = bytes_each * (len(positions) - len(result.left_out))
        if stacks := list(map(np.asarray, outputs)):
            result.outputs = {p: [np.array(x[i]) for x in stacks] for i, p in enumerate(positions)}
        return result

    def _compile(
        self, shared: list[Var], own: list[Var], batchings: tuple[Batching, ...], example: Any
    ) -> tuple[Any, int]:
        """The loop over a chunk, and the bytes that it sees each client upload."""
        exchange, bytes_each = self._exchange, 0
        stacked_vars = [*own, *(e.results[0] for e in self._keys)]

        def loop(*arguments: Any) -> Any:
            common, tables, stacked, spans, orders, count, no_failures = arguments

            def work(i: Array) -> Any:
                nonlocal bytes_each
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
                    run_equation(equation, values, self.side_by_side)
                bytes_each = sum(values[v].size * values[v].dtype.itemsize for v in exchange.up)
                failure = jnp.int32(0)
                for number, e in reversed(list(enumerate(self._requirements, 1))):
                    failure = jnp.where(values[e.operands[0][0]], failure, number)
                groups = exchange.aggregated, exchange.separate
                return failure, *([values[var] for var in group] for group in groups)

            if self.side_by_side:
                places = jnp.arange(len(no_failures))
                failures, uploads, kept = jax.vmap(work)(places)
                is_real = places < count
                total = _total_of(self._fold, uploads, is_real & (failures == 0))
                return total, jnp.where(is_real, failures, 0), kept

            def add(i: Array, carry: Any) -> Any:
                total, failures, outputs = carry
                failure, upload, kept = work(i)
                added = self._fold.accumulate(total, upload)
                total = jax.tree.map(functools.partial(jnp.where, failure == 0), added, total)
                outputs = [stack.at[i].set(x) for stack, x in zip(outputs, kept, strict=True)]
                return total, failures.at[i].set(failure), outputs

            blanks = [
                jnp.zeros((len(no_failures), *(t.fixed_shape or ())), t.numpy)
                for var in exchange.separate
                for t in tensors(var.type)
            ]
            return lax.fori_loop(0, count, add, (self._fold.zero(), no_failures, blanks))

        # Sharing a product out among threads only pays while some core has no chunk.
        has_idle_cores = cores() > fewest_chunks(len(example[-1]))
        options = _XLA_OPTIONS | {"xla_cpu_multi_thread_eigen": has_idle_cores}
        with full_precision():
            return jax.jit(loop).lower(*example).compile(options), bytes_each


def _total_of(fold: Fold, uploads: Arrays, counted: Array) -> Any:
    """The total of the stacked uploads that are `counted`, merged half with half."""

    def alone(upload: Arrays, counts: Array) -> Any:
        zero = fold.zero()
        return jax.tree.map(
            functools.partial(jnp.where, counts), fold.accumulate(zero, upload), zero
        )

    def part(totals: Any, start: int, stop: int) -> Any:
        return jax.tree.map(lambda x: x[start:stop], totals)

    totals, size = jax.vmap(alone)(uploads, counted), len(counted)
    while half := size // 2:
        merge = jax.vmap(fold.merge, axis_size=half)
        merged = merge(part(totals, 0, half), part(totals, half, 2 * half))
        totals = jax.tree.map(lambda *x: jnp.concatenate(x), merged, part(totals, 2 * half, size))
        size -= half
    return jax.tree.map(lambda x: x[0], totals)


def _is_finite(total: list[Arrays]) -> bool:
    return all(np.isfinite(np.asarray(array)).all() for part in total for array in part)


def _has_fixed_shape(var: Var) -> bool:
    return tensors(var.type)[0].fixed_shape is not None


def _is_sequence(var: Var) -> bool:
    return isinstance(var.type.member, types.Sequence)


def _padded(array: Array, length: int) -> Array:
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded
