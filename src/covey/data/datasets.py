"""Reading the items of PyTorch's and Hugging Face's data sets as arrays."""

import itertools
import sys
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from covey.backends.pytorch.tensors import from_tensor, is_instance, is_tensor
from covey.errors import CoveyError
from covey.ir.precision import needs_64_bits
from covey.ir.trees import in_order_of

_ROWS_AT_ONCE = 1024


def is_dataset(data: Any) -> bool:
    return _is_table(data) or is_instance(data, "torch.utils.data", "Dataset")


def is_stream(data: Any) -> bool:
    return is_instance(data, "torch.utils.data", "IterableDataset")


def may_transform(data: Any) -> bool:
    """Whether `data` is a data set that can run the user's code on its items."""
    if type(data) in (np.ndarray, tuple, dict):
        return False
    if _is_table(data):
        return bool(data.format["type"] == "custom")
    is_refused = is_instance(data, "datasets", "IterableDataset")
    return is_dataset(data) and not is_refused and not _holds_tensors(data)


def all_items(dataset: Any) -> Any:
    """A data set's items, as a tuple or dict of arrays."""
    if _is_table(dataset):
        return _columns_of(dataset)
    if _holds_tensors(dataset):
        return dataset.tensors
    if is_stream(dataset):
        import torch

        loader = torch.utils.data.DataLoader(
            dataset, _ROWS_AT_ONCE, collate_fn=_stacked, generator=torch.Generator()
        )
        parts = list(loader)
    else:
        rows = range(len(dataset))
        starts = rows[::_ROWS_AT_ONCE]
        parts = [items_at(dataset, list(rows[i : i + _ROWS_AT_ONCE])) for i in starts]
    if not parts:
        raise CoveyError("It has no items, so nothing tells its shapes. Leave that client out.")
    if len(parts) == 1:
        return parts[0]
    try:
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    except ValueError:
        raise CoveyError("Its items differ in shape. Pad or resize them to one.") from None
    return in_order_of(parts[0], joined)


def items_at(dataset: Any, rows: list[int]) -> Any:
    """Some items as arrays. A transform of batches gets them all at once, as in a `DataLoader`."""
    if _is_table(dataset):
        return dict(dataset[rows])
    fetch = getattr(dataset, "__getitems__", None)
    return _stacked(fetch(rows) if fetch else [dataset[row] for row in rows])


def sample_of(dataset: Any, count: int) -> Any:
    """Up to `count` items from all over a data set or the start of a stream, or None if empty."""
    if is_stream(dataset):
        items = list(itertools.islice(dataset, count))
        return _stacked(items) if items else None
    return items_at(dataset, spread(len(dataset), count).tolist()) if len(dataset) else None


def spread(size: int, count: int) -> Any:
    """Up to `count` of the numbers below `size`, evenly spaced."""
    return np.linspace(0, size - 1, min(count, size)).round().astype(np.int64)


def exact_column(data: Any, name: str) -> Any:
    """A column of a Hugging Face data set with its floats at full width, or else None."""
    has_it = _is_table(data) and name in data.column_names
    return data.with_format(None, [name])[:][name] if has_it else None


def _is_table(data: Any) -> bool:
    return is_instance(data, "datasets", "Dataset")


def _holds_tensors(data: Any) -> bool:
    """Whether it is a plain `TensorDataset`. A subclass may transform its items."""
    is_one = is_instance(data, "torch.utils.data", "TensorDataset")
    return is_one and type(data).__module__ == "torch.utils.data.dataset"


def _columns_of(data: Any) -> dict[str, Any]:
    """A Hugging Face data set's columns. Floats are float32 unless that would lose too much."""
    columns = dict(
        (data if data.format["type"] else data.with_format("numpy", data.format["columns"]))[:]
    )
    for name in columns.keys() & data.features.keys():
        if "float64" in str(data.features[name]) and data.format["type"] != "custom":
            exact = data.with_format("numpy", [name], dtype=np.float64)[:][name]
            if isinstance(exact, np.ndarray) and needs_64_bits(exact):
                columns[name] = exact
    return columns


def _stacked(rows: list[Any]) -> Any:
    first = rows[0]
    if isinstance(first, Mapping):
        return {name: _stacked([row[name] for row in rows]) for name in first}
    if isinstance(first, tuple) or (isinstance(first, list) and any(map(np.ndim, first))):
        return tuple(_stacked(list(column)) for column in zip(*rows, strict=True))
    if hasattr(first, "getpixel"):
        raise CoveyError("Its items hold PIL images. Give it the transform ToTensor().")
    are_tensors = is_tensor(first) and all(type(row) is type(first) for row in rows)
    if are_tensors and len({(row.shape, row.dtype) for row in rows}) == 1:
        return from_tensor(sys.modules["torch"].stack(rows))
    if len({np.shape(row) for row in rows}) > 1:
        raise CoveyError("Its items differ in shape. Pad or resize them to one.")
    array = np.array([from_tensor(row) if is_tensor(row) else row for row in rows])
    is_plain = array.dtype == float and not hasattr(first, "dtype")
    return array.astype(np.float32) if is_plain and not needs_64_bits(array) else array
