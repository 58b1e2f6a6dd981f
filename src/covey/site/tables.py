"""Reading a site's own table as a question says, within what its owner allows."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from covey.federation.messages import Cause, Failure
from covey.site.databases import copy_rows
from covey.site.mapping import chosen_rows, mapped
from covey.site.orders import failing_as
from covey.site.settings import DataSet, Source
from covey.tabular.cells import Cells
from covey.tabular.loading import read_cells
from covey.tabular.schema import Column, Notation, Schema, text_key
from covey.tabular.statistical_files import catalog_of
from covey.wire import files

_BLOCK = 2**22  # bytes
# The settings that a job's fingerprint has, even where they are not given.
_HASHED = "file fields loader row submitters budget client header decimal sheet subheader"


class Tables:
    """A site's tables. The last one read is kept, since a study asks of it again and again."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._kept: tuple[str, Schema, Cells] | None = None

    def read(self, data_set: DataSet, path: Path, schema: Schema) -> tuple[str, Cells]:
        """A hash of the file with the owner's settings for it, and this site's rows."""
        file = _hash_of_file(data_set, path)
        if not (self._kept and self._kept[0] == file and self._kept[1].covers(schema)):
            self._kept = None
            with failing_as(Cause.UNREADABLE):
                cells = own_cells(data_set, path, schema, self._site)
            if _hash_of_file(data_set, path) != file:
                raise Failure(Cause.UNREADABLE, f"{path} changed while it was read")
            self._kept = file, schema, cells
        return file, self._kept[2]


@contextmanager
def file_of(data_set: DataSet) -> Iterator[Path]:
    """The table's file, for its owner's own checks. A query's rows get one with no name."""
    if data_set.file:
        yield Path(data_set.file)
        return
    with tempfile.TemporaryFile() as file:
        copy_rows(data_set, file)
        file.flush()
        yield Path(f"/dev/fd/{file.fileno()}")


def own_cells(data_set: DataSet, path: Path, schema: Schema, site: str) -> Cells:
    # Where the owner limits what is read, a job may not say which column is which.
    is_limited = bool(data_set.budget or data_set.fields or data_set.client or data_set.is_mapped)
    allowed = Notation(subheader=None if data_set.budget else schema.notation.subheader)
    notation = notation_of(data_set, allowed if is_limited else schema.notation)

    known = known_columns(data_set) if is_limited else None

    def read_strictly(columns: dict[str, Column]) -> Cells:
        return read_cells(
            path, Schema(columns, notation), known=known, site=None if data_set.decimal else site
        )

    where = data_set.where
    rows = None if where is None else chosen_rows(data_set, where, read_strictly)

    def read(columns: dict[str, Column]) -> Cells:
        cells = read_cells(
            path,
            replace(schema, columns=columns, notation=notation),
            data_set.client,
            site=None if data_set.decimal else site,
            known=known,
            guarded=data_set.budget is not None,
            ids=True,
            rows=rows,
        )
        if not data_set.client:
            return cells
        owned = {text_key(name): rows for name, rows in cells.by_owner().items()}
        return owned.get(text_key(site), cells[:0])

    return mapped(data_set, schema, read)


def known_columns(data_set: DataSet) -> list[str]:
    """The names by which the owner's settings find the file's header."""
    sources = (data_set.columns or {}).items()
    own = [(x.name or name) if isinstance(x, Source) else x for name, x in sources]
    return own or data_set.fields or []


def notation_of(data_set: DataSet, given: Notation) -> Notation:
    """The notation to read a table with: the owner's settings, and otherwise the job's."""
    names = Notation.__struct_fields__
    return Notation(*(getattr(data_set, name, None) or getattr(given, name) for name in names))


def _hash_of_file(data_set: DataSet, path: Path) -> str:
    keys = {name: getattr(data_set, name) for name in _HASHED.split()}
    keys |= {"file": None, "submitters": None, "budget": None}
    keys |= {"columns": data_set.columns, "where": data_set.where} if data_set.is_mapped else {}
    digest = xxhash.xxh3_128(msgspec.json.encode((keys, bool(data_set.budget))))
    for each in filter(None, [path, catalog_of(path)]):
        with failing_as(Cause.UNREADABLE), files.explaining(each), each.open("rb") as file:
            while block := file.read(_BLOCK):
                digest.update(block)
    return digest.hexdigest()
