"""A site's memory of which of its rows were behind each result."""

import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, Literal

import filelock
import msgspec
import numpy as np
import xxhash
from numpy.typing import NDArray

from covey import wire
from covey.errors import CoveyError
from covey.tabular.cells import Cells, equals_before
from covey.tabular.schema import Frozen
from covey.wire import files

FORMAT = 1
BY_SITE = "(site)"  # among the columns of a release that tells the sites apart
Kind = Literal["rows", "table", "values"]
Labels = NDArray[Any]


class Release(Frozen, frozen=True, array_like=True):
    """One result: a count of `rows`, a `table` of counts, or sums of a column's `values`.

    `columns` are the stored ones that it comes from, and `filtered` those that chose its rows.
    `counts` are its cells' pooled rows.
    """

    kind: Kind
    name: str
    columns: list[str]
    counts: list[int]
    filtered: list[str]


class Result(Frozen, frozen=True):
    """The releases of one question. All of this is known to its analyst, and the same at each site.

    `header` has the names that the question gave to the file's columns, if it gave any.
    """

    job: str
    title: str
    sites: list[str]
    header: list[str] | None
    releases: list[Release]

    @property
    def is_by_site(self) -> bool:
        return any(BY_SITE in release.columns for release in self.releases)

    @property
    def id(self) -> str:
        return xxhash.xxh3_128_hexdigest(msgspec.json.encode(self))


class Memory:
    """Results with their rows, in `folder` or else only while this object lasts.

    A row is known by a hash of all its cells, so it may move within its file. Without such hashes,
    or once most have changed, as in an export with a new column, it is known by its position.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder, self._held, self._results = folder, dict[str, Any](), dict[str, Result]()

    def locked(self) -> AbstractContextManager[object]:
        """Keeps another of the site's engines from adding a result meanwhile."""
        if self._folder is None:
            return nullcontext()
        with files.explaining(self._folder):
            self._folder.mkdir(exist_ok=True)
        return filelock.FileLock(self._folder / ".lock")

    def results(self) -> dict[str, Result]:
        if self._folder:
            ids = sorted(path.stem for path in self._folder.glob("*.result"))
            self._results = {id: self._results.get(id) or self._result(id) for id in ids}
        return self._results

    def add(self, result: Result, labels: Sequence[Labels], data_set: str, cells: Cells) -> None:
        """Remember a result. `labels` has, for each release, each row's cell from 1 on, or 0."""
        table, different = _table_of(cells), list({id(each): each for each in labels}.values())
        if table and self._folder and not (self._folder / table).exists():
            self._put(table, {"ids": cells.ids})
        places = {id(each): place for place, each in enumerate(different)}
        content = {
            "result": msgspec.json.encode(result),
            "data_set": data_set,
            "table": table,
            "labels": [[each.dtype.str, zlib.compress(each.data, 1)] for each in different],
            "places": [places[id(each)] for each in labels],
        }
        self._put(f"{result.id}.result", content)
        self._results[result.id] = result

    def labels(
        self, id: str, data_set: str, cells: Cells
    ) -> list[tuple[Labels, NDArray[np.int64]]]:
        """For each release of a result: the labels of today's rows, and this site's own counts."""
        stored, found, before = self._get(f"{id}.result"), [], None
        if stored["table"] != _table_of(cells):
            ids = self._get(stored["table"])["ids"]
            before = _positions(ids, cells, by_position=stored["data_set"] == data_set)
        for dtype, data in stored["labels"]:
            labels = np.frombuffer(zlib.decompress(data), dtype)
            now = labels if before is None else np.append(labels, 0)[before]
            found.append((now, np.bincount(labels)[1:]))
        return [found[place] for place in stored["places"]]

    def _result(self, id: str) -> Result:
        return msgspec.json.decode(self._get(f"{id}.result")["result"], type=Result)

    def _put(self, name: str, content: dict[str, Any]) -> None:
        if self._folder is None:
            self._held[name] = content
            return
        wire.dump(content | {"format": FORMAT}, self._folder / name)

    def _get(self, name: str) -> Any:
        if self._folder is None:
            return self._held[name]
        if (content := wire.load(self._folder / name, tags=()))["format"] != FORMAT:
            raise CoveyError(f"{self._folder / name} has another format, and needs a newer covey")
        return content


def _table_of(cells: Cells) -> str:
    return "" if cells.ids is None else f"{xxhash.xxh3_128_hexdigest(cells.ids.tobytes())}.rows"


def _positions(ids: NDArray[np.uint64], cells: Cells, by_position: bool) -> NDArray[np.int64]:
    """Where each of today's rows was among `ids`, or -1."""
    assert cells.ids is not None
    old, new = (each + equals_before(each) for each in (ids, cells.ids))
    _, there, here = np.intersect1d(old, new, return_indices=True)
    if by_position and 2 * len(here) < min(len(old), len(new)):
        there = here = np.arange(min(len(old), len(new)))
    positions = np.full(len(new), -1)
    positions[here] = there
    return positions
