"""One client's equations inside the compiled loop, where sequences are views of a table."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.compiler.fold import Arrays
from covey.data.table import Table
from covey.ir import intrinsics as op
from covey.ir.program import Equation, Var
from covey.ir.trees import Array
from covey.simulator.chunks import MAX_CHUNK_ROWS

MAX_BATCH_SIZES = 32  # with more, it is quicker to compile each size when it first occurs


@dataclass(frozen=True)
class Batching:
    """The shapes to compile for one `batches` equation over a table.

    `full` says whether any party has a batch of the full `size`, and `short` lists the sizes of
    last batches. `capacity` is the most row indices that a chunk can need.
    """

    size: int
    epochs: int
    steps: int | None
    full: bool
    short: tuple[int, ...]
    capacity: int
    index_dtype: Any
    pad: bool
    drop_last: bool

    @classmethod
    def of(cls, equation: Equation, table: Table, clients: int, is_wide: bool) -> "Batching":
        """The batching for chunks of at most `clients` clients.

        `is_wide` says that clients run side by side, so that `MAX_CHUNK_ROWS` does not limit a
        chunk.
        """
        epochs, steps, size = (equation.settings[name] for name in ("epochs", "steps", "size"))
        sizes, rows = table.distinct_sizes, len(table.columns[0])
        largest = int(sizes[-1])
        if table.expected is None:
            if size and _has_most_remainders(sizes, size):
                sizes, largest = np.arange(size), max(largest, size)
            most = MAX_CHUNK_ROWS + max(largest, MAX_CHUNK_ROWS)  # the same for most partitions
            rows = min(rows, clients * largest) if is_wide else most
        elif np.isin(sizes, [0, *table.expected]).all():
            sizes, largest = table.expected, min(int(table.expected[-1]), rows)
        else:  # any size may come, and compiling again for each would take longer than all at once
            sizes, largest = np.arange(min(size or rows, rows) + 1), rows
        size = size or largest + 1
        short = tuple(sorted(set((sizes[sizes <= largest] % size).tolist()) - {0}))
        capacity = rows * epochs + clients * (steps or 0) * min(size, largest)
        index_dtype = np.int32 if table.bounds[-1] < 2**31 else np.int64
        pad, drop_last = equation.settings["pad"], equation.settings.get("drop_last", False)
        needed = (True, ()) if pad else (size <= largest, () if drop_last else short)
        capacity *= 1 + bool(drop_last and steps)  # up to half of each pass is dropped
        return cls(size, epochs, steps, *needed, capacity, index_dtype, pad, drop_last)


@dataclass(frozen=True)
class View:
    """A client's sequence inside the loop: `count` rows, or batches of them taken from `order`.

    `start` is a position in `order` if there is one, and in the columns otherwise.
    """

    columns: Arrays
    start: Array
    count: Array
    order: Array = None
    batching: Batching | None = None
    maps: tuple[Callable[[Arrays], Arrays], ...] = ()

    def reduce(self, step: Callable[[Arrays, Arrays], Arrays], state: Arrays) -> Arrays:
        def take(rows: Array, state: Arrays, *real: Array) -> Arrays:
            element: Arrays = [*(_take(column, rows) for column in self.columns), *real]
            for function in self.maps:
                element = function(element)
            return list(step(state, element))

        batching = self.batching
        if not len(self.columns[0]):
            return state
        if batching is None:
            return list(lax.fori_loop(self.start, self.start + self.count, take, list(state)))
        whole, rest = lax.div(self.count, batching.size), lax.rem(self.count, batching.size)
        if batching.pad:
            whole, rest = whole + (rest > 0), 0 * rest
        rest = 0 * rest if batching.drop_last else rest
        each = jnp.maximum(whole + (rest > 0), 1)  # batches in an epoch

        def epoch(number: Array, state: Arrays) -> Arrays:
            def batch(size: int, i: Array, state: Arrays) -> Arrays:
                first = self.start + number * self.count + i * batching.size
                if batching.pad:
                    places, last = jnp.arange(size), self.count - i * size - 1
                    rows = _take(self.order, first + jnp.minimum(places, last))
                    return take(rows, state, places <= last)
                rows = lax.dynamic_slice_in_dim(
                    self.order, first, size, allow_negative_indices=False
                )
                return take(rows, state)

            left = each if batching.steps is None else batching.steps - number * each
            if batching.full:
                end = whole if batching.steps is None else lax.min(whole, left)
                state = lax.fori_loop(0, end, functools.partial(batch, batching.size), state)
            # A loop of one step or none updates in place, where a branch would copy.
            for size in batching.short:
                end = whole + ((rest == size) & (left > whole))
                state = lax.fori_loop(whole, end, functools.partial(batch, size), state)
            return state

        if batching.epochs == 1 and batching.steps is None:
            return epoch(0, list(state))
        epochs = batching.epochs if batching.steps is None else -(-batching.steps // each)
        return list(lax.fori_loop(0, epochs, epoch, list(state)))


def _has_most_remainders(sizes: Array, size: int) -> bool:
    """Whether most short batch sizes occur. All are then compiled, to share cached code."""
    return size <= MAX_BATCH_SIZES and len(set((sizes % size).tolist()) - {0}) >= 0.6 * (size - 1)


def run_equation(equation: Equation, values: dict[Var, Any], side_by_side: bool) -> None:
    """Evaluate an equation that has a body. The others were settled before the loop."""
    if not equation.bodies:
        return
    (body,) = equation.bodies
    call = body.eagerly if side_by_side else body.stage
    *others, args = [[values[var] for var in group] for group in equation.operands]
    if equation.intrinsic is op.MAP:
        results = call(*args)
    elif equation.intrinsic is op.SEQUENCE_MAP:
        ((view,),) = others
        results = [replace(view, maps=(*view.maps, lambda item: call(*item, *args)))]
    else:
        initial, (view,) = others
        results = view.reduce(lambda state, item: call(*state, *item, *args), initial)
    values.update(zip(equation.results, results, strict=True))


def _take(column: Array, rows: Array) -> Array:
    return column.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
