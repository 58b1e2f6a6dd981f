"""Data with random transforms: telling it from other data, and reading it a batch at a time."""

import functools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.backends.pytorch.threads import share_cores
from covey.data import datasets
from covey.data.columns import Columns, as_columns, opened, read_columns, reading
from covey.data.generators import Generators
from covey.errors import CoveyError, mistake
from covey.ir.precision import needs_64_bits
from covey.ir.random_rows import RandomRows
from covey.ir.randomness import Seeds, derive, root_seed

PROBES = 32  # the items that are read twice, to see whether a seed decides them
_FIXED = root_seed(0)  # of the draw that is scored, shown and fingerprinted


@dataclass(frozen=True, eq=False)
class RandomData(RandomRows):
    """The `rows` of `data`: a data set with random transforms, or a tuple or dict with one.

    `example` has a few rows, whose type every batch must have. `pick` turns a batch of `data` into
    one of that type. `cores` is PyTorch's usual thread count, or 0 without PyTorch.
    """

    data: Any
    rows: NDArray[np.int64]
    example: Columns
    what: str
    cores: int
    pick: Callable[[Any], Any] = lambda batch: batch

    def __len__(self) -> int:
        return len(self.rows)

    def draw(
        self, batches: Iterable[NDArray[np.int64]], seed: Seeds
    ) -> Iterator[list[NDArray[Any]]]:
        # How PyTorch rounds depends on its thread count, which a model may have set for a worker.
        if self.cores and threading.current_thread() is not threading.main_thread():
            share_cores(self.cores)
        generators, data = Generators(self.data), self.data
        if self._has_stream:
            with generators.seeded(seed), reading(self.what):
                data = _mapped(self._one_pass, data)
        for number, batch in enumerate(batches):
            with generators.seeded(derive(seed, number)):
                read = _read_at(data, self.rows[batch], self.what, self.pick)
            yield self._conformed(read)

    def fixed(self) -> Columns:
        """One draw of all rows, which is the same each time."""
        blocks = list(self.blocks(_FIXED)) or [[x[:0] for x in self.example.arrays]]
        return replace(self.example, arrays=list(map(np.concatenate, zip(*blocks, strict=True))))

    def sample(self, count: int) -> list[NDArray[Any]]:
        """One draw of up to `count` rows from all over the data, which is the same each time."""
        return next(self.draw([datasets.spread(len(self), count)], _FIXED))

    def column(self, choose: Callable[[Any], Any]) -> NDArray[Any]:
        """What `choose` takes from each block of the fixed draw, such as labels, for all rows."""
        blocks = (replace(self.example, arrays=arrays).nested() for arrays in self.blocks(_FIXED))
        return np.concatenate(list(map(choose, blocks)))

    def picking(self, pick: Callable[[Any], Any]) -> "RandomData":
        return replace(self, example=read_columns(pick(self.example.nested())), pick=pick)

    def at(self, rows: NDArray[Any]) -> "RandomData":
        """Some of these rows, by their numbers or by a mask."""
        if self._has_stream:
            raise mistake(
                "cannot divide an IterableDataset that has random transforms",
                "It must be read anew in each epoch, and a stream cannot be read by row.",
                "Make it a Dataset with __getitem__, or give from_clients a stream for each part.",
            )
        return replace(self, rows=self.rows[rows])

    @property
    def _has_stream(self) -> bool:
        return any(map(datasets.is_stream, _leaves(self.data)))

    def _one_pass(self, part: Any) -> Any:
        if not datasets.is_stream(part):
            return part
        items = datasets.all_items(part)
        if (count := len(as_columns(items))) != len(self):
            raise CoveyError(f"It gave {len(self)} items, and now {count}. Keep to one number.")
        return items

    def _conformed(self, read: Columns) -> list[NDArray[Any]]:
        like = self.example
        if (read.row, read.headers) == (like.row, like.headers):
            return read.arrays
        with reading(self.what):
            read = read.in_order_of(like.row, like.headers)
            # The dtype of a batch of Python numbers depends on their values.
            arrays = list(map(_in_dtype_of, read.arrays, like.arrays))
            read = as_columns(replace(like, arrays=arrays).nested())
            if reason := like.row.refusal(read.row):
                raise CoveyError(f"Its transforms give rows of {read.row} at times. {reason}")
        return read.arrays


def read_data(data: Any, what: str = "the data", probes: int = PROBES) -> Columns | RandomData:
    """Reads data to train on. Data with random transforms stays unread, but for `probes` items."""
    if isinstance(data, Columns | RandomData):
        return data
    if not holds_dataset(data):
        return read_columns(data, what)
    with reading(what):
        data = read_unless_random(data, probes)
    if not holds_dataset(data):
        return read_columns(data, what)
    with Generators(data).seeded(_FIXED):
        with reading(what):
            passed = _mapped(lambda x: datasets.all_items(x) if datasets.is_stream(x) else x, data)
        parts = _leaves(passed)
        sizes = {len(x if datasets.is_dataset(x) else read_columns(x, what)) for x in parts}
        if len(sizes) > 1:
            raise mistake(f"cannot read {what}", f"Its parts differ in length: {sorted(sizes)}.")
        (size,) = sizes
        example = _read_at(passed, datasets.spread(size, max(probes, 1)), what, lambda batch: batch)
    cores = torch.get_num_threads() if (torch := sys.modules.get("torch")) else 0
    return RandomData(data, np.arange(size), example, what, cores)


def example_of(data: Columns | RandomData) -> Columns:
    return data.example if isinstance(data, RandomData) else data


def fixed(data: Columns | RandomData) -> Columns:
    return data.fixed() if isinstance(data, RandomData) else data


def holds_dataset(data: Any) -> bool:
    return any(map(datasets.may_transform, _leaves(data)))


def read_unless_random(data: Any, probes: int = PROBES) -> Any:
    """`data` with arrays in place of each data set that draws no random numbers."""
    if datasets.may_transform(data):
        read = _read_stream if datasets.is_stream(data) else _read_dataset
        return data if (items := read(data, probes)) is None else items
    data = opened(data)
    return _each(functools.partial(read_unless_random, probes=probes), data)


def _read_dataset(dataset: Any, probes: int) -> Any:
    """All items, or None if they are random. A transform that seldom acts still draws each time."""
    with Generators(dataset).watched() as has_drawn:
        first = _sample(dataset, probes)
        if not (first and has_drawn()):
            items = datasets.all_items(dataset)
            if not has_drawn() and _sample(dataset, probes) == first:
                return items
        draws = has_drawn()
    _require_repeatable(dataset, probes, draws)
    return None


def _read_stream(stream: Any, probes: int) -> Any:
    """All items, or None if they are random. It is read whole first, since it may not restart."""
    with Generators(stream).watched() as has_drawn:
        items = datasets.all_items(stream)
        if not (draws := has_drawn()) and _sample(stream, probes) == _sample(stream, probes):
            return None if has_drawn() else items
        if not _sample(stream, 1):
            what = "It draws random numbers, but gives its items only once."
            raise CoveyError(f"{what} Start anew in __iter__.")
    _require_repeatable(stream, probes, draws)
    with Generators(stream).seeded(1):
        first, other = _rows_of(items), _rows_of(datasets.all_items(stream))
    only_shuffles = first != other and sorted(first) == sorted(other)
    return items if only_shuffles else None


def _require_repeatable(dataset: Any, probes: int, has_drawn: bool) -> None:
    """Raises unless a seed decides the items of a data set that has drawn, or whose items varied.

    Its generators are looked for again, since its first read may have made one.
    """
    samples = []
    for _ in range(2):
        with Generators(dataset).watched() as draws:
            samples.append(_sample(dataset, probes))
            has_drawn |= draws()
    if samples[0] != samples[1] or not has_drawn:
        raise CoveyError(
            "Its items differ from read to read under one seed, so a run could not repeat. "
            "A transform may change the stored data in place, count its calls, or make a "
            "generator with no seed, as np.random.default_rng() does. Work on a copy, and draw "
            "from torch, np.random, random, or a generator that the data set holds."
        )


def _sample(dataset: Any, count: int) -> list[bytes]:
    items = datasets.sample_of(dataset, count) if count else None
    return [] if items is None else _rows_of(items)


def _rows_of(items: Any) -> list[bytes]:
    arrays = _leaves(items)
    if not all(isinstance(x, np.ndarray) and not x.dtype.hasobject for x in arrays):
        arrays = as_columns(items).arrays
    return [b"".join(part.tobytes() for part in row) for row in zip(*arrays, strict=True)]


def _read_at(data: Any, rows: NDArray[np.int64], what: str, pick: Callable[[Any], Any]) -> Columns:
    def take(part: Any) -> Any:
        if datasets.is_dataset(part):
            return datasets.items_at(part, rows.tolist())
        if isinstance(part, list):
            return [part[row] for row in rows]
        is_frame = hasattr(part, "columns")
        return getattr(part, "iloc", part)[rows] if is_frame else np.asarray(part)[rows]

    with reading(what):
        return as_columns(pick(_mapped(take, data)))


def _in_dtype_of(array: NDArray[Any], like: NDArray[Any]) -> NDArray[Any]:
    """Numbers as the floats of `like`, if that at most rounds them."""
    if array.dtype == like.dtype or like.dtype.kind != "f" or array.dtype.kind not in "if":
        return array
    together = np.concatenate([array.ravel(), like.ravel()], dtype=np.float64)
    return array if like.itemsize < 8 and needs_64_bits(together) else array.astype(like.dtype)


def _each(function: Callable[[Any], Any], data: Any) -> Any:
    """A tuple or dict with `function` applied to its parts. Anything else is left as it is."""
    if isinstance(data, Mapping):
        return {name: function(part) for name, part in data.items()}
    if isinstance(data, tuple):
        return getattr(data, "_make", tuple)(map(function, data))
    return data


def _mapped(function: Callable[[Any], Any], data: Any) -> Any:
    is_nested = isinstance(data, Mapping | tuple)
    return _each(functools.partial(_mapped, function), data) if is_nested else function(data)


def _leaves(data: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, data)
    return found
