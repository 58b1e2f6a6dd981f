"""Where a job's rows are: in files at hand, or at real sites alone."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from covey.data.clients import Clients, Source
from covey.data.columns import read_columns
from covey.data.table import Table
from covey.errors import CoveyError
from covey.studies.remarks import on_sites, refuse_other_codes
from covey.studies.spec import Data, texts
from covey.tables.cells import Cells
from covey.tables.loading import read_cells
from covey.tables.readings import Reading, Survey
from covey.tables.schema import Schema


@dataclass
class Sources:
    """Unless `is_local`, any files at hand only show the columns. `notes` tell of odd ones.

    `outcome` is a column of which the job lists no values but the positive ones, with those.
    """

    data: Data
    job_file: Path
    is_local: bool
    notes: dict[str, None] = field(default_factory=dict)
    outcome: tuple[str, list[str]] | None = None
    _kept: tuple[Schema, dict[str, Cells]] | None = None

    @property
    def paths(self) -> list[Path]:
        clients = self.data.files or [""] * bool(self.data.file)
        return [self.data.path_of(name, self.job_file) for name in clients]

    def at_hand(self) -> list[Path]:
        if self.is_local and not self.paths:
            raise CoveyError(
                f"{self.job_file} names no `file` or `files`, so it runs only at sites"
            )
        return [path for path in self.paths if self.is_local or path.exists()]

    def clients(self, reading: Reading, min_cell: int) -> Clients:
        """Each is read as its own site would. Training takes the cells that its survey read."""
        blank = read_columns(reading.arrays(Cells.blank(reading.schema), min_cell))
        names, parties = list(self.data.files), [blank.arrays]
        if self.is_local:
            schema, owned = self._kept or (reading.schema, dict(self._cells(reading.schema)))
            is_first = isinstance(reading, Survey) and reading.label
            if not self._kept:
                label = reading.label if isinstance(reading, Survey) else reading.preparation.label
                self.notes |= dict.fromkeys(
                    on_sites(owned, schema, label, texts(self.data.positive))
                )
                if self.outcome:
                    refuse_other_codes(owned, *self.outcome)
            names, self._kept = list(owned), (schema, dict(owned)) if is_first else None
            each = (owned.pop(name).narrowed(schema, reading.schema) for name in names)
            parties = [read_columns(reading.arrays(cells, min_cell)).arrays for cells in each]
        name, sites = self.data.name or self.job_file.stem, list(self.data.files) or None
        source = Source(name, sites, self.is_local, msgspec.json.encode(reading))
        return Clients(blank.row, names, Table.joining(parties), {}, source)

    def _cells(self, schema: Schema) -> Iterator[tuple[str, Cells]]:
        first_with = dict[Path, str]()
        for name in self.data.files:
            path = self.data.path_of(name, self.job_file)
            if (first := first_with.setdefault(path.resolve(), name)) != name:
                self.notes[f"{name} has the same file as {first}, so its rows count twice"] = None
            is_alone = len(self.data.files) == 1 and not isinstance(self.data.decimal, dict)
            yield name, self._read(path, schema, None, None if is_alone else name)
        if self.data.file:
            (path,), client = self.paths, self.data.client
            cells = self._read(path, schema, client, None)
            if not (owned := cells.by_owner()):
                raise CoveyError(f"{path} has no row with a `{client}`")
            if lost := len(cells) - sum(map(len, owned.values())):
                self.notes[f"{path.name}: dropped {lost:,} of its rows, with no `{client}`"] = None
            yield from ((name, cells.at(rows)) for name, rows in owned.items())

    def _read(self, path: Path, schema: Schema, client: str | None, site: str | None) -> Cells:
        cells = read_cells(path, schema, client, site=site)
        if cells.clipped:
            self.notes |= dict.fromkeys(f"{path.name}: {text}" for text in cells.misfits(schema))
        return cells
