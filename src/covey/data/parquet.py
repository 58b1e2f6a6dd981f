"""Clients whose rows stay in Parquet files until they are needed."""

import os
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.parquet
from numpy.typing import NDArray

from covey.data.clients import Clients, Loader, loaded_by
from covey.errors import CoveyError, mistake

_CACHED_BYTES = 2**28  # of row groups


def clients_in(path: Path, client: str | None, columns: Iterable[str] | None) -> Clients:
    wanted = [columns] if isinstance(columns, str) else columns and list(columns)
    source: _Folder | _File
    if path.is_dir() == bool(client) and path.exists():
        raise mistake(
            "from_parquet takes a folder with a file or a folder for each client, or one file "
            "and the `client` column that says whose each row is"
        )
    try:
        source = _File(path, client or "", wanted) if not path.is_dir() else _Folder(path, wanted)
    except CoveyError as error:
        raise mistake(str(error)) from None
    if not source.names:
        raise mistake(f"{path} holds no client's rows")
    return loaded_by(Loader(source, source.identity, source.sizes), source.names)


class _Folder:
    """Loads clients from a folder, where each is a file or a subfolder such as `user=7`."""

    sizes = None

    def __init__(self, path: Path, columns: Any) -> None:
        self._path, self._columns, self._entries = path, columns, _entries_in(path)
        stems = (entry.removesuffix(".parquet").removesuffix(".pq") for entry in self._entries)
        self.names = [unquote(stem.partition("=")[2]) or stem for stem in stems]
        if len(set(self.names)) < len(self.names):
            raise CoveyError(f"{path} has two files or folders for one client. Keep one of them.")
        self.identity = " ".join(self._entries)

    def __call__(self, client: int) -> dict[str, NDArray[Any]]:
        with _reading(path := self._path / self._entries[client]):
            parts = []
            for each in [path / entry for entry in _entries_in(path)] if path.is_dir() else [path]:
                with pyarrow.parquet.ParquetFile(each) as file:
                    parts.append(file.read(_checked(self._columns, file), use_threads=False))
            return _arrays(pyarrow.concat_tables(parts, promote_options="default"))


class _File:
    """Loads clients from one file by row group, which is fastest if their rows are contiguous."""

    def __init__(self, path: Path, client: str, columns: Any) -> None:
        self._path, self._cache = path, OrderedDict[int, Any]()
        with _reading(path), pyarrow.parquet.ParquetFile(path) as file:
            keys = file.read(_checked([client], file))[0]
            self._columns = [name for name in _checked(columns, file) if name != client]
            self._metadata = metadata = file.metadata
            if keys.null_count:
                raise CoveyError(f"{keys.null_count:,} rows have no `{client}`. Drop or fill them.")
            keys = keys.cast(getattr(keys.type, "value_type", keys.type))
            distinct = keys.unique().sort()
            owners = pyarrow.compute.index_in(keys, distinct).to_numpy()
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self._starts = np.cumsum([0, *(group.num_rows for group in groups)])
        self.names, self.sizes = list(map(str, distinct.to_pylist())), np.bincount(owners)
        self._order = np.argsort(owners, kind="stable")
        self._bounds = np.cumsum(np.r_[0, self.sizes])
        self.identity = f"{path.stat().st_size} {metadata.num_rows}"

    def __call__(self, client: int) -> dict[str, NDArray[Any]]:
        rows = self._order[self._bounds[client] : self._bounds[client + 1]]
        groups = np.searchsorted(self._starts, rows, "right") - 1
        with _reading(self._path):
            parts = (
                self._group(group).take(rows[groups == group] - self._starts[group])
                for group in np.unique(groups).tolist()
            )
            return _arrays(pyarrow.concat_tables(parts))

    def _group(self, number: int) -> Any:
        if number not in self._cache:
            with pyarrow.parquet.ParquetFile(self._path, metadata=self._metadata) as file:
                group = file.read_row_group(number, self._columns)
            while len(self._cache) * group.nbytes > _CACHED_BYTES:
                self._cache.popitem(last=False)
            self._cache[number] = group
        return self._cache[number]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cache": OrderedDict()}


def _entries_in(folder: Path) -> list[str]:
    """A folder's Parquet files and subfolders, without metadata such as Spark's `_SUCCESS`."""
    with os.scandir(folder) as entries:
        kept = (e for e in entries if e.name.endswith((".parquet", ".pq")) or e.is_dir())
        return sorted(entry.name for entry in kept if not entry.name.startswith((".", "_")))


def _checked(columns: list[str] | None, file: Any) -> list[str]:
    """The `columns`, which must exist. By default, all except an unnamed pandas index."""
    names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
    if absent := [name for name in columns or () if name not in names]:
        raise CoveyError(f"it has no column `{absent[0]}`, but {', '.join(names):.300}")
    return columns or names


def _arrays(table: Any) -> dict[str, NDArray[Any]]:
    return {name: _array(table[name].combine_chunks(), name) for name in table.column_names}


def _array(column: Any, name: str) -> NDArray[Any]:
    """Converts an Arrow column. Lists become a further axis, and a missing float becomes NaN."""
    column = getattr(column, "storage", column)
    if pyarrow.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pyarrow.types.is_decimal(column.type):
        column = _from_decimals(column)
    if column.null_count and not pyarrow.types.is_floating(column.type):
        raise CoveyError(f"`{name}` lacks some values, which only floats can. Fill them in.")
    if not hasattr(column.type, "value_type"):
        values = column.to_numpy(zero_copy_only=False)
        return np.asarray(values, str if values.dtype == object else None)
    lengths = np.unique(column.value_lengths().to_numpy())
    if len(lengths) > 1:
        raise CoveyError(f"the lists in `{name}` differ in length. Pad them to one.")
    values = _array(column.flatten(), name)
    return values.reshape(len(column), lengths.sum(), *values.shape[1:])


def _from_decimals(column: Any) -> Any:
    """Converts decimals to int64, or else to floats by way of text: Arrow's cast rounds badly."""
    if column.type.scale > 0 or column.null_count:
        return column.cast(pyarrow.string()).cast(pyarrow.float64())
    return column.cast(pyarrow.int64())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pyarrow.ArrowException, CoveyError) as error:
        raise CoveyError(f"cannot read {path}: {error}") from None
