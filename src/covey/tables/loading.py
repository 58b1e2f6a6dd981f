"""Reading the columns of a schema from a file, into numbers and codes."""

import math
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tables import numbers
from covey.tables.cells import Cells, Coded
from covey.tables.files import SAMPLE, TableFile, opened
from covey.tables.headers import Record, position_of
from covey.tables.schema import Column, Schema, text_key

_BLOCK_CELLS = 2**19
_TOTAL = r"(totals?|grand total|sum|mean|average|summe|gesamt) ?(\(.*\))?:*"
_FEWEST_SUMMED = 8  # numbers other than 0, below which a last one may equal their sum by chance


def read_cells(
    path: Path,
    schema: Schema,
    client: str | None = None,
    *,
    site: str = "",
    known: Collection[str] | None = None,
    guarded: bool = False,
    others: bool = False,
) -> Cells:
    """The header is found by the names that are `known`, which by default are the schema's.

    If `guarded`, no cell is an error, or decides how another is read. With `others`, all other
    columns are read verbatim. The file is that of `site`, which may have its own decimal sign.
    """
    wanted = [*(schema.columns if known is None else known), *filter(None, [client])]
    with opened(path, schema.notation, wanted) as file:
        at = {name: position_of(name, file.header) for name in schema.columns}
        sample, decimal = [] if guarded else file.sample, schema.notation.decimal_at(site)
        values = _as_numbers(file, schema, at, sample, decimal)
        texts = {name: _text(at[name]) for name in schema.of_kind("category")}
        digests = {n: _digest(_text(at[n]), c) for n, c in schema.of_kind("text").items()}
        owners = [_text(position_of(client, file.header))] if client else []
        unused = (
            i for i, name in enumerate(file.header) if others and name and i not in at.values()
        )
        verbatim = {file.header[i]: _text(i) for i in unused}
        groups = texts.values(), digests.values(), owners, verbatim.values(), [_total_in(file)]
        matrix, rest = _fetched(file, list(values.values()), [sql for g in groups for sql in g])
        if not (guarded or others):
            _refuse_a_total(rest[_total_in(file)], matrix)
        is_clean = np.asarray(~np.isinf(matrix).any(0))
        unread, clipped = Counter[str](), Counter[str]()
        for position, name in enumerate(values):
            column = schema.columns[name]
            if is_clean[position] and not (column.range or column.missing):
                continue
            cells = matrix[:, position]
            is_unread, is_outside = _doubtful(cells, column)
            is_fault = is_unread | is_outside & (not schema.clip)
            if not guarded and is_fault.any():
                raise _refusal(file, at[name], column, values[name], float(cells[is_fault][0]))
            cells[is_unread] = np.nan
            cells.clip(*column.range or (-np.inf, np.inf), out=cells)
            unread[name], clipped[name] = int(is_unread.sum()), int(is_outside.sum())
        return Cells(
            matrix,
            {n: _coded(rest[sql], marks_of(schema.columns[n])) for n, sql in texts.items()},
            {name: rest[sql].to_numpy() for name, sql in digests.items()},
            _coded(rest[owners[0]], [""]) if owners else None,
            {name: rest[sql].to_numpy() for name, sql in verbatim.items()},
            +unread,
            +clipped,
        )


def marks_of(column: Column) -> set[str]:
    """A category that the job lists is no mark."""
    usual = numbers.NUMBER_MARKS if column.kind == "number" else numbers.MARKS
    return {*usual, *map(text_key, column.missing)} - set(map(text_key, column.categories or ()))


def _fetched(
    file: TableFile, values: list[str], others: list[str]
) -> tuple[NDArray[np.float64], dict[str, Any]]:
    """In one pass: a matrix of the SQL `values`, and an Arrow array for each of the `others`."""
    selected = ", ".join(f"{sql} v{i}" for i, sql in enumerate([*values, *others]))
    query = file.database.sql(f"SELECT {selected} FROM {file.rows()}")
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
    return matrix, dict(zip(others, arrays, strict=True))


def _total_in(file: TableFile) -> str:
    """SQL for whether one of a row's first cells says that it sums up the others."""
    firsts = (_text(i) for i in range(min(len(file.header), 3)) if i not in file.numeric)
    tests = (f"regexp_full_match(lower(trim({cell})), '{_TOTAL}')" for cell in firsts)
    return f"({' OR '.join(tests) or 'false'})::UTINYINT"


def _refuse_a_total(flags: Any, matrix: NDArray[np.float64]) -> None:
    """In a column of categories, such a word may be one, and then other rows have it too."""
    rows = np.flatnonzero(np.from_dlpack(flags.combine_chunks()))
    is_named = len(rows) and rows[0] >= max(len(flags) - 3, len(rows) + 1)
    if is_named or any(map(_ends_in_its_sum, matrix.T)):
        raise CoveyError(
            "a row at its end seems to be a total or a mean. Remove it, or if not, move it up."
        )


def _ends_in_its_sum(column: NDArray[np.float64]) -> bool:
    """The first rows rule out most columns, which spares a pass over them."""
    last, others = column[-1:], column[:-1]
    if not np.isfinite(last).any() or (abs(others[:SAMPLE]) >= abs(last)).any():
        return False
    terms = others[np.isfinite(others) & (others != 0)]
    return len(terms) >= _FEWEST_SUMMED and math.isclose(terms.sum(), last[0], rel_tol=1e-6)


def _coded(texts: Any, marks: Collection[str]) -> Coded:
    found = texts.dictionary_encode().combine_chunks()
    return Coded.merging(found.dictionary.to_pylist(), np.from_dlpack(found.indices), marks)


def _text(column: int) -> str:
    return f"coalesce(c{column}::VARCHAR, '')"


def _as_numbers(
    file: TableFile, schema: Schema, at: dict[str, int], sample: list[Record], decimal: str | None
) -> dict[str, str]:
    """SQL for each. A column's own cells show its decimal sign, or else the file's, or the job."""
    columns = schema.of_kind("number")
    signs = {name: numbers.signs_in(row[at[name]] for row in sample) for name in columns}
    proved = set[str]().union(*signs.values())
    usual = proved or set(decimal or ())
    # A sign that the file neither has nor is likely to have was probably meant for another site.
    is_doubted = False
    if decimal and decimal == file.unusual_sign and sample and not proved:
        is_doubted = not any(decimal in row[at[name]] for row in sample for name in columns)

    def of(name: str) -> str:
        cell, found = f"c{at[name]}", signs[name] or usual
        if at[name] in file.numeric:
            return f"coalesce({cell}::DOUBLE, 'nan'::DOUBLE)"
        if is_doubted:
            return numbers.as_number(cell, marks_of(columns[name]), None, False)
        sign = min(found) if len(found) == 1 else decimal
        is_safe = not file.may_group and "," not in found
        if file.may_group and not signs[name] and found == {"."}:  # 1,234 is still in doubt
            sign, is_safe = decimal, True
        return numbers.as_number(cell, marks_of(columns[name]), sign, is_safe)

    return {name: of(name) for name in columns}


def _digest(cell: str, column: Column) -> str:
    digest = f"md5_number_lower(lower({numbers.trimmed(cell)}))"
    return f"CASE WHEN {numbers.is_missing(cell, marks_of(column))} THEN 0 ELSE {digest} END"


def _doubtful(values: NDArray[np.float64], column: Column) -> tuple[NDArray[np.bool], ...]:
    """Apply a column's marks in place. Gives which cells are no number, and which out of range."""
    for mark in filter(numbers.is_plain, column.missing):
        values[values == float(mark)] = np.nan
    (low, high), is_unread = column.range or (-np.inf, np.inf), np.isinf(values)
    return is_unread, ~is_unread & ((values < low) | (values > high))


def _refusal(file: TableFile, at: int, column: Column, sql: str, value: float) -> CoveyError:
    query = f"SELECT c{at}::VARCHAR FROM {file.rows()} WHERE {sql} = '{value!r}'::DOUBLE LIMIT 1"
    ((cell,),) = file.database.sql(query).fetchall()
    what = f"row {file.row_with(at, cell)}, column `{file.header[at]}`: {cell.strip()!r:.60}"
    if np.isfinite(value):
        advice = "Correct it, widen the `range`, or list it under `missing`."
        return CoveyError(f"{what} is outside the range {list(column.range or ())}. {advice}")
    if numbers.is_number(cell) and "e" not in cell.lower():
        advice = (
            'Save it without marks for thousands, or give the decimal sign: decimal = "," or "." '
            'for a whole job, decimal = { SITE = "," } for one site, or --decimal to a command.'
        )
        return CoveyError(f"{what} may be a fraction or thousands. {advice}")
    advice = 'Correct it, or in the job list it under `missing` or make the column a "category".'
    return CoveyError(f"{what} is not a number. {advice}")
