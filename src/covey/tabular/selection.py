"""Which rows and columns a question is about, and those rows at one site."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.cells import MISSING, Cells, Coded
from covey.tabular.expressions import (
    Expression,
    Name,
    Numbers,
    categories_of,
    columns_in,
    evaluated,
    parts_of,
    type_of,
    written,
)
from covey.tabular.schema import MAX_COLUMNS, Column, Frozen, Schema, Text, TextList, name_key

MAX_FILTERS = 100
Derived = Annotated[dict[Text, Expression], msgspec.Meta(max_length=MAX_COLUMNS)]
Filters = Annotated[tuple[Expression, ...], msgspec.Meta(max_length=MAX_FILTERS)]


def check_filter(condition: Expression, stored: dict[str, Column]) -> None:
    if (kind := type_of(condition, stored)) != "condition":
        raise CoveyError(f"it is a {kind}, where a condition such as `age >= 40` is needed")


def column_of(expression: Expression, stored: dict[str, Column]) -> Column:
    """The column that an expression gives. A condition is a number, 0 or 1."""
    if not columns_in(expression):
        raise CoveyError("it uses no column. Write a column's name without quotes.")
    kind = type_of(expression, stored)
    if isinstance(expression, Name):
        return stored[expression.name]
    if kind == "condition":
        return Column("number", range=(0, 1))
    return Column(kind, categories_of(expression, stored) if kind == "category" else None)


class Selection(Frozen, frozen=True, dict=True):
    """The rows that meet every condition in `where`, and their `columns`.

    Each of those is in `derived` or else stored. `schema` has all the stored columns that are
    needed, and expressions refer to no others.
    """

    schema: Schema
    columns: TextList
    derived: Derived = {}
    where: Filters = ()

    def check(self) -> None:
        """Raise unless every name and every expression is valid."""
        names = {*self.schema.columns, *self.derived}
        if len(set(map(name_key, names))) < len(names) or len(self.kinds) < len(self.columns):
            raise CoveyError("it has two columns of one name")
        for expression in self.derived.values():
            column_of(expression, self.schema.columns)
        for condition in self.where:
            parts_of(condition)
            check_filter(condition, self.schema.columns)

    @functools.cached_property
    def kinds(self) -> dict[str, Column]:
        return {
            name: column_of(self.expression(name), self.schema.columns) for name in self.columns
        }

    def of_kind(self, *kinds: str) -> list[str]:
        return [name for name, column in self.kinds.items() if column.kind in kinds]

    def expression(self, name: str) -> Expression:
        return self.derived.get(name) or Name(name)

    def is_condition(self, name: str) -> bool:
        return type_of(self.expression(name), self.schema.columns) == "condition"

    def is_calculated(self, name: str) -> bool:
        """Whether a column has arithmetic that may give no finite result."""
        parts = parts_of(self.expression(name))
        return any(getattr(x, "operator", "") in ("log", "sqrt", "/", "**") for x in parts)

    def sources(self, names: Iterable[str]) -> set[str]:
        """The stored columns from which these come."""
        return {source for name in names for source in columns_in(self.expression(name))}

    @property
    def rows_in_words(self) -> str:
        conditions = " and ".join(written(each, 2) for each in self.where)
        return f"the rows where {conditions}" if conditions else "all rows"


@dataclass(frozen=True, eq=False)
class Selected:
    """The rows of a site's table that are `kept`. Their values are computed when asked for."""

    cells: Cells
    selection: Selection
    kept: NDArray[np.bool]

    @classmethod
    def of(cls, cells: Cells, selection: Selection) -> "Selected":
        kept = np.ones(len(cells), bool)
        for condition in selection.where:
            kept &= evaluated(condition, cells) == 1
        return cls(cells, selection, kept)

    def __len__(self) -> int:
        return self._size

    @functools.cached_property
    def _size(self) -> int:
        return int(np.count_nonzero(self.kept))

    def __getitem__(self, rows: slice) -> "Selected":
        """Those that lie in this part of the whole table."""
        return Selected(self.cells[rows], self.selection, self.kept[rows])

    def within(self, rows: NDArray[np.bool]) -> "Selected":
        return Selected(self.cells, self.selection, self.kept & rows)

    def everywhere(self, name: str) -> Any:
        """A column's values in the whole table, kept or not."""
        return evaluated(self.selection.expression(name), self.cells)

    def values(self, expression: Expression) -> Any:
        found, is_all = evaluated(expression, self.cells), len(self) == len(self.cells)
        return (
            found
            if is_all
            else found.at(self.kept)
            if isinstance(found, Coded)
            else found[self.kept]
        )

    def numbers(self, name: str) -> Numbers:
        return self.values(self.selection.expression(name))  # type: ignore[no-any-return]

    def filled(self, name: str) -> Numbers:
        """A column's numbers without the missing ones."""
        is_missing = np.isnan(values := self.numbers(name))
        return values[~is_missing] if is_missing.any() else values

    def coded(self, name: str) -> Coded:
        return self.values(self.selection.expression(name))  # type: ignore[no-any-return]

    def labelled(self, cells: NDArray[Any], size: int) -> NDArray[Any]:
        """For each row of the table, its one of `size` cells from 1 on, or 0 if it is not kept."""
        if not cells.any():
            return self.labels
        labels = np.zeros(len(self.kept), np.min_scalar_type(size))
        labels[self.kept] = cells.astype(labels.dtype) + 1
        return labels

    @functools.cached_property
    def labels(self) -> NDArray[np.uint8]:
        return self.kept.view(np.uint8)


def has_value(values: Numbers | Coded) -> NDArray[np.bool]:
    return np.asarray(values.codes != MISSING if isinstance(values, Coded) else ~np.isnan(values))
