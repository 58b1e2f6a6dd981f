"""Reading the columns of a schema from a file, into numbers and codes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.numerics import MAX_WHOLE
from covey.tables import numbers, stray_rows
from covey.tables.cells import Cells, Coded
from covey.tables.files import SAMPLE, TableFile, distinct, opened, text_at
from covey.tables.headers import are_row_names, position_of
from covey.tables.number_columns import NumberColumn
from covey.tables.schema import Column, Schema, case_in_doubt, cased_among, codes_in_doubt

_BLOCK_CELLS = 2**19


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
    """The header is found by the names that are `known`, which by default are the schema's.

    With a `site`, the schema's notation is for several files, of which this is that site's.
    If `guarded`, no cell is an error, or decides how another is read. With `others`, all other
    columns are read verbatim. `on_fault` gets the errors that a job's [columns] can mend.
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
    """One more pass, if any cell is left. Gives which columns had none, and no huge number."""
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
    """With the columns' marks and ranges applied in place, and with counts of what did not fit."""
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
    """A column with no name is left out if it is empty, or has the names of the rows."""
    return [
        (file.name_at(at), cells)
        for at, cells in columns.items()
        if file.header[at]
        or (any(map(str.strip, cells)) and not (at == 0 and are_row_names(cells[:SAMPLE].tolist())))
    ]
