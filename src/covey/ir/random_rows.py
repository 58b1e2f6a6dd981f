"""Rows whose values are drawn anew each time that they are read, as under data augmentation.

The reference interpreter and the stage runner both read them through this module, so a simulation
and a real site make the same draws.
"""

import abc
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir.program import Equation, Program
from covey.ir.randomness import Seeds, derive, passes
from covey.types import CLIENTS

_TRANSFORMS = 2**32 + 1  # the label of their seed, beyond the draws of any program
_ROWS_AT_ONCE = 256
_IN_PASSES = op.BATCHES, op.NOISY_STEPS


class RandomRows(abc.ABC):
    """A party's rows, which are read on demand, and whose values depend on a seed."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def draw(
        self, batches: Iterable[NDArray[np.int64]], seed: Seeds
    ) -> Iterator[list[NDArray[Any]]]:
        """One pass: the columns for each batch of row numbers. The same arguments give the same."""

    def blocks(self, seed: Seeds) -> Iterator[list[NDArray[Any]]]:
        """One draw of all rows in their order, as the columns of one block after another."""
        return self.draw(_cut(np.arange(len(self)), _ROWS_AT_ONCE), seed)

    def batches(
        self, seed: Seeds, pad: bool, **settings: Any
    ) -> Iterator[tuple[NDArray[Any], ...]]:
        """The result of a `batches` equation for the party with this seed."""
        draw, orders = settings["draw"], passes(seed, len(self), **settings)
        own = derive(derive(seed, _TRANSFORMS), 0 if draw is None else draw + 1)
        drawn = (self.draw(batches, derive(own, i)) for i, batches in enumerate(orders))
        for columns in itertools.islice(itertools.chain.from_iterable(drawn), settings["steps"]):
            if pad:
                places, rows = np.arange(settings["size"]), len(columns[0])
                yield *(column[places.clip(max=rows - 1)] for column in columns), places < rows
            else:
                yield tuple(columns)

    def elements(self, seed: Seeds) -> Iterator[tuple[Any, ...]]:
        for columns in self.blocks(derive(seed, _TRANSFORMS)):
            yield from zip(*columns, strict=True)

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        return self.elements(np.zeros((), np.uint64))


class UnloadedRows(abc.ABC):
    """A party's rows, of which only loading tells whether they are random."""

    __slots__ = ()

    @abc.abstractmethod
    def load(self) -> RandomRows | list[NDArray[Any]]:
        """The rows if they are random, and otherwise their columns."""


def operand_for(equation: Equation, value: Any, seed: Seeds) -> Any:
    """`value` as `equation` takes it. Random rows are drawn here, unless it makes passes."""
    if isinstance(value, UnloadedRows):
        value = value.load()
        if not isinstance(value, RandomRows):
            return list(zip(*value, strict=True))
    if isinstance(value, RandomRows) and equation.intrinsic not in _IN_PASSES:
        return list(value.elements(seed))
    return value


def refuse_reused_draws(program: Program) -> None:
    """Raises if the program would make several passes over one draw of its clients' rows."""
    drawn = set(program.inputs_at(CLIENTS))
    for equation in program.equations:
        if equation.intrinsic is op.SEQUENCE_MAP and equation.operands[0][0] in drawn:
            drawn.update(equation.results)
        if equation.intrinsic not in _IN_PASSES:
            continue
        (rows,) = equation.operands[0 if equation.intrinsic is op.BATCHES else 1]
        passes = equation.settings["steps"] or equation.settings["epochs"]
        if passes > 1 and rows in drawn and rows not in program.inputs:
            raise mistake(
                "the data set has random transforms, but these epochs would all see one draw",
                "They pass over the result of cv.sequence_map, which is computed once a round.",
                "Map the batches instead of the rows, or move that function into the data set.",
                at=equation.source,
            )


def _cut(rows: NDArray[np.int64], size: int) -> Iterator[NDArray[np.int64]]:
    return (rows[start : start + size] for start in range(0, len(rows), size))
