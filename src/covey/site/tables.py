"""Reading a site's own table as a question says, within what its owner allows."""

from pathlib import Path

import msgspec
import xxhash
from msgspec.structs import replace

from covey.federation.messages import Cause, Failure
from covey.site.orders import failing_as
from covey.site.settings import DataSet
from covey.tabular.cells import Cells
from covey.tabular.loading import read_cells
from covey.tabular.schema import Notation, Schema, text_key
from covey.wire import files

_BLOCK = 2**22  # bytes


class Tables:
    """A site's tables. The last one read is kept, since a study asks of it again and again."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._kept: tuple[str, Schema, Cells] | None = None

    def read(self, data_set: DataSet, schema: Schema) -> tuple[str, Cells]:
        """A hash of the file with the owner's settings for it, and this site's rows."""
        file = _hash_of_file(data_set)
        if not (self._kept and self._kept[0] == file and self._kept[1].covers(schema)):
            self._kept = None
            with failing_as(Cause.UNREADABLE):
                cells = own_cells(data_set, schema, self._site)
            if _hash_of_file(data_set) != file:
                raise Failure(Cause.UNREADABLE, f"{data_set.file} changed while it was read")
            self._kept = file, schema, cells
        return file, self._kept[2]


def own_cells(data_set: DataSet, schema: Schema, site: str) -> Cells:
    # Where the owner limits what is read, a job may not say which column is which.
    is_limited = bool(data_set.budget or data_set.fields or data_set.client)
    allowed = Notation(subheader=None if data_set.budget else schema.notation.subheader)
    notation = notation_of(data_set, allowed if is_limited else schema.notation)
    cells = read_cells(
        Path(str(data_set.file)),
        replace(schema, notation=notation),
        data_set.client,
        site=None if data_set.decimal else site,
        known=data_set.fields or [] if is_limited else None,
        guarded=data_set.budget is not None,
        ids=True,
    )
    if not data_set.client:
        return cells
    owned = {text_key(name): rows for name, rows in cells.by_owner().items()}
    return owned.get(text_key(site), cells[:0])


def notation_of(data_set: DataSet, given: Notation) -> Notation:
    """The notation to read a table with: the owner's settings, and otherwise the job's."""
    names = Notation.__struct_fields__
    return Notation(*(getattr(data_set, name, None) or getattr(given, name) for name in names))


def _hash_of_file(data_set: DataSet) -> str:
    settings = replace(data_set, file=None, submitters=None, budget=None), bool(data_set.budget)
    digest, path = xxhash.xxh3_128(msgspec.json.encode(settings)), Path(str(data_set.file))
    with failing_as(Cause.UNREADABLE), files.explaining(path), path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()
