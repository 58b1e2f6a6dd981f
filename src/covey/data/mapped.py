"""Arrays that are mapped from files, whose rows stay there until they are needed."""

import mmap
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from covey.data.clients import Loader
from covey.data.columns import Columns
from covey.ir import trees
from covey.types import Type

_MAPPED_AT_ONCE = 256  # runs of rows, each of which may bring in some megabytes


def is_mapped(columns: Columns) -> bool:
    return any(_file_of(array) is not None for array in columns.arrays)


def dealing(columns: Columns, owners: NDArray[Any], count: int) -> Loader:
    """A loader for a partition in which row `i` belongs to client `owners[i]`."""
    sizes, order = np.bincount(owners, minlength=count), np.argsort(owners, kind="stable")
    arrays = list(map(_Array, columns.arrays))
    identity = [xxhash.xxh3_128_hexdigest(owners.tobytes()), *(x.identity for x in arrays)]
    dealt = _Dealt(columns.row, arrays, order, np.cumsum(np.r_[0, sizes]))
    return Loader(dealt, " ".join(identity), sizes)


def listing(clients: Sequence[Columns]) -> Loader:
    rows = [columns.row for columns in clients]
    parties = [list(map(_Array, columns.arrays)) for columns in clients]

    def load(client: int) -> Any:
        return trees.unflatten(rows[client], (array.take(None) for array in parties[client]))

    identity = " ".join(x.identity for arrays in parties for x in arrays)
    return Loader(load, identity, np.array(list(map(len, clients))))


@dataclass(frozen=True)
class _Dealt:
    row: Type
    arrays: list["_Array"]
    order: NDArray[np.int64]
    bounds: NDArray[np.int64]

    def __call__(self, client: int) -> Any:
        rows = self.order[self.bounds[client] : self.bounds[client + 1]]
        return trees.unflatten(self.row, (array.take(rows) for array in self.arrays))


class _Array:
    """An array that may be mapped. If so, a copy in another process maps the same file."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array, self._file, self._runs = array, _file_of(array), 0

    @property
    def identity(self) -> str:
        """A fingerprint of the array. For a mapped one it reads only about a hundred rows."""
        step = 1 if self._file is None else len(self._array) // 100 + 1
        some = self.take(np.arange(0, len(self._array), step))
        return f"{self._array.shape}{xxhash.xxh3_128_hexdigest(some.tobytes())}"

    def take(self, rows: NDArray[np.int64] | None) -> NDArray[Any]:
        taken = np.array(self._array) if rows is None else self._array[rows]
        self._runs += _MAPPED_AT_ONCE if rows is None else 1 + int((np.diff(rows) != 1).sum())
        if self._file is not None and self._runs >= _MAPPED_AT_ONCE:
            # The system still caches these pages, but they no longer count as this process's.
            self._runs = 0
            self._file.base.madvise(mmap.MADV_DONTNEED)
        return taken

    def __reduce__(self) -> tuple[Any, ...]:
        if (file := self._file) is None:
            return _Array, (self._array,)
        array, path = self._array, os.fspath(file.filename)
        start = file.offset + array.ctypes.data - file.ctypes.data
        return _mapped_again, (path, array.shape, array.dtype, start, array.strides)


def _mapped_again(path: str, shape: Any, dtype: Any, start: int, strides: Any) -> _Array:
    return _Array(np.ndarray(shape, dtype, np.memmap(path, mode="r"), start, strides))


def _file_of(array: Any) -> Any:
    """The np.memmap that `array` is a view of, unless that has changes that its file lacks."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    is_file = isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)
    return array if is_file and array.mode != "c" and array.filename else None
