"""Storing clients' states by name: in memory up to a limit, and otherwise in a log file.

The log is append-only. Each record has the sizes of a name and a message, and then both. The last
record for a name is the current one.
"""

import os
import struct
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from covey import wire
from covey.errors import CoveyError
from covey.ir.trees import Array
from covey.wire import files

MAX_HELD = 2**28  # bytes
_OVERHEAD = 160  # bytes that an array takes beside its contents
_SIZES = struct.Struct("<IQ")
_LEAST_WASTE = 2**24  # bytes of outdated records that are worth a new log

Mark = tuple[int, int]  # a log's number in its run folder, and how many of its bytes count


class StateStore(Mapping[str, list[Array]]):
    """Maps names to lists of arrays. Its log is a temporary file, unless `opened` in a folder."""

    def __init__(self) -> None:
        self._held, self._held_bytes = dict[str, list[Array]](), 0
        self._places: dict[str, int | None] = {}  # in the log, or None until it is saved
        self._unsaved, self._records = list[str](), 0
        self._log: _Log | None = None
        self._folder: Path | None = None
        self._number = 0
        self._last_read: tuple[int | None, list[Array]] = None, []

    @classmethod
    def opened(cls, folder: Path, mark: Mark, writable: bool = False) -> "StateStore":
        """Opens a folder's store as it was at `mark`. If `writable`, later records are removed."""
        store, (number, size) = cls(), mark
        store._folder, store._number = folder, number
        if size:
            store._log = _Log(_path(folder, number), size, writable)
            for name, place in store._log.scan():
                store._places[name], store._records = place, store._records + 1
        if writable:
            store.remove_other_logs()
        return store

    def __len__(self) -> int:
        return len(self._places)

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> list[Array]:
        if name in self._held:
            return self._held[name]
        place, last = self._places[name], self._last_read
        if place != last[0]:
            assert self._log
            assert place is not None
            self._last_read = last = place, self._log.read(place)
        return last[1]

    def __setitem__(self, name: str, arrays: list[Array]) -> None:
        if name not in self._held:
            size = sum(array.nbytes + _OVERHEAD for array in arrays)
            if self._held_bytes + size > MAX_HELD:
                self._append(name, arrays)
                return
            self._held_bytes += size
        if self._folder and self._places.get(name, 0) is not None:
            self._unsaved.append(name)
        self._held[name], self._places[name] = arrays, None

    def save(self) -> Mark:
        """Append what has changed, or start a new log if most of this one would be outdated."""
        if self._is_wasteful(len(self._unsaved)):
            self._rewrite()
        for name in self._unsaved:
            self._append(name, self._held[name])
        self._unsaved = []
        return self._number, self._log.sync() if self._log else 0

    def remove_other_logs(self) -> None:
        """Deletes the folder's older logs. Call it once no checkpoint refers to them."""
        assert self._folder
        with files.explaining(self._folder):
            logs = self._folder.glob(_path(Path(), "[0-9]*").name)
            if others := [path for path in logs if not (self._log and path == self._log.path)]:
                directory = os.open(self._folder, os.O_RDONLY)
                os.fsync(directory)  # or a power cut could bring back a checkpoint that needs one
                os.close(directory)
            for path in others:
                path.unlink()

    def _append(self, name: str, arrays: list[Array]) -> None:
        if not self._folder and self._is_wasteful(1):
            self._rewrite()
        self._log = self._log or self._new_log()
        self._places[name], self._records = self._log.append(name, arrays), self._records + 1

    def _is_wasteful(self, more: int) -> bool:
        is_large = self._log is not None and self._log.size > _LEAST_WASTE
        return is_large and self._records + more > 2 * len(self._places)

    def _rewrite(self) -> None:
        log = self._new_log()
        saved = [name for name, place in self._places.items() if place is not None]
        self._places |= {name: log.append(name, self[name]) for name in saved}
        self._log, self._records, self._last_read = log, len(saved), (None, [])

    def _new_log(self) -> "_Log":
        self._number += 1
        return _Log(self._folder and _path(self._folder, self._number), 0, writable=True)


class _Log:
    """An open log file, which stays readable even after it is deleted."""

    def __init__(self, path: Path | None, size: int, writable: bool) -> None:
        self.path, self.size, self._synced = path or Path(tempfile.gettempdir()), size, size
        with files.explaining(self.path):
            mode = "rb" if not writable else "r+b" if size else "w+b"
            self._file = path.open(mode) if path else tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            if os.fstat(self._file.fileno()).st_size < size:
                raise self._damaged()
            if writable:
                self._file.truncate(size)

    def append(self, name: str, arrays: list[Array]) -> int:
        key, message = name.encode(errors="surrogatepass"), wire.dumps([*map(np.asarray, arrays)])
        place, record = self.size, memoryview(_SIZES.pack(len(key), len(message)) + key + message)
        with files.explaining(self.path):
            while self.size < place + len(record):
                self.size += os.pwrite(self._file.fileno(), record[self.size - place :], self.size)
        return place

    def read(self, place: int) -> list[Array]:
        _, start, size = self._head(place)
        try:
            return [np.array(array) for array in wire.loads(self._bytes(start, size), tags=())]
        except CoveyError:
            raise self._damaged() from None

    def scan(self) -> Iterator[tuple[str, int]]:
        place = 0
        while place < self.size:
            name, start, size = self._head(place)
            yield name, place
            place = start + size

    def sync(self) -> int:
        if self._synced < self.size:
            with files.explaining(self.path):
                os.fsync(self._file.fileno())
        self._synced = self.size
        return self.size

    def _head(self, place: int) -> tuple[str, int, int]:
        """A record's name, and where its message starts and how long that is."""
        length, size = _SIZES.unpack(self._bytes(place, _SIZES.size))
        name = self._bytes(place + _SIZES.size, length).decode(errors="surrogatepass")
        if (start := place + _SIZES.size + length) + size > self.size:
            raise self._damaged()
        return name, start, size

    def _bytes(self, start: int, size: int) -> bytes:
        if start + size > self.size:
            raise self._damaged()
        steps = range(start, start + size, 2**30)  # one call reads at most 2 GiB
        return b"".join(
            os.pread(self._file.fileno(), min(start + size - i, 2**30), i) for i in steps
        )

    def _damaged(self) -> CoveyError:
        return CoveyError(f"{self.path} is damaged. Restore it from a copy, or use another folder.")


def _path(folder: Path, number: int | str) -> Path:
    return folder / f"states-{number}.log"
