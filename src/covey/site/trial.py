"""The process in which `covey preflight` tries the owner's loaders, confined as an engine is.

It takes a `Context` on its standard input, and writes why it failed to its standard output.
"""

import functools
import os
import sys

from covey.federation import records
from covey.federation.messages import Failure
from covey.site.data_sets import read_rows, row_type
from covey.site.orders import Context
from covey.site.own_code import run_own


def _fault(context: Context) -> str:
    run = functools.cache(run_own)
    try:
        for data_set in context.data.values():
            read_rows(data_set, row_type(data_set), {}, run)
    except Failure as failure:
        return failure.detail.reveal()
    return ""


if __name__ == "__main__":
    with open(os.dup(1), "w", encoding="utf-8", errors="replace") as result:
        os.dup2(2, 1)  # for what the owner's code prints
        result.write(_fault(records.read(sys.stdin.buffer.read(), Context)))
