"""Keeping a table's arrays in memory while there is room, and in a temporary file beyond that."""

import math
import os
import tempfile
import threading
import weakref
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.wire import files

IN_MEMORY = 400 * 2**20  # bytes, for one spool. All of a process's together have twice as much.


class Spool:
    """Keeps arrays. Its file has no name, so that no crash leaves rows behind."""

    _held, _counting = 0, threading.RLock()  # the bytes that all spools have in memory

    def __init__(self) -> None:
        self._room, self._lock = IN_MEMORY, threading.Lock()
        self._file: Any = None

    def keep(self, array: NDArray[Any]) -> "Kept":
        with self._counting:
            if array.nbytes <= self._free():
                return self._counted(array)
        with self._lock, files.explaining(Path(tempfile.gettempdir())):
            if self._file is None:
                self._file = tempfile.TemporaryFile()  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            start = self._file.tell()
            self._file.write(np.ascontiguousarray(array).data)
            self._file.flush()
        return OnDisk(self, start, array.dtype, array.shape)

    def reserve(self, columns: int) -> NDArray[np.float64]:
        """All the room that is left, as so many empty columns. It costs memory only once used."""
        with self._counting:
            return self._counted(np.empty((columns, self._free() // (8 * columns))))

    def read_into(self, array: NDArray[Any], start: int) -> None:
        left = array.reshape(-1).view(np.uint8)
        while len(left):
            count = os.preadv(self._file.fileno(), [left.data], start)
            left, start = left[count:], start + count

    def _free(self) -> int:
        return max(min(self._room, 2 * IN_MEMORY - Spool._held), 0)

    def _counted(self, array: NDArray[Any]) -> NDArray[Any]:
        self._room -= array.nbytes
        Spool._count(array.nbytes)
        weakref.finalize(array, Spool._count, -array.nbytes)
        return array

    @staticmethod
    def _count(size: int) -> None:
        with Spool._counting:
            Spool._held += size


@dataclass(frozen=True)
class OnDisk:
    """An array in a spool's file. Slicing its rows reads nothing, and `np.asarray` reads it."""

    spool: Spool
    start: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice) -> "OnDisk":
        if isinstance(rows, int):
            return replace(self[rows : rows + 1], shape=self.shape[1:])
        first, end, _ = rows.indices(len(self))
        start = self.start + first * math.prod(self.shape[1:]) * self.dtype.itemsize
        return replace(self, start=start, shape=(max(end - first, 0), *self.shape[1:]))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        self.spool.read_into(array := np.empty(self.shape, self.dtype), self.start)
        return array


Kept = NDArray[Any] | OnDisk
