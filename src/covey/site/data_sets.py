"""A site's data sets: arrays, and tables that its own code reads as a job says."""

import dataclasses
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from covey import types
from covey.data.columns import Columns, Headers, read_columns
from covey.data.random_data import RandomData, example_of, read_data
from covey.data.table import Table
from covey.errors import CoveyError
from covey.federation.messages import Cause, Failure
from covey.ir import trees
from covey.job.installed import run_file
from covey.site.orders import Context, failing_as
from covey.site.settings import DataSet
from covey.tabular.cells import USED, Cells
from covey.tabular.readings import Reading, Survey
from covey.tabular.schema import Notation, Schema, name_key, text_key
from covey.types import Struct, Tensor, Type
from covey.types.analysis import leaves


def row_type(data_set: DataSet) -> Type:
    """The type of a data set's rows, from its file's headers or as declared for its loader."""
    if data_set.row:
        return types.parse(data_set.row)
    with failing_as(Cause.UNREADABLE), _opened(data_set) as arrays:
        shapes = {name: _header(arrays, name) for name in _names(data_set, arrays)}
        for name, array in shapes.items():
            if not array.ndim:
                raise CoveyError(f"{data_set.file}: `{name}` is one value, and not rows")
        rows = {n: Tensor(trees.tensor_type(x, n).dtype, x.shape[1:]) for n, x in shapes.items()}
        return Struct(tuple(rows.items()))


def check_rows(data_set: DataSet, wanted: Type) -> None:
    """Refuse unless the data set has the job's arrays: by name, count, dtype and shape."""
    if data_set.is_table:
        advice = "A job in Python takes .npz and .npy files, and loaders."
        raise Failure(
            Cause.ROW_TYPE, f"the job wants arrays, and {data_set.file} is a table. {advice}"
        )
    found = _in_form_of(wanted, row_type(data_set), data_set)
    if dict(leaves(found)) != dict(leaves(wanted)):
        advice = " Choose and order a file's arrays with `fields`." * bool(data_set.file)
        if _shapes(found) == _shapes(wanted):
            advice = f" Convert the arrays in {data_set.file or data_set.loader} with .astype."
        raise Failure(Cause.ROW_TYPE, f"the job wants rows of {wanted}, and has {found}.{advice}")


def read_rows(data_set: DataSet, wanted: Type, headers: Headers) -> Table:
    """A data set's rows, with one fixed draw of any random transforms."""
    return read_for_training(data_set, wanted, headers)[0]


def read_for_training(
    data_set: DataSet, wanted: Type, headers: Headers
) -> tuple[Table, RandomData | None]:
    """What `read_rows` gives, and the rows to draw anew if they have random transforms."""
    check_rows(data_set, wanted)
    with failing_as(Cause.UNREADABLE):
        if data_set.loader:
            file, _, function = data_set.loader.rpartition(":")
            if not callable(load := run_file(Path(file)).get(function)):
                raise CoveyError(f"{file} defines no function `{function}`")
            data = read_data(load(), f"what {data_set.loader} gave")
        else:
            with _opened(data_set) as arrays:
                named = {name: arrays[name] for name in _names(data_set, arrays)}
            columns = read_columns(named, str(data_set.file))
            form = _in_form_of(wanted, columns.row, data_set)
            data = Columns(form, columns.arrays, {})
        columns = example_of(data).in_order_of(wanted, headers)
        if reason := wanted.refusal(columns.row):
            raise CoveyError(f"the rows are {columns.row}, and not as declared. {reason}")
        if isinstance(data, RandomData):
            data = dataclasses.replace(data, example=columns)
            return Table.joining([data.fixed().arrays]), data
        return Table.joining([columns.arrays]), None


def _in_form_of(wanted: Type, found: Type, data_set: DataSet) -> Type:
    """The row type `found`, as a single array or a tuple if that is the `wanted` form.

    A file's named arrays count as a tuple only if their order is beyond doubt.
    """
    if not data_set.file or not isinstance(found, Struct):
        return found
    if isinstance(wanted, Tensor) and len(found.parts) == 1:
        return found.parts[0]
    is_tuple = isinstance(wanted, Struct) and not any(wanted.names)
    return (
        Struct.of(found.parts)
        if is_tuple and (data_set.fields or _has_order(found.names))
        else found
    )


def _shapes(row: Type) -> dict[str, Any]:
    return {path: getattr(leaf, "shape", None) for path, leaf in leaves(row)}


def _has_order(names: Any) -> bool:
    folded = [name.lower() for name in names]
    return folded == ["x", "y"] or folded == [f"arr_{i}" for i in range(len(names))]


def _names(data_set: DataSet, arrays: Any) -> list[str]:
    names = list(arrays)
    if len(set(names)) < len(names):
        raise CoveyError(f"{data_set.file} has two arrays of one name")
    if missing := [name for name in data_set.fields or () if name not in names]:
        raise CoveyError(f"{data_set.file} has the arrays {names}, and no `{missing[0]}`")
    by_letter = sorted(names, key=str.lower)
    return data_set.fields or (by_letter if _has_order(by_letter) else names)


@contextmanager
def _opened(data_set: DataSet) -> Iterator[Any]:
    """A file's arrays by name, of which none is read yet."""
    try:
        opened = np.load(str(data_set.file), mmap_mode="r")
    except OSError as error:
        raise CoveyError(f"cannot read {data_set.file}: {error.strerror}") from None
    except (ValueError, EOFError, zipfile.BadZipFile):
        what = f"{data_set.file} is not a whole .npz or .npy file of numbers"
        raise CoveyError(f"{what}. Write one with numpy.savez, or give a loader.") from None
    if isinstance(opened, np.ndarray):
        yield {"arr_0": opened}
    else:
        with opened:
            yield opened


def _header(arrays: Any, name: str) -> Any:
    """An array of the right dtype and shape, with none of the file's values."""
    if isinstance(arrays, dict):
        return arrays[name]
    with arrays.zip.open(f"{name}.npy") as member:
        is_first = np.lib.format.read_magic(member) == (1, 0)
        read = (
            np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        )
        shape, _, dtype = read(member)
    return np.broadcast_to(np.empty((), dtype), shape)


def check_reading(data_set: DataSet, reading: Reading, row: Type) -> None:
    """Raise unless a job may read this table as it asks. The file is not opened before approval."""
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
    """Read a table as the plan takes it. Also returns how many of the file's rows it uses."""
    with failing_as(Cause.UNREADABLE):
        cells = own_cells(data_set, reading.schema, context.site)
        arrays: Any = reading.arrays(cells, context.min_cell)
        roles = (arrays if isinstance(reading, Survey) else arrays[1])["role"]
        # Under a budget no cell may decide a refusal, so all rows count.
        count = len(cells) if data_set.budget else int(np.count_nonzero(roles == USED))
        return Table.joining([read_columns(arrays).arrays]), count


def own_cells(data_set: DataSet, schema: Schema, site: str) -> Cells:
    from covey.tabular.loading import read_cells  # which a site without tables need not load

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
    """The notation to read a table with: the owner's settings, and otherwise the job's."""
    names = Notation.__struct_fields__
    return Notation(*(getattr(data_set, name, None) or getattr(given, name) for name in names))
