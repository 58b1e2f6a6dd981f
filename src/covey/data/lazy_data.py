"""Data that stays unread until it is trained on: telling it apart, and reading it by batches."""

import copy
import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.backends.pytorch.threads import share_cores, usual_threads
from covey.data import datasets
from covey.data.columns import Columns, as_columns, opened, read_columns, reading
from covey.data.generators import Generators
from covey.errors import CoveyError, mistake
from covey.ir.precision import needs_64_bits
from covey.ir.random_rows import RandomRows
from covey.ir.randomness import Seeds, derive, root_seed
from covey.types import Tensor, Type
from covey.types.analysis import leaves, with_leaves

PROBES = 32  # the items that are read twice, to see whether a seed decides them
MAX_KEPT = 2**30  # bytes of a data set that is kept in memory, if it draws no random numbers
_SHAPES = 256  # the items that are collated alone, to see which of their sizes differ
_TEXTS = 20_000
_FIXED = root_seed(0)  # of the draw that is scored, shown and fingerprinted


@dataclass(frozen=True, eq=False)
class LazyData(RandomRows):
    """The `rows` of `data`: a data set that is read as needed, or a tuple or dict with one.

    `example` has a few rows, whose type every batch must have. `pick` turns a batch of `data` into
    one of that type. `cores` is PyTorch's usual thread count, or 0 without PyTorch. Data that
    `is_pinned` is drawn alike whatever the seed.
    """

    data: Any
    rows: NDArray[np.int64]
    example: Columns
    what: str
    cores: int
    pick: Callable[[Any], Any] = lambda batch: batch
    is_pinned: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    def draw(
        self, batches: Iterable[NDArray[np.int64]], seed: Seeds
    ) -> Iterator[list[NDArray[Any]]]:
        # How PyTorch rounds depends on its thread count, which a model may have set for a worker.
        if self.cores and threading.current_thread() is not threading.main_thread():
            share_cores(self.cores)
        generators, data, seed = (
            Generators(self.data),
            self.data,
            _FIXED if self.is_pinned else seed,
        )
        if self._has_stream:
            with generators.seeded(seed), reading(self.what):
                data = _mapped(self._one_pass, data)
        for number, batch in enumerate(batches):
            with generators.seeded(derive(seed, number)):
                read = _read_at(data, self.rows[batch], self.what, self.pick)
            yield self._conformed(read)

    def fixed(self) -> Columns:
        """One draw of all rows, which is the same each time."""
        whole = self.draw([np.arange(len(self))], _FIXED)  # so that all are padded alike
        blocks = list(whole if self.collate and len(self) else self.blocks(_FIXED)) or [
            [x[:0] for x in self.example.arrays]
        ]
        return replace(self.example, arrays=list(map(np.concatenate, zip(*blocks, strict=True))))

    def sample(self, count: int, also: Iterable[int] = ()) -> list[NDArray[Any]]:
        """One draw of up to `count` rows from all over the data, which is the same each time."""
        rows = np.unique([*datasets.spread(len(self), count), *also])
        return next(self.draw([rows], _FIXED))

    def in_parts(self) -> Iterator[list[NDArray[Any]]]:
        """One draw of all rows, a few at a time, in which no row is padded to fit another."""
        rows = np.arange(len(self)).reshape(-1, 1)
        return self.draw(rows, _FIXED) if self.collate else self.blocks(_FIXED)

    @property
    def collate(self) -> Any:
        return self.data.collate if isinstance(self.data, datasets.Collated) else None

    @property
    def fits_in_memory(self) -> bool:
        """Whether its rows can be held as one table, in which all have the same shape."""
        example = self.example
        size = sum(x.nbytes for x in example.arrays) * len(self) / max(len(example), 1)
        return not self.collate and size <= MAX_KEPT

    def to_score(self) -> "Columns | LazyData":
        """These rows with one draw of any random transforms."""
        return self.fixed() if self.fits_in_memory else replace(self, is_pinned=True)

    def kept(self) -> "Columns | LazyData":
        """These rows in memory, unless reading them draws a random number."""
        with Generators(self.data).watched() as has_drawn:
            for rows in (self.rows[:1], self.rows) if len(self) else ():
                read = _read_at(self.data, rows, self.what, self.pick)
                if has_drawn():
                    return self
        return replace(self.example, arrays=self._conformed(read)) if len(self) else self

    def column(self, choose: Callable[[Any], Any]) -> NDArray[Any]:
        """What `choose` takes from each block of the fixed draw, such as labels, for all rows."""
        blocks = (replace(self.example, arrays=arrays).nested() for arrays in self.blocks(_FIXED))
        return np.concatenate(list(map(choose, blocks)))

    def picking(self, pick: Callable[[Any], Any]) -> "LazyData":
        return replace(self, example=read_columns(pick(self.example.nested())), pick=pick)

    def at(self, rows: NDArray[Any]) -> "LazyData":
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
                advice = " So few differ that none was seen before. Pad them too." * bool(
                    self.collate
                )
                source = "`collate` gives" if self.collate else "Its transforms give"
                raise CoveyError(f"{source} rows of {read.row} at times. {reason}{advice}")
        return read.arrays


def read_data(
    data: Any,
    what: str = "the data",
    probes: int = PROBES,
    collate: Any = None,
    stays_lazy: bool = False,
) -> Columns | LazyData:
    """Reads data to train on. Of a data set that stays lazy, it reads only `probes` items.

    That is one with random transforms or a `collate` function, or one too large to keep.
    """
    if isinstance(data, Columns | LazyData):
        return data
    with reading(what):
        data = data if collate is None else datasets.Collated(data, collate)
    if not holds_dataset(data):
        return read_columns(data, what)
    with reading(what):
        data = read_unless_lazy(data, probes, stays_lazy)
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
        if isinstance(data, datasets.Collated):
            with reading(what):
                example = _with_varying_sizes(example, data, probes / PROBES)
    cores = usual_threads() if "torch" in sys.modules else 0
    return LazyData(data, np.arange(size), example, what, cores)


def _with_varying_sizes(example: Columns, data: datasets.Collated, share: float) -> Columns:
    """`example`, with an unknown size in its type for each that differs from batch to batch.

    Texts may nearly all be cut to one length, so more of those are searched for one that is not.
    """
    row, has_tokens = example.row, any(x.ndim == 2 and x.dtype.kind == "i" for x in example.arrays)
    first, more = (datasets.spread(len(data), int(n * share)).tolist() for n in (_SHAPES, _TEXTS))
    for count, at in enumerate(first + more * has_tokens):
        if count >= len(first) and row != example.row:
            break
        (item,) = data.fetched([at])
        row = joined(row, as_columns(data.batch([item, copy.deepcopy(item)])).row)
    return replace(example, row=row)


def joined(row: Type, other: Type) -> Type:
    """The type `row`, with an unknown size wherever that of `other` differs."""
    theirs = {path: getattr(leaf, "shape", None) for path, leaf in leaves(other)}

    def loosened(path: str, leaf: Any) -> Type:
        if len(shape := theirs.get(path) or ()) != len(leaf.shape):
            return leaf  # type: ignore[no-any-return]
        pairs = zip(leaf.shape, shape, strict=True)
        return Tensor(leaf.dtype, tuple(a if a == b else None for a, b in pairs))

    return with_leaves(row, itertools.starmap(loosened, leaves(row)))


def example_of(data: Columns | LazyData) -> Columns:
    return data.example if isinstance(data, LazyData) else data


def fixed(data: Columns | LazyData) -> Columns:
    return data.fixed() if isinstance(data, LazyData) else data


def holds_dataset(data: Any) -> bool:
    return any(map(datasets.may_transform, _leaves(data)))


def read_unless_lazy(data: Any, probes: int = PROBES, stays_lazy: bool = False) -> Any:
    """`data` with arrays in place of each data set that does not stay lazy."""
    if datasets.is_stream(data):
        return data if (items := _read_stream(data, probes)) is None else items
    if datasets.may_transform(data):
        stays_lazy |= isinstance(data, datasets.Collated)
        return data if (items := _read_dataset(data, probes, stays_lazy)) is None else items
    read = functools.partial(read_unless_lazy, probes=probes, stays_lazy=stays_lazy)
    return _each(read, opened(data))


def _read_dataset(dataset: Any, probes: int, stays_lazy: bool) -> Any:
    """All items, or None if it stays lazy. A transform that seldom acts still draws each time."""
    with Generators(dataset).watched() as has_drawn:
        first = _sample(dataset, probes)
        if not (first and has_drawn()):
            size = len(dataset) * sum(map(len, first)) / max(len(first), 1)
            is_kept = not len(dataset) or not (stays_lazy or size > MAX_KEPT)
            items = datasets.all_items(dataset) if is_kept else None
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
