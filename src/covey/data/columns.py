"""Reading what users hand over as rows: an array, or tuples and dicts of arrays of one length."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from covey.backends.pytorch.tensors import from_tensor, is_instance
from covey.data import datasets
from covey.data.generators import Generators
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.types import Tensor, Type
from covey.types.analysis import leaves, with_leaves
from covey.types.kinds import subject

LABEL_NAMES = ("label", "labels", "target", "y")
Headers = dict[str, list[Any]]  # by path, the column names of each array that was a data frame


def opened(data: Any) -> Any:
    """Converts a tensor to an array, and a data set to a tuple or dict of arrays.

    Random transforms are drawn once, always alike. Rows to train on go through `read_data`.
    """
    if type(data) in (np.ndarray, tuple, dict):
        return data
    if is_instance(data, "torch", "Tensor"):
        return from_tensor(data)
    if is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise CoveyError(f"It has the splits {list(data)}. Choose one.")
    if is_instance(data, "datasets", "IterableDataset"):
        raise CoveyError("It is a stream. Load it without streaming=True.")
    if is_instance(data, "torch.utils.data", "DataLoader"):
        raise CoveyError(
            "It is a DataLoader, but the algorithm makes batches. Give its .dataset, and any "
            "collate_fn as collate=."
        )
    if datasets.may_transform(data):
        with Generators(data).seeded(0):
            return datasets.all_items(data)
    return datasets.all_items(data) if datasets.is_dataset(data) else data


@contextmanager
def reading(what: str, advice: str = "") -> Iterator[None]:
    """Adds the user's line, and `what` was being read, to an error."""
    try:
        yield
    except CoveyError as error:
        raise mistake(f"cannot read {what}", str(error), advice) from None


def inputs_and_labels(data: Any) -> tuple[Any, Any] | None:
    """`(x, y)` from a tuple that ends in the labels, or from a dict with one field of labels.

    `x` is the one other part, or a tuple or a dict of several.
    """
    if isinstance(data, tuple) and len(data) > 1:
        return data[0] if len(data) == 2 else data[:-1], data[-1]
    if not isinstance(data, Mapping):
        return None
    labels = [name for name in data if str(name).lower() in LABEL_NAMES]
    rest = {name: part for name, part in data.items() if name not in labels}
    if len(labels) != 1 or not rest:
        return None
    return next(iter(rest.values())) if len(rest) == 1 else rest, data[labels[0]]


def rows_in(batch: Any) -> Any:
    return jax.tree.leaves(batch)[0].shape[0]


@dataclass(frozen=True)
class Columns:
    """Rows stored by column: `arrays` has one array for each leaf of the type `row`."""

    row: Type
    arrays: list[NDArray[Any]]
    headers: Headers

    def __len__(self) -> int:
        return len(self.arrays[0])

    def nested(self) -> Any:
        return trees.unflatten(self.row, self.arrays)

    def in_order_of(self, row: Type, headers: Headers) -> "Columns":
        """These columns with their fields, and any data frame's columns, ordered as another's."""
        arrays = []
        for array, _, path in trees.flatten(self.nested(), row):
            found = trees.tensor_type(array, path)
            mine, theirs = self.headers.get(path), headers.get(path)
            if mine and theirs and mine != theirs:
                if set(mine) != set(theirs) or len(set(mine)) < len(mine):
                    raise CoveyError(f"{subject(path)} has the columns {mine}, and not {theirs}.")
                array = array[:, list(map(mine.index, theirs))]
            arrays.append((array, Tensor(found.dtype, array.shape[1:])))
        return Columns(with_leaves(row, (t for _, t in arrays)), [x for x, _ in arrays], headers)


def read_columns(data: Any, what: str = "the data") -> Columns:
    """Reads the user's data. Tuples and dicts nest. Anything else, even a list, is one array."""
    advice = "Give arrays with a row for each example, in a tuple such as (x, y) or in a dict."
    with reading(what, advice):
        return as_columns(data)


def as_columns(data: Any) -> Columns:
    """As `read_columns`, but an error gives only its cause."""
    shell, parts = trees.split(_wrapped(data))
    paths = [path for path, _ in leaves(shell)]
    arrays = [_as_array(part.data, path) for part, path in zip(parts, paths, strict=True)]
    if not arrays:
        raise CoveyError("It holds no array.")
    for path, array in zip(paths, arrays, strict=True):
        if len(array) != len(arrays[0]):
            raise CoveyError(
                f"{subject(path)} has {len(array)} rows, but field `{paths[0]}` has "
                f"{len(arrays[0])}."
            )
    rows = [
        Tensor(trees.tensor_type(array, path).dtype, array.shape[1:])
        for array, path in zip(arrays, paths, strict=True)
    ]
    frames = zip(paths, (part.data for part in parts), strict=True)
    headers = {path: list(frame.columns) for path, frame in frames if hasattr(frame, "columns")}
    return Columns(with_leaves(shell, rows), arrays, headers)


@dataclass(frozen=True)
class _Leaf:
    data: Any


def _wrapped(data: Any) -> Any:
    """`data` with its lists hidden, so that they are not taken for nesting."""
    data = opened(data)
    if isinstance(data, Mapping):
        return {name: _wrapped(part) for name, part in data.items()}
    if isinstance(data, tuple):
        parts = map(_wrapped, data)
        return data._make(parts) if hasattr(data, "_make") else tuple(parts)
    return _Leaf(data)


def _as_array(data: Any, path: str) -> NDArray[Any]:
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise CoveyError(f"{subject(path)} has masked entries. Fill them in, or drop their rows.")
    try:
        array = np.asarray(list(map(opened, data)) if isinstance(data, list) else data)
    except ValueError:
        raise CoveyError(f"{subject(path)} is a list whose items differ in shape.") from None
    if array.ndim == 0:
        advice = " Make it dense with .toarray()." * hasattr(data, "toarray")
        raise CoveyError(f"{subject(path)} is a {type(data).__name__}, not rows.{advice}")
    if array.dtype == object and array.size and isinstance(array.flat[0], np.ndarray | list):
        raise CoveyError(
            f"{subject(path)} has rows that differ in shape. Pad them, or give collate=."
        )
    if array.dtype == float and not hasattr(data, "dtype") and (large := abs(array) >= 2**53).any():
        given = data.astype(object) if hasattr(data, "astype") else data  # a data frame, or a list
        for item in np.asarray(given, object)[large]:
            if isinstance(item, int | np.integer) and int(item) != int(float(item)):
                raise CoveyError(
                    f"{subject(path)} has {item} among floats, which cannot hold it. "
                    "Give that column as an array of its own."
                )
    is_text = array.dtype.kind in "OT" and all(isinstance(item, str) for item in array.flat)
    return np.array(array.tolist(), str) if is_text else array
