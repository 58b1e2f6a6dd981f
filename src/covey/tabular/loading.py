"""Reading the columns of a schema from a file, into numbers and codes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.numerics import MAX_WHOLE
from covey.tabular import numbers, stray_rows
from covey.tabular.cells import Cells, Coded
from covey.tabular.files import SAMPLE, TableFile, distinct, opened, text_at
from covey.tabular.headers import are_row_names, position_of
from covey.tabular.schema import Column, Schema, case_in_doubt, cased_among, codes_in_doubt

_LEAST_SPREAD = 2**-32  # of a column's size, above which rounding to a float64 harms no result
_DECIMAL = (
    'Give the decimal sign, "." or ",", as `decimal` in the job or the site\'s data set, or with '
    '--decimal. A job with several `files` must name each site, as decimal = { SITE = "," }.'
)
_BLOCK_CELLS = 2**19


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
                    f"{self._place_of(cell)} has more digits than a number can keep. In the job, "
                    'make the column "text" or a "category". Or subtract a starting value from it.'
                )

    def _cell_in(self, row: int) -> tuple[str, str]:
        query = f"SELECT {text_at(self._at)} FROM {self._file.rows()} LIMIT 1 OFFSET {row}"
        ((cell,),) = self._file.database.sql(query).fetchall()
        return cell, self._place_of(cell)

    def _place_of(self, cell: str) -> str:
        row, name = self._file.row_with(self._at, cell), self._file.name_at(self._at)
        return f"row {row}, column `{name}`: {cell.strip()!r:.60}"

    def _signs(self) -> dict[str, str | None]:
        return self._usage.signs(self._decimal, self._has_points)

    def _bare(self, cell: str) -> str:
        """The cell without its unit, or empty if it stands for no value."""
        if (cell := cell.strip()).lower() in self._marks or cell == numbers.NONE:
            return ""
        return numbers.without_unit(cell, self.column.unit) if self.column.unit else cell


def _refuse(fault: str) -> NoReturn:
    raise CoveyError(fault)


def read_cells(
    path: Path,
    schema: Schema,
    client: str | None = None,
    *,
    site: str | None = None,
    known: Collection[str] | None = None,
    guarded: bool = False,
    others: bool = False,
    on_fault: Callable[[str], None] = _refuse,
) -> Cells:
    """Read the columns of `schema` from a file, and any `client` column that names rows' owners.

    The header is found by the names that are `known`, which by default are the schema's. With a
    `site`, the schema's notation is for several files, of which this is that site's. If `guarded`,
    as under a privacy budget, no cell is an error or decides how another is read. With `others`,
    all other columns are read verbatim. `on_fault` gets the errors that a job's [columns] can fix.
    """
    wanted = [*(schema.columns if known is None else known), *filter(None, [client])]
    with opened(path, schema.notation, wanted) as file:
        at = {n: position_of(n, file.header) for n in [*schema.columns, *filter(None, [client])]}
        unused = [i for i in range(len(file.header)) if others and i not in at.values()]
        if not guarded:
            file.check_columns({*at.values(), *unused})
            stray_rows.refuse_a_subheader(file, {at[n]: c for n, c in schema.columns.items()})
        columns = NumberColumn.all_of(file, schema, at, site, guarded)
        texts = {name: text_at(at[name]) for name in schema.of_kind("category")}
        digests = {n: _digest(text_at(at[n]), c) for n, c in schema.of_kind("text").items()}
        owners = [text_at(at[client])] if client else []
        footers = [] if guarded else [stray_rows.is_footer(file)]
        groups = texts.values(), digests.values(), owners, map(text_at, unused), footers
        quick = [column.quickly() for column in columns.values()]
        matrix, rest = _fetched(file, quick, [sql for group in groups for sql in group])
        is_usual = _read_again(file, list(columns.values()), matrix)
        if footers:
            stray_rows.refuse_a_footer(rest[footers[0]], matrix)
        tell = None if guarded else on_fault
        sites = Coded.merging(*distinct(rest[owners[0]]), [""], frozenset()) if owners else None
        coded = {n: _coded(n, rest[s], schema.columns[n], sites, tell) for n, s in texts.items()}
        if not guarded:
            stray_rows.refuse_a_second_header(file, {at[name]: coded[name] for name in coded})
        cells = Cells(
            matrix,
            coded,
            {name: rest[sql].to_numpy() for name, sql in digests.items()},
            sites,
            _verbatim(file, {i: rest[text_at(i)].to_numpy() for i in unused}),
        )
        return _checked(cells, columns, is_usual, schema.clip, tell)


def _fetched(
    file: TableFile, values: list[str], others: list[str]
) -> tuple[NDArray[np.float64], dict[str, Any]]:
    """In one pass: a matrix of the SQL `values`, and an Arrow array for each of the `others`."""
    selected = ", ".join(f"{sql} v{i}" for i, sql in enumerate([*values, *others]))
    query = file.database.sql(f"SELECT {selected or 0} FROM {file.rows()}")
    matrix, blocks = np.empty((0, len(values))), []
    reader = query.to_arrow_reader(_BLOCK_CELLS // len(file.header))
    for block in reader:
        start, columns = len(matrix), block.columns
        matrix.resize((start + len(block), len(values)), refcheck=False)  # which seldom copies
        if values:
            matrix[start:] = np.array([np.from_dlpack(x) for x in columns[: len(values)]]).T
        # Copies, since a column of DuckDB's keeps all of its block in memory.
        blocks.append([pyarrow.concat_arrays([x]) for x in columns[len(values) :]])
    file.check_rows()
    if len(matrix) < len(file.sample):
        raise CoveyError("some of its rows cannot be told apart. Look for a stray quote.")
    types = reader.schema.types[len(values) :]
    arrays = (pyarrow.chunked_array([b[i] for b in blocks], type) for i, type in enumerate(types))
    return matrix, dict(zip(others, arrays, strict=False))


def _read_again(
    file: TableFile, columns: list[NumberColumn], matrix: NDArray[np.float64]
) -> NDArray[np.bool]:
    """Read again the columns that the first pass left cells in.

    Returns which columns had no such cell, and no huge number.
    """
    lows, highs = (ends.reduce(matrix, 0, initial=0) for ends in (np.fmin, np.fmax))
    sizes = np.maximum(-lows, highs)
    if left := {i: columns[i].written() for i in np.flatnonzero(np.isinf(sizes))}:
        again, written = _fetched(file, [], list(left.values()))
        if len(again) != len(matrix):
            raise CoveyError("it changed while it was being read")
        for i, sql in left.items():
            columns[i].read_again(matrix[:, i], written[sql])
    return np.asarray(sizes < MAX_WHOLE)


def _checked(
    cells: Cells,
    columns: Mapping[str, NumberColumn],
    is_usual: NDArray[np.bool],
    clip: bool,
    on_fault: Callable[[str], None] | None,
) -> Cells:
    """Apply each column's missing marks and range in place, and count the cells that do not fit."""
    unread, clipped = Counter[str](), Counter[str]()
    for position, (name, reader) in enumerate(columns.items()):
        column, values = reader.column, cells.numbers[:, position]
        if is_usual[position] and not (column.range or column.missing):
            continue
        for mark in filter(numbers.is_plain, column.missing):
            values[values == float(mark)] = np.nan
        if (is_unread := np.isinf(values)).any() and on_fault:
            on_fault(reader.unread(int(is_unread.argmax())))
        values[is_unread] = np.nan
        low, high = column.range or (-np.inf, np.inf)
        if (is_outside := (values < low) | (values > high)).any() and on_fault and not clip:
            on_fault(reader.outside(int(is_outside.argmax())))
        if on_fault and not is_usual[position]:
            reader.refuse_rounding(values)
        values.clip(low, high, out=values)
        unread[name], clipped[name] = int(is_unread.sum()), int(is_outside.sum())
    return replace(cells, unread=+unread, clipped=+clipped)


def _coded(
    name: str,
    cells: Any,
    column: Column,
    owners: Coded | None,
    on_fault: Callable[[str], None] | None,
) -> Coded:
    (texts, codes), listed = distinct(cells), column.categories
    if on_fault and not listed and codes_in_doubt([texts], column.marks):
        by_site = defaultdict(list)
        pairs = np.c_[owners.codes if owners else 0 * codes, codes]
        for site, code in np.unique(pairs, axis=0).tolist():
            by_site[site].append(texts[code])
        if listed := codes_in_doubt(list(by_site.values()), column.marks):
            on_fault(case_in_doubt(name, listed))
    return Coded.merging(texts, codes, column.marks, cased_among(listed))


def _digest(cell: str, column: Column) -> str:
    digest = f"md5_number_lower(lower({numbers.trimmed(cell)}))"
    return f"CASE WHEN {numbers.is_missing(cell, column.marks)} THEN 0 ELSE {digest} END"


def _verbatim(
    file: TableFile, columns: Mapping[int, NDArray[np.object_]]
) -> list[tuple[str, NDArray[np.object_]]]:
    """The `columns` with their names, without a nameless one that is empty or a row index."""
    return [
        (file.name_at(at), cells)
        for at, cells in columns.items()
        if file.header[at]
        or (any(map(str.strip, cells)) and not (at == 0 and are_row_names(cells[:SAMPLE].tolist())))
    ]
