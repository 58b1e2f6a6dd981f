"""Reading a compiled job's rows at a site."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from covey.data.lazy_data import LazyData
from covey.data.table import Rows, Table
from covey.federation.messages import Cause, Purpose
from covey.ir.random_rows import refuse_reused_draws
from covey.site.data_sets import read_rows
from covey.site.fingerprints import Fingerprint, changed, stored_at
from covey.site.orders import Context, Workspace, failing_as
from covey.site.own_code import RunFile
from covey.site.policy import require_rows
from covey.site.validation import ValidPart

_BLOCK = 2**22  # bytes


@dataclass(frozen=True)
class JobRows:
    """What a plan takes, and the `count` of the data set's rows that it uses."""

    rows: Rows | LazyData
    count: int
    fingerprint: Fingerprint


def job_rows(
    part: ValidPart,
    job: Workspace,
    purpose: Purpose,
    context: Context,
    used: int | None,
    run: RunFile,
) -> JobRows:
    """Read a job's rows. Raises `Failure` if they differ from its earlier tasks'.

    `used` is how many rows those tasks had, which is all that is known without a fingerprint.
    """
    data_set = context.data[name := part.review.data_set]
    own = stored_at(job.fingerprint(purpose), name)
    data = read_rows(data_set, part.row, part.headers, run)
    with failing_as(Cause.UNREADABLE):
        if isinstance(data, LazyData) and purpose == "train":
            refuse_reused_draws(part.plan.program)
        elif isinstance(data, LazyData):
            data = data.to_score()
        parts = data.in_parts() if isinstance(data, LazyData) else [data.arrays]
        count, found = len(data), Fingerprint(name, f"{sum(map(_hash_of, parts)) % 2**128:032x}")
    if not (found == own if own else used in (None, count)):
        raise changed(name, data_set)
    require_rows(count, context.min_rows)
    return JobRows(
        data if isinstance(data, LazyData) else Table.joining([data.arrays]).rows(0), count, found
    )


def _hash_of(columns: Sequence[Any]) -> int:
    """The sum of each row's hash, since a query or an export need not keep their order."""
    total, count = 0, len(columns[0])
    step = 1 + _BLOCK * count // max(sum(column.nbytes for column in columns), 1)
    for start in range(0, count, step):
        blocks = (
            np.ascontiguousarray(column[start : start + step], column.dtype.newbyteorder("="))
            for column in columns
        )
        rows = np.hstack([block.reshape(len(block), -1).view(np.uint8) for block in blocks])
        total += sum(map(xxhash.xxh3_128_intdigest, rows))
    return total
