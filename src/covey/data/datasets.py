"""Reading the items of PyTorch's and Hugging Face's data sets as arrays."""

import itertools
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from covey.backends.pytorch.tensors import from_tensor, is_instance, is_tensor
from covey.errors import CoveyError
from covey.ir.precision import needs_64_bits
from covey.ir.trees import in_order_of

_ROWS_AT_ONCE = 1024


_ONE_SHAPE = (
    "Its items differ in shape. Resize them to one, or give a function that pads as collate=."
)


@dataclass(frozen=True, eq=False)
class Collated:
    """A data set with the user's own function from a list of its items to a batch.

    `items` may also be a list, or a tuple or dict of lists. `hidden` is a field that is left out.
    """

    items: Any
    collate: Callable[[list[Any]], Any]
    hidden: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.collate):
            raise CoveyError("`collate` must be a function from a list of items to a batch.")
        parts = self._parts
        if not all(hasattr(x, "__len__") and not is_stream(x) for x in parts):
            raise CoveyError("With collate=, it must be a list, or a data set with a length.")
        if len(sizes := set(map(len, parts))) != 1:
            raise CoveyError(f"Its parts differ in length: {sorted(sizes)}.")

    @property
    def _parts(self) -> list[Any]:
        items = self.items.values() if type(self.items) is dict else self.items
        return list(items) if type(self.items) in (tuple, dict) else [items]

    def __len__(self) -> int:
        return len(self._parts[0])

    def fetched(self, rows: list[int]) -> list[Any]:
        found = [_fetched(part, rows) for part in self._parts]
        if type(self.items) is dict:
            return [dict(zip(self.items, item, strict=True)) for item in zip(*found, strict=True)]
        return list(zip(*found, strict=True)) if type(self.items) is tuple else found[0]

    def batch(self, items: list[Any]) -> Any:
        if self.hidden:
            items = [{name: x for name, x in item.items() if name != self.hidden} for item in items]
        batch = _as_arrays(self.collate(items))
        for array in jax.tree.leaves(batch):
            if array.shape[:1] != (len(items),):
                raise CoveyError(
                    f"For {len(items)} items, `collate` gave an array of shape {array.shape}. Each "
                    "must have a row for each item, as pad_sequence gives with batch_first=True."
                )
        return batch


def of_loader(data: Any) -> Any:
    """A `DataLoader`'s data set, with its `collate_fn`. Anything else is left as it is."""
    if not is_instance(data, "torch.utils.data", "DataLoader"):
        return data
    samplers = "SequentialSampler", "RandomSampler"
    if not is_stream(data.dataset) and not (
        is_instance(data.sampler, "torch.utils.data", *samplers)
        and is_instance(data.batch_sampler, "torch.utils.data", "BatchSampler")
        and data.batch_sampler.sampler is data.sampler
        and len(data.sampler) == len(data.dataset)
    ):
        raise CoveyError("Its DataLoader has a sampler of its own. Choose the rows with a Subset.")
    is_usual = data.collate_fn is sys.modules["torch.utils.data"].default_collate
    return data.dataset if is_usual else Collated(data.dataset, data.collate_fn)


def is_dataset(data: Any) -> bool:
    if isinstance(data, Collated):
        return True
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
    if isinstance(dataset, Collated) and len(dataset):
        return items_at(dataset, list(range(len(dataset))))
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
        raise CoveyError(_ONE_SHAPE) from None
    return in_order_of(parts[0], joined)


def items_at(dataset: Any, rows: list[int]) -> Any:
    """Some items as arrays. A transform of batches gets them all at once, as in a `DataLoader`."""
    if _is_table(dataset):
        return dict(dataset[rows])
    if isinstance(dataset, Collated):
        return dataset.batch(dataset.fetched(rows))
    return _stacked(_fetched(dataset, rows))


def _fetched(dataset: Any, rows: list[int]) -> list[Any]:
    fetch = getattr(dataset, "__getitems__", None)
    return list(fetch(rows)) if fetch else [getattr(dataset, "iloc", dataset)[row] for row in rows]


def _as_arrays(batch: Any) -> Any:
    if is_instance(batch, "torch.nn.utils.rnn", "PackedSequence"):
        raise CoveyError(
            "`collate` gave a PackedSequence. Give the padded rows and their lengths, and pack "
            "them in the module's forward."
        )
    if isinstance(batch, Mapping):
        return {name: _as_arrays(part) for name, part in batch.items()}
    if hasattr(batch, "shape"):
        return from_tensor(batch) if is_tensor(batch) else np.asarray(batch)
    if not isinstance(batch, tuple | list):
        raise CoveyError(f"`collate` gave a {type(batch).__name__}, where tensors are expected.")
    if any((hasattr(part, "shape") and part.shape) or isinstance(part, Mapping) for part in batch):
        return tuple(map(_as_arrays, batch))
    return _stacked(list(batch))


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
        raise CoveyError(_ONE_SHAPE)
    array = np.array([from_tensor(row) if is_tensor(row) else row for row in rows])
    is_plain = array.dtype == float and not hasattr(first, "dtype")
    return array.astype(np.float32) if is_plain and not needs_64_bits(array) else array
