"""Reading one column of numbers from a table: its decimal sign, its unit and its faults."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.numerics import MAX_WHOLE
from covey.tabular import numbers
from covey.tabular.files import TableFile, distinct, text_at
from covey.tabular.schema import Column, Schema

_LEAST_SPREAD = 2**-32  # of a column's size, above which rounding to a float64 harms no result
_DECIMAL = (
    'Give the decimal sign, "." or ",", as `decimal` in the job or the site\'s data set, or with '
    '--decimal. A job with several `files` must name each site, as decimal = { SITE = "," }.'
)


class NumberColumn:
    """Reads one number column, with NaN for a missing cell and infinity for an unreadable one."""

    def __init__(self, file: TableFile, at: int, column: Column, guarded: bool) -> None:
        self._file, self._at, self.column = file, at, column
        self._guarded, self._marks = guarded, column.marks
        self._typed = None if column.unit == "%" else file.typed(at)  # which may hold 90% as 0.9
        sample = () if guarded else set(file.written(at))
        self._usage = numbers.Usage(numbers.shape_of(self._bare(cell)) for cell in sample)
        self._decimal: str | None = None
        self._has_points = False

    @classmethod
    def all_of(
        cls, file: TableFile, schema: Schema, at: Mapping[str, int], site: str | None, guarded: bool
    ) -> dict[str, "NumberColumn"]:
        """Make a reader for each number column, and settle the decimal sign that they use.

        A `decimal` that is shared by several sites' files is used only if this file agrees with it.
        """
        found = {n: cls(file, at[n], c, guarded) for n, c in schema.of_kind("number").items()}
        shown = (signs for column in found.values() for signs in column._usage.shown.values())
        suited = set[str | None]().union(*shown) or {file.usual_sign}
        given = schema.notation.decimal_at(site or "")
        is_shared = site is not None and isinstance(schema.notation.decimal, str)
        for column in found.values():
            column._decimal = given if suited == {given} or not is_shared else None
            column._has_points = suited == {"."} and given != ","
            if guarded and column._has_points:  # the separator alone decides, and no other cell
                column._usage.shown["."].add(".")
            elif guarded and not (column._decimal or column._typed):
                raise CoveyError(
                    "under a budget, no cell may show whether 1.234 is a fraction or thousands. "
                    'Give the site\'s data set its sign, as decimal = "." or decimal = ",".'
                )
        return found

    def quickly(self) -> str:
        """SQL for a fast first pass, which gives infinity for any cell that is in doubt."""
        cell, signs = f"c{self._at}::VARCHAR", self._signs()
        # DuckDB takes 1_2 for 12.
        is_plain = f"NOT contains({cell}, '_')" if self._file.may_have_underscores else "true"
        plain = cell
        has_point = f"contains({cell}, '.')"
        if signs[","] == "," and not self._usage.shown["."]:
            is_plain, plain = f"{is_plain} AND NOT {has_point}", f"replace({cell}, ',', '.')"
        elif signs["."] != ".":
            is_plain += rf" AND NOT ({has_point} AND regexp_matches({cell}, '\.\d{{3}}\b'))"
        elif not (self._usage.shown["."] or self._decimal):
            is_plain += f" AND {has_point}"
        is_missing = f"{numbers.is_missing(cell, self._marks)} OR {cell} = '{numbers.NONE}'"
        cases = (
            self._typed,
            None
            if self.column.unit
            else f"CASE WHEN {is_plain} THEN try_cast({plain} AS DOUBLE) END",
            f"CASE WHEN {is_missing} THEN 'nan'::DOUBLE ELSE 'inf'::DOUBLE END",
        )
        return f"coalesce({', '.join(filter(None, cases))})"

    def written(self) -> str:
        """SQL for the cells that are stored as text, with the others empty."""
        text = text_at(self._at)
        return f"CASE WHEN isfinite({self._typed}) THEN '' ELSE {text} END" if self._typed else text

    def read_again(self, values: NDArray[np.float64], written: Any) -> None:
        """Correct the first pass's `values` in place, now that all `written` cells are known."""
        texts, codes = distinct(written)
        cells = list(map(self._bare, texts))
        shapes = list(map(numbers.shape_of, cells))
        if not self._guarded:
            self._usage = numbers.Usage(shapes)
        is_filled = np.array(list(map(bool, cells)), bool)
        found = np.where(is_filled, numbers.values_of(cells, shapes, self._signs()), np.nan)
        is_due = np.isinf(values) if self._guarded else np.isinf(values) | is_filled[codes]
        values[is_due] = found[codes[is_due]]

    def unread(self, row: int) -> str:
        """In words, why this row's cell cannot be read."""
        cell, where = self._cell_in(row)
        if numbers.is_ambiguous(bare := self._bare(cell)):
            is_mixed = len(self._usage.shown["." if "." in bare else ","]) > 1
            advice = "The column has both. Write its numbers in one way." if is_mixed else _DECIMAL
            raise CoveyError(f"{where} may be a fraction or thousands. {advice}")
        unit, usual = numbers.unit_of(cell), self.column.unit
        if usual and (unit or numbers.is_number(cell)):
            return f"{where} is not in the column's unit, {usual!r}. Convert it."
        advice = (
            'Correct it, or in the job list it under `missing` or make the column a "category".'
        )
        if unit == "%":
            advice += " Since 0.9 may stand for 90%, write all of its numbers with % or none."
        elif unit:
            advice += f" If its numbers are all in that unit, give the column unit = {unit!r}."
        return f"{where} is not a number. {advice}"

    def outside(self, row: int) -> str:
        advice = "Correct it, widen the `range`, or list it under `missing`."
        limits = list(self.column.range or ())
        return f"{self._cell_in(row)[1]} is outside the range {limits}. {advice}"

    def refuse_rounding(self, values: NDArray[np.float64]) -> None:
        """Raise if float64 rounds the column's whole numbers enough to blur their differences."""
        low, high = np.fmin.reduce(values), np.fmax.reduce(values)
        if (size := max(-low, high)) >= MAX_WHOLE and high - low < size * _LEAST_SPREAD:
            query = f"SELECT DISTINCT {text_at(self._at)} FROM {self._file.rows()} ORDER BY 1"
            cells: Sequence[str] = [cell for (cell,) in self._file.database.sql(query).fetchall()]
            if cell := next((c for c in cells if numbers.is_rounded(self._bare(c))), None):
                raise CoveyError(
                    f"{self._file.place_of(self._at, cell)} has more digits than a number can "
                    "keep. In the job, "
                    'make the column "text" or a "category". Or subtract a starting value from it.'
                )

    def _cell_in(self, row: int) -> tuple[str, str]:
        query = f"SELECT {text_at(self._at)} FROM {self._file.rows()} LIMIT 1 OFFSET {row}"
        ((cell,),) = self._file.database.sql(query).fetchall()
        return cell, self._file.place_of(self._at, cell)

    def _signs(self) -> dict[str, str | None]:
        return self._usage.signs(self._decimal, self._has_points)

    def _bare(self, cell: str) -> str:
        """The cell without its unit, or empty if it stands for no value."""
        if (cell := cell.strip()).lower() in self._marks or cell == numbers.NONE:
            return ""
        return numbers.without_unit(cell, self.column.unit) if self.column.unit else cell
