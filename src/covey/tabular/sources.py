"""A job's files on this machine, read as each of its sites would read its own."""

from collections.abc import Callable, Iterator
from pathlib import Path

from covey.errors import CoveyError
from covey.tabular.cells import Cells
from covey.tabular.loading import read_cells
from covey.tabular.schema import Schema
from covey.tabular.spec import Data


class Sources:
    """The files that `data` names, relative to `folder`. `say` gets notes on them."""

    def __init__(self, data: Data, folder: Path, say: Callable[[str], None]) -> None:
        self.data, self.folder, self._say = data, folder, say
        self.unowned = 0  # rows that name no site
        self._kept: tuple[object, Schema, dict[str, Cells]] | None = None

    @property
    def paths(self) -> list[Path]:
        return list(map(self.path_of, self.data.files or [""] * bool(self.data.file)))

    def path_of(self, site: str) -> Path:
        return self.folder / Path(self.data.file or self.data.files[site]).expanduser()

    @property
    def version(self) -> object:
        """What changes when one of the files does."""
        return [(s.st_mtime_ns, s.st_size) for s in (p.stat() for p in self.paths if p.exists())]

    def sites(self, schema: Schema) -> dict[str, Cells]:
        """Each site's rows. The files are read again only for other columns, or after a change."""
        version = self.version
        if not (self._kept and self._kept[0] == version and self._kept[1].covers(schema)):
            self._kept = None
            self._kept = version, schema, dict(self._cells(schema))
        return self._kept[2]

    def _cells(self, schema: Schema) -> Iterator[tuple[str, Cells]]:
        first_with = dict[Path, str]()
        for name in self.data.files:
            path = self.path_of(name)
            if (first := first_with.setdefault(path.resolve(), name)) != name:
                self._say(f"{name} has the same file as {first}, so its rows count twice")
            is_alone = len(self.data.files) == 1 and not isinstance(self.data.decimal, dict)
            yield name, self._read(path, schema, None, None if is_alone else name)
        if self.data.file:
            (path,), client = self.paths, self.data.client
            cells = self._read(path, schema, client, None)
            if not (owned := cells.by_owner()):
                raise CoveyError(f"{path} has no row with a `{client}`")
            self.unowned = lost = len(cells) - sum(map(len, owned.values()))
            if lost:
                self._say(f"{path.name}: dropped {lost:,} of its rows, with no `{client}`")
            yield from owned.items()

    def _read(self, path: Path, schema: Schema, client: str | None, site: str | None) -> Cells:
        cells = read_cells(path, schema, client, site=site)
        for text in cells.misfits(schema) if cells.clipped else ():
            self._say(f"{path.name}: {text}")
        return cells
