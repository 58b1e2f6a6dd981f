"""One client's equations inside the compiled loop, where sequences are views of a table."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax import lax

from covey.compiler.fold import Arrays
from covey.data.table import Table
from covey.ir import intrinsics as op
from covey.ir.bodies import PortableBody
from covey.ir.program import Equation, Var
from covey.ir.trees import Array
from covey.simulator.chunks import MAX_CHUNK_ROWS


@dataclass(frozen=True)
class Batching:
    """The batch sizes that a table's parties need: `size` if any has a `full` one, and `short`."""

    size: int
    epochs: int
    full: bool
    short: tuple[int, ...]
    capacity: int
    index_dtype: Any

    @classmethod
    def of(cls, equation: Equation, table: Table) -> "Batching":
        largest, epochs = int(table.distinct_sizes[-1]), equation.settings["epochs"]
        size = equation.settings["size"] or largest + 1
        short = tuple(sorted(set((table.distinct_sizes % size).tolist()) - {0}))
        capacity = (MAX_CHUNK_ROWS + largest) * epochs
        index_dtype = np.int32 if table.bounds[-1] < 2**31 else np.int64
        return cls(size, epochs, size <= largest, short, capacity, index_dtype)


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
        def take(rows: Array, state: Arrays) -> Arrays:
            element: Arrays = [_take(column, rows) for column in self.columns]
            for function in self.maps:
                element = function(element)
            return list(step(state, element))

        batching = self.batching
        if not len(self.columns[0]):
            return state
        if batching is None:
            return list(lax.fori_loop(self.start, self.start + self.count, take, list(state)))
        whole, rest = lax.div(self.count, batching.size), lax.rem(self.count, batching.size)

        def epoch(number: Array, state: Arrays) -> Arrays:
            def batch(size: int, i: Array, state: Arrays) -> Arrays:
                first = self.start + number * self.count + i * batching.size
                rows = lax.dynamic_slice_in_dim(
                    self.order, first, size, allow_negative_indices=False
                )
                return take(rows, state)

            if batching.full:
                state = lax.fori_loop(0, whole, functools.partial(batch, batching.size), state)
            # A loop of one step or none updates in place, where a branch would copy.
            for size in batching.short:
                end = whole + (rest == size)
                state = lax.fori_loop(whole, end, functools.partial(batch, size), state)
            return state

        if batching.epochs == 1:
            return epoch(0, list(state))
        return list(lax.fori_loop(0, batching.epochs, epoch, list(state)))


def run_equation(equation: Equation, values: dict[Var, Any]) -> None:
    """Evaluate an equation that has a body. The others were settled before the loop."""
    if not equation.bodies:
        return
    (body,) = equation.bodies
    assert isinstance(body, PortableBody)
    *others, args = [[values[var] for var in group] for group in equation.operands]
    if equation.intrinsic is op.MAP:
        results = body.stage(*args)
    elif equation.intrinsic is op.SEQUENCE_MAP:
        ((view,),) = others
        results = [replace(view, maps=(*view.maps, lambda item: body.stage(*item, *args)))]
    else:
        initial, (view,) = others
        results = view.reduce(lambda state, item: body.stage(*state, *item, *args), initial)
    values.update(zip(equation.results, results, strict=True))


def _take(column: Array, rows: Array) -> Array:
    return column.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
