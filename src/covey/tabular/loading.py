"""Reading the columns of a schema from a file, into numbers and codes."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import pyarrow
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.numerics import MAX_WHOLE
from covey.tabular import dates, numbers, stray_rows
from covey.tabular.cells import Cells, Coded
from covey.tabular.files import SAMPLE, TableFile, distinct, opened, text_at
from covey.tabular.headers import are_row_names, position_of
from covey.tabular.number_columns import NumberColumn
from covey.tabular.schema import (
    Column,
    Schema,
    case_in_doubt,
    cased_among,
    codes_in_doubt,
    text_key,
)
from covey.tabular.spool import Kept, Spool

_BLOCK_CELLS = 2**21
_LARGE = 2**26  # bytes of a file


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
    ids: bool = False,
    on_fault: Callable[[str], None] = _refuse,
    rows: NDArray[np.bool] | None = None,
) -> Cells:
    """Read the columns of `schema` from a file, and any `client` column that names rows' owners.

    The header is found by the names that are `known`, which by default are the schema's. With a
    `site`, the schema's notation is for several files, of which this is that site's. If `guarded`,
    as under a privacy budget, no cell is an error or decides how another is read. With `others`,
    all other columns are read verbatim, and with `ids` each whole row is hashed. `on_fault` gets
    the errors that a job's [columns] can fix. `rows` says which of the file's to read at all.
    """
    wanted = [*(schema.columns if known is None else known), *filter(None, [client])]
    with opened(path, schema.notation, wanted) as file:
        if rows is not None:
            file.keep(rows)
        at = {n: position_of(n, file.header) for n in [*schema.columns, *filter(None, [client])]}
        unused = [i for i in range(len(file.header)) if others and i not in at.values()]
        if not guarded:
            file.check_columns({*at.values(), *unused})
            stray_rows.refuse_a_subheader(file, {at[n]: c for n, c in schema.columns.items()})
        columns = NumberColumn.all_of(file, schema, at, site, guarded)
        texts = {name: text_at(at[name]) for name in schema.of_kind("category", "date")}
        digests = {n: _digest(text_at(at[n]), c) for n, c in schema.of_kind("text").items()}
        owners = [text_at(at[client])] if client else []
        footers = [] if guarded else [stray_rows.is_footer(file)]
        wholes = [_row_digest(file)] if ids else []
        groups = texts.values(), digests.values(), owners, map(text_at, unused), footers, wholes
        quick = [column.quickly() for column in columns.values()]
        sqls, is_large = [sql for group in groups for sql in group], path.stat().st_size > _LARGE
        size, blocks, whole, rest = _fetched(file, quick, sqls, is_large)
        places = dict(zip(columns, whole, strict=False))
        tell = None if guarded else on_fault
        sites = Coded.merging(*distinct(rest[owners[0]]), [""], frozenset()) if owners else None
        order = _order_by(sites, size)
        if footers:
            stray_rows.refuse_a_footer(rest[footers[0]])
        spool, kept, unread, clipped = Spool(), dict[str, Kept](), Counter[str](), Counter[str]()
        for name, values, is_usual in _completed(file, size, columns, blocks):
            if footers:
                stray_rows.refuse_a_total(values)
            if not is_usual or schema.columns[name].range or schema.columns[name].missing:
                unread[name], clipped[name] = _checked(values, columns[name], schema.clip, tell)
            ordered = values.take(order, out=places.get(name), mode="clip")  # which needs no buffer
            kept[name] = ordered if places else spool.keep(ordered)
        for name, column in schema.of_kind("date").items():
            days = _days(file, at[name], rest[texts[name]], column, tell)
            kept[name] = spool.keep(days.take(order))
        coded = {
            name: _coded(name, rest[texts[name]], column, sites, tell).at(order)
            for name, column in schema.of_kind("category").items()
        }
        if not guarded:
            stray_rows.refuse_a_second_header(file, {at[name]: coded[name] for name in coded})
        return Cells(
            size,
            kept,
            coded,
            {name: _array(rest[sql])[order] for name, sql in digests.items()},
            sites and sites.at(order),
            _array(rest[wholes[0]])[order] if wholes else None,
            _verbatim(file, {i: _texts(rest[text_at(i)])[order] for i in unused}),
            +unread,
            +clipped,
        )


def _order_by(owners: Coded | None, size: int) -> NDArray[np.int64]:
    """The order that puts each owner's rows together. NumPy sorts 16 bits by radix."""
    if owners is None:
        return np.arange(size)
    narrow = np.int16 if len(owners.texts) < 2**15 else np.int32
    return np.argsort(owners.codes.astype(narrow), kind="stable")


def _fetched(
    file: TableFile, values: list[str], others: list[str], is_large: bool = False
) -> tuple[int, list[list[Kept]], Iterable[Any], dict[str, Any]]:
    """In one pass: the number of rows, the blocks of each of the SQL `values`, and an Arrow array
    for each of the `others`.

    Of a large file that fits in memory, each value's blocks are parts of one array, and those come
    third. The caller may write over them, since fresh memory takes as long to get as to fill.
    """
    selected = ", ".join(f"{sql} v{i}" for i, sql in enumerate([*values, *others]))
    query = file.database.sql(f"SELECT {selected or 0} FROM {file.rows()}")
    reader = query.to_arrow_reader(_BLOCK_CELLS // len(file.header))
    size, spool = 0, Spool()
    room = spool.reserve(len(values)) if values and is_large else np.empty((0, 0))
    blocks: list[list[Any]] = [[] for _ in [*values, *others]]
    for block in reader:
        start, size, columns = size, size + len(block), block.columns
        # Copies, since a column of DuckDB's keeps all of its block in memory.
        numbers = [np.from_dlpack(x) for x in columns[: len(values)]]
        both: Kept
        if len(room) and size <= room.shape[1]:
            both = np.stack(numbers, out=room[:, start:size])
        else:
            both = spool.keep(np.array(numbers))
        for i, (kept, x) in enumerate(zip(blocks, columns, strict=False)):
            kept.append(both[i] if i < len(values) else _compact(x))
    file.check_rows()
    if size < len(file.sample):
        raise CoveyError("some of its rows cannot be told apart. Look for a stray quote.")
    empty = [_compact(pyarrow.nulls(0, type)) for type in reader.schema.types[len(values) :]]
    pairs = zip(blocks[len(values) :], empty, strict=False)
    arrays = (pyarrow.chunked_array([*parts, none]) for parts, none in pairs)
    whole = room[:, :size] if size <= room.shape[1] else ()
    return size, blocks[: len(values)], whole, dict(zip(others, arrays, strict=True))


def _compact(column: Any) -> Any:
    is_text = pyarrow.types.is_string(column.type)
    return column.dictionary_encode() if is_text else pyarrow.concat_arrays([column])


def _array(column: Any) -> NDArray[Any]:
    return np.from_dlpack(column.combine_chunks())


def _texts(column: Any) -> NDArray[np.object_]:
    texts, codes = distinct(column)
    return np.array(texts, object).take(codes)


def _completed(
    file: TableFile, size: int, columns: Mapping[str, NumberColumn], blocks: list[list[Kept]]
) -> Iterator[tuple[str, NDArray[np.float64], bool]]:
    """Yield each number column whole, and whether it had neither a doubtful cell nor a huge one.

    Columns in which the first pass left cells come last, once their text is read. Each is yielded
    in the same array, and its blocks are given up.
    """
    values, left = np.empty(size), dict[str, list[Kept]]()
    for name, parts in zip(columns, blocks, strict=True):
        np.concatenate([*parts, values[:0]], out=values)
        largest = max(-np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0))
        if np.isinf(largest):
            left[name] = parts
        else:
            parts.clear()
            yield name, values, largest < MAX_WHOLE
    if left:
        again, _, _, written = _fetched(file, [], [columns[name].written() for name in left])
        if again != size:
            raise CoveyError("it changed while it was being read")
        for name, parts in left.items():
            np.concatenate(parts, out=values)
            parts.clear()
            columns[name].read_again(values, written[columns[name].written()])
            yield name, values, False


def _checked(
    values: NDArray[np.float64],
    reader: NumberColumn,
    clip: bool,
    on_fault: Callable[[str], None] | None,
) -> tuple[int, int]:
    """Apply a column's missing marks and range in place. Counts the cells unread and clipped."""
    for mark in filter(numbers.is_plain, reader.column.missing):
        values[values == float(mark)] = np.nan
    if (is_unread := np.isinf(values)).any() and on_fault:
        on_fault(reader.unread(int(is_unread.argmax())))
    values[is_unread] = np.nan
    low, high = reader.column.range or (-np.inf, np.inf)
    if (is_outside := (values < low) | (values > high)).any() and on_fault and not clip:
        on_fault(reader.outside(int(is_outside.argmax())))
    if on_fault and len(values):
        reader.refuse_rounding(values)
    values.clip(low, high, out=values)
    return int(is_unread.sum()), int(is_outside.sum())


def _days(
    file: TableFile, at: int, cells: Any, column: Column, on_fault: Callable[[str], None] | None
) -> NDArray[np.float64]:
    (texts, codes), marks = distinct(cells), column.marks
    order = column.order or (dates.order_shown(texts) if on_fault else None)
    days = np.array([np.nan if text_key(t) in marks else dates.days_of(t, order) for t in texts])
    if np.isinf(days).any() and on_fault:
        cell = texts[np.isinf(days).argmax()]
        on_fault(f"{file.place_of(at, cell)} {dates.why_unread(cell)}")
    return np.where(np.isinf(days), np.nan, days).take(codes)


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


def _row_digest(file: TableFile) -> str:
    cells = ", ".join(map(text_at, range(len(file.header))))
    return f"md5_number_lower(concat_ws(chr(31), {cells}))"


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
