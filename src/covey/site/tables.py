"""A site's data sets that are tables. A job says how to read one, and the site's own code does."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from covey.data.columns import read_columns
from covey.data.table import Table
from covey.errors import CoveyError
from covey.federation.outcomes import Cause, Failure
from covey.site.failures import failing_as
from covey.site.orders import Context
from covey.site.settings import DataSet
from covey.tables.cells import Cells
from covey.tables.readings import Reading, Survey
from covey.tables.schema import Notation, Schema, name_key, text_key
from covey.tables.splits import USED
from covey.types import Type


def check_reading(data_set: DataSet, reading: Reading, row: Type) -> None:
    """The file is not opened, so a job that is not approved learns nothing of it."""
    if not data_set.is_table:
        raise Failure(Cause.ROW_TYPE, "the job wants a table, and the data set has arrays")
    allowed = set(map(name_key, data_set.fields or reading.schema.columns))
    if barred := [name for name in reading.schema.columns if name_key(name) not in allowed]:
        raise Failure(Cause.ROW_TYPE, f"the job reads the columns {barred}, which `fields` lacks")
    if data_set.budget and reading.mixes_rows:
        what = "it holds out rows or counts texts, and so one row could change how others are used"
        raise Failure(Cause.UNPROTECTED, what)
    with failing_as(Cause.MALFORMED):
        if read_columns(reading.arrays(Cells.blank(reading.schema), 0)).row != row:
            raise CoveyError("its way of reading the table does not give the rows that it takes")


def in_words(reading: Reading, min_cell: int, has_budget: bool) -> Iterator[str]:
    yield f"It reads the columns {', '.join(map(repr, reading.schema.columns))}."
    if header := reading.schema.notation.header:
        yield f"Unless the data set says otherwise, it takes the file's columns to be {header}."
    if sheet := reading.schema.notation.sheet:
        yield f"Unless the data set says otherwise, it reads the sheet {sheet!r}."
    if (subheader := reading.schema.notation.subheader) and not has_budget:
        yield f"It passes over rows just under the header that have a cell of {subheader}."
    for name, column in reading.schema.columns.items():
        if named := [*(column.categories or ()), *column.missing]:
            is_told = ", and can tell which rows have them, however few" * (not has_budget)
            yield f"In {name!r} it looks for {named}{is_told}."
    if isinstance(reading, Survey) and reading.unlisted:
        columns, least = ", ".join(map(repr, reading.unlisted)), max(min_cell, 1)
        yield f"It is given the texts that at least {least} rows have in {columns}."
    if isinstance(reading, Survey) and reading.distinct and min_cell <= 1:
        yield f"It is given a hash of each cell in {', '.join(map(repr, reading.distinct))}."


def read_table(data_set: DataSet, reading: Reading, context: Context) -> tuple[Table, int]:
    """What the plan takes, and how many rows of the file it uses."""
    with failing_as(Cause.UNREADABLE):
        cells = own_cells(data_set, reading.schema, context.site)
        arrays: Any = reading.arrays(cells, context.min_cell)
        roles = (arrays if isinstance(reading, Survey) else arrays[1])["role"]
        # Under a budget no cell may decide a refusal, so all rows count.
        count = len(cells) if data_set.budget else int(np.count_nonzero(roles == USED))
        return Table.joining([read_columns(arrays).arrays]), count


def own_cells(data_set: DataSet, schema: Schema, site: str) -> Cells:
    from covey.tables.loading import read_cells  # which a site without tables need not load

    # Where the owner limits what is read, a job may not say which column is which.
    is_limited = bool(data_set.budget or data_set.fields or data_set.client)
    allowed = Notation(subheader=None if data_set.budget else schema.notation.subheader)
    notation = notation_of(data_set, allowed if is_limited else schema.notation)
    cells = read_cells(
        Path(str(data_set.file)),
        replace(schema, notation=notation),
        data_set.client,
        site=None if data_set.decimal else site,
        known=data_set.fields or [] if is_limited else None,
        guarded=data_set.budget is not None,
    )
    if not data_set.client:
        return cells
    rows = {text_key(name): rows for name, rows in cells.by_owner().items()}
    return cells.at(rows.get(text_key(site), np.arange(0)))


def notation_of(data_set: DataSet, given: Notation) -> Notation:
    """The owner's word comes before a job's."""
    names = Notation.__struct_fields__
    return Notation(*(getattr(data_set, name, None) or getattr(given, name) for name in names))
