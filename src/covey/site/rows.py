"""Reading a compiled job's rows at a site."""

from dataclasses import dataclass

import numpy as np
import xxhash

from covey.data.random_data import RandomData
from covey.data.table import Rows, Table
from covey.federation.messages import Cause, Purpose
from covey.ir.random_rows import refuse_reused_draws
from covey.site.data_sets import read_for_training
from covey.site.fingerprints import Fingerprint, changed, stored_at
from covey.site.orders import Context, Workspace, failing_as
from covey.site.policy import require_rows
from covey.site.validation import ValidPart

_BLOCK = 2**22  # bytes


@dataclass(frozen=True)
class JobRows:
    """What a plan takes, and the `count` of the data set's rows that it uses."""

    rows: Rows | RandomData
    count: int
    fingerprint: Fingerprint


def job_rows(
    part: ValidPart,
    job: Workspace,
    purpose: Purpose,
    context: Context,
    used: int | None,
) -> JobRows:
    """Read a job's rows. Raises `Failure` if they differ from its earlier tasks'.

    `used` is how many rows those tasks had, which is all that is known without a fingerprint.
    """
    data_set = context.data[name := part.review.data_set]
    own = stored_at(job.fingerprint(purpose), name)
    table, lazy = read_for_training(data_set, part.row, part.headers)
    if purpose == "test":
        lazy = None
    elif lazy is not None:
        with failing_as(Cause.UNREADABLE):
            refuse_reused_draws(part.plan.program)
    count, found = len(table.rows(0)), Fingerprint(name, _hash_of_rows(table))
    if not (found == own if own else used in (None, count)):
        raise changed(name, data_set)
    require_rows(count, context.min_rows)
    return JobRows(table.rows(0) if lazy is None else lazy, count, found)


def _hash_of_rows(table: Table) -> str:
    """The sum of each row's hash, since a query or an export need not keep their order."""
    total, count = 0, len(table.rows(0))
    step = 1 + _BLOCK * count // max(sum(column.nbytes for column in table.columns), 1)
    for start in range(0, count, step):
        blocks = (column[start : start + step] for column in table.columns)
        rows = np.hstack([block.reshape(len(block), -1).view(np.uint8) for block in blocks])
        total += sum(map(xxhash.xxh3_128_intdigest, rows))
    return f"{total % 2**128:032x}"
