"""PyTorch's and Hugging Face's data sets as arrays. Neither library is imported unless in use."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from covey.backends.pytorch.tensors import from_tensor, is_instance
from covey.errors import CoveyError
from covey.ir.precision import needs_64_bits
from covey.ir.trees import in_order_of

_ROWS_AT_ONCE = 1024


def opened(data: Any) -> Any:
    """A tensor as an array, a data set as a tuple or a dict of arrays, and all else as it is."""
    if is_instance(data, "torch", "Tensor"):
        return from_tensor(data)
    if is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict"):
        raise CoveyError(f"It has the splits {list(data)}. Choose one.")
    if is_instance(data, "datasets", "IterableDataset"):
        raise CoveyError("It is a stream. Load it without streaming=True.")
    if is_instance(data, "datasets", "Dataset"):
        return _columns_of(data)
    if is_instance(data, "torch.utils.data", "DataLoader"):
        raise CoveyError("It is a DataLoader, but the algorithm makes batches. Give its .dataset.")
    if is_instance(data, "torch.utils.data", "Dataset"):
        return _read_through(data)
    return data


def exact_column(data: Any, name: str) -> Any:
    """A column of a Hugging Face data set with its floats at full width, or else None."""
    has_it = is_instance(data, "datasets", "Dataset") and name in data.column_names
    return data.with_format(None, [name])[:][name] if has_it else None


def _columns_of(data: Any) -> dict[str, Any]:
    """Hugging Face's formats make every float float32, which is undone where it loses too much."""
    columns = dict(
        (data if data.format["type"] else data.with_format("numpy", data.format["columns"]))[:]
    )
    for name in columns.keys() & data.features.keys():
        if "float64" in str(data.features[name]) and data.format["type"] != "custom":
            exact = data.with_format("numpy", [name], dtype=np.float64)[:][name]
            if isinstance(exact, np.ndarray) and needs_64_bits(exact):
                columns[name] = exact
    return columns


def _read_through(dataset: Any) -> Any:
    import torch

    def stacked(rows: list[Any]) -> Any:
        first = rows[0]
        if isinstance(first, Mapping):
            return {name: stacked([row[name] for row in rows]) for name in first}
        if isinstance(first, tuple) or (isinstance(first, list) and any(map(np.ndim, first))):
            return tuple(stacked(list(column)) for column in zip(*rows, strict=True))
        if hasattr(first, "getpixel"):
            raise CoveyError("Its items hold PIL images. Give it the transform ToTensor().")
        if len({np.shape(row) for row in rows}) > 1:
            raise CoveyError("Its items differ in shape. Pad or resize them to one.")
        array = np.array(list(map(opened, rows)))
        is_plain = array.dtype == float and not hasattr(first, "dtype")
        return array.astype(np.float32) if is_plain and not needs_64_bits(array) else array

    if type(dataset) is torch.utils.data.TensorDataset:  # a subclass may transform its items
        return dataset.tensors
    loader = torch.utils.data.DataLoader(
        dataset, _ROWS_AT_ONCE, collate_fn=stacked, generator=torch.Generator()
    )
    if not (parts := list(loader)):
        raise CoveyError("It has no items, so nothing tells its shapes. Leave that client out.")
    try:
        joined = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    except ValueError:
        raise CoveyError("Its items differ in shape. Pad or resize them to one.") from None
    return in_order_of(parts[0], joined)
