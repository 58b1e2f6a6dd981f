"""Reading a job's rows at a site, and checking that they stay the same throughout the job.

The engine keeps them in memory, and reads them again only after a restart. By then a file may have
been replaced, so the job's folder has a fingerprint of them. The rows themselves are not copied.
"""

from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import xxhash

from covey import wire
from covey.data.random_data import RandomData
from covey.data.table import Rows, Table
from covey.federation import records
from covey.federation.messages import Cause, Failure, Purpose
from covey.federation.records import Record
from covey.ir.random_rows import refuse_reused_draws
from covey.site.data_sets import read_for_training, read_table
from covey.site.orders import Context, Workspace, failing_as
from covey.site.policy import require_rows
from covey.site.settings import DataSet
from covey.site.validation import ValidPart
from covey.tabular.readings import decode_reading
from covey.wire import files

_BLOCK = 2**22  # bytes


class Fingerprint(Record, frozen=True):
    """Identifies the rows that a job began with. `rows` is their hash, whatever their order.

    A table also has the job's `reading`, and a hash of its `file` with the owner's settings for it.
    """

    data_set: str
    rows: str
    reading: bytes | None = None
    file: str | None = None


@dataclass(frozen=True)
class JobRows:
    """What a plan takes, and the `count` of the data set's rows that it uses."""

    rows: Rows | RandomData
    count: int
    fingerprint: Fingerprint

    def hold_to(self, path: Path) -> None:
        """Store the fingerprint, once a task has used the rows. Until then, they may change."""
        if not path.exists():
            wire.dump(self.fingerprint, path)


def job_rows(
    part: ValidPart,
    job: Workspace,
    purpose: Purpose,
    survey: str | None,
    context: Context,
    used: int | None,
) -> JobRows:
    """Read a job's rows. Raises `Failure` if they differ from its earlier tasks' or its survey's.

    `used` is how many rows those tasks had, which is all that is known without a fingerprint.
    """
    name, reading = part.review.data_set, part.reading
    data_set, own = context.data[name], _stored(job.fingerprint(purpose), name)
    lazy = None
    if reading is None:
        table, lazy = read_for_training(data_set, part.row, part.headers)
        if purpose == "test":
            lazy = None
        elif lazy is not None:
            with failing_as(Cause.UNREADABLE):
                refuse_reused_draws(part.plan.program)
        count, found = len(table.rows(0)), Fingerprint(name, _hash_of_rows(table))
    else:
        file = _hash_of_file(data_set)
        # Under a budget, any change to the file counts. If only the cells that a job reads did,
        # the job could choose them so that the site's leaving tells of one row.
        if own and data_set.budget and own.file != file:
            raise _changed(name, data_set, "when the job began")
        earlier = survey and not own and _stored(job.beside(survey).fingerprint("train"), name)
        if earlier and earlier.file != file and not _has_rows_of(earlier, data_set, context):
            raise _changed(name, data_set, f"in the job's survey, {survey}")
        table, count = read_table(data_set, reading, context)
        if _hash_of_file(data_set) != file:
            raise Failure(Cause.UNREADABLE, f"{data_set.file} changed while it was read")
        found = Fingerprint(name, _hash_of_rows(table), msgspec.json.encode(reading), file)
    if not (found.rows == own.rows if own else used in (None, count)):
        raise _changed(name, data_set, "when the job began")
    require_rows(count, context.min_rows)
    return JobRows(table.rows(0) if lazy is None else lazy, count, found)


def _has_rows_of(survey: Fingerprint, data_set: DataSet, context: Context) -> bool:
    """Whether the table, read as the `survey` read it, still gives the same rows."""
    if data_set.budget or survey.reading is None:
        return False
    table, _ = read_table(data_set, decode_reading(survey.reading), context)
    return _hash_of_rows(table) == survey.rows


def _changed(name: str, data_set: DataSet, since: str) -> Failure:
    return Failure(
        Cause.ROWS_CHANGED,
        f"`{name}` does not have the rows that it had {since}, so the site has left the job. To "
        f"rejoin, put back those of {data_set.file or data_set.loader} and start the site again. "
        "New rows need a new job.",
    )


def _stored(path: Path, data_set: str) -> Fingerprint | None:
    with failing_as(Cause.STATE_LOST):
        found = records.read(path, Fingerprint) if path.exists() else None
    return found if found and found.data_set == data_set else None


def _hash_of_file(data_set: DataSet) -> str:
    settings = (
        data_set.client,
        data_set.header,
        data_set.subheader,
        data_set.decimal,
        data_set.sheet,
    )
    digest, path = xxhash.xxh3_128(msgspec.json.encode(settings)), Path(str(data_set.file))
    with failing_as(Cause.UNREADABLE), files.explaining(path), path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()


def _hash_of_rows(table: Table) -> str:
    """The sum of each row's hash, since a query or an export need not keep their order."""
    total, count = 0, len(table.rows(0))
    step = 1 + _BLOCK * count // max(sum(column.nbytes for column in table.columns), 1)
    for start in range(0, count, step):
        blocks = (column[start : start + step] for column in table.columns)
        rows = np.hstack([block.reshape(len(block), -1).view(np.uint8) for block in blocks])
        total += sum(map(xxhash.xxh3_128_intdigest, rows))
    return f"{total % 2**128:032x}"
