"""A site's data sets of arrays."""

import dataclasses
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from covey import types
from covey.data.columns import Columns, Headers, read_columns
from covey.data.datasets import of_loader
from covey.data.lazy_data import LazyData, example_of, read_data
from covey.errors import CoveyError
from covey.federation.messages import Cause, Failure
from covey.ir import trees
from covey.site.orders import failing_as
from covey.site.own_code import RunFile, naming_the_line, run_own
from covey.site.settings import DataSet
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
        advice = "A job in Python takes .npz and .npy files. Give any other a `loader`."
        raise Failure(
            Cause.ROW_TYPE, f"the job wants arrays, and {data_set.file} is a table. {advice}"
        )
    found = _in_form_of(wanted, row_type(data_set), data_set)
    if dict(leaves(found)) != dict(leaves(wanted)):
        advice = " Choose and order a file's arrays with `fields`." * (not data_set.loader)
        if _shapes(found) == _shapes(wanted):
            advice = f" Convert the arrays in {data_set.loader or data_set.file} with .astype."
        raise Failure(Cause.ROW_TYPE, f"the job wants rows of {wanted}, and has {found}.{advice}")


def read_rows(
    data_set: DataSet, wanted: Type, headers: Headers, run: RunFile = run_own
) -> Columns | LazyData:
    """A data set's rows. A loader's data set stays unread if it is lazy."""
    check_rows(data_set, wanted)
    with failing_as(Cause.UNREADABLE):
        if data_set.loader:
            file, _, function = data_set.loader.rpartition(":")
            if not callable(load := run(Path(file)).get(function)):
                raise CoveyError(f"{file} defines no function `{function}`")
            with naming_the_line(Path(file)):
                given = load(Path(data_set.file)) if data_set.file else load()
            data = read_data(of_loader(given), f"what {data_set.loader} gave")
        else:
            with _opened(data_set) as arrays:
                named = {name: arrays[name] for name in _names(data_set, arrays)}
            columns = read_columns(named, str(data_set.file))
            form = _in_form_of(wanted, columns.row, data_set)
            data = Columns(form, columns.arrays, {})
        columns = example_of(data).in_order_of(wanted, headers)
        if reason := wanted.refusal(columns.row):
            raise CoveyError(f"the rows are {columns.row}, and not as declared. {reason}")
        columns = dataclasses.replace(columns, row=wanted)
        return dataclasses.replace(data, example=columns) if isinstance(data, LazyData) else columns


def _in_form_of(wanted: Type, found: Type, data_set: DataSet) -> Type:
    """The row type `found`, as a single array or a tuple if that is the `wanted` form.

    A file's named arrays count as a tuple only if their order is beyond doubt.
    """
    if data_set.loader or not isinstance(found, Struct):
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
