"""Reading what users hand over as rows: an array, or tuples and dicts of arrays of one length."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.types import Tensor, Type
from covey.types.analysis import leaves, with_leaves
from covey.types.kinds import subject


def read_columns(data: Any, what: str = "the data") -> tuple[Type, list[NDArray[Any]]]:
    """The type of one row of `data`, and its columns. Tuples and dicts nest; lists hold rows."""
    try:
        type, columns = trees.describe(_as_arrays(data), trees.tensor_type)
        paths = [path for path, _ in leaves(type)]
        if not columns:
            raise CoveyError("It holds no array.")
        for path, column in zip(paths, columns, strict=True):
            if column.ndim == 0:
                raise CoveyError(f"{subject(path)} is a single value, not an array of rows.")
            if len(column) != len(columns[0]):
                raise CoveyError(
                    f"{subject(path)} has {len(column)} rows, but field `{paths[0]}` has "
                    f"{len(columns[0])}."
                )
    except CoveyError as error:
        advice = "Give arrays with a row for each example, in a tuple such as (x, y) or in a dict."
        raise mistake(f"cannot read {what}", str(error), advice) from None
    rows = [Tensor(trees.tensor_type(x).dtype, x.shape[1:]) for x in columns]
    return with_leaves(type, rows), columns


def _as_arrays(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {name: _as_arrays(part) for name, part in data.items()}
    if isinstance(data, tuple):
        parts = map(_as_arrays, data)
        return data._make(parts) if hasattr(data, "_make") else tuple(parts)
    if np.ma.is_masked(data):
        raise CoveyError("It has masked entries. Fill them in, or drop their rows.")
    try:
        array = np.asarray(data)
    except ValueError:
        raise CoveyError("It holds a list whose items differ in shape.") from None
    is_text = array.dtype.kind in "OT" and all(isinstance(item, str) for item in array.flat)
    return np.array(array.tolist(), str) if is_text else array
