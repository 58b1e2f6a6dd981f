"""The accelerator, if JAX has one."""

import functools
import os

import jax

from covey.data.table import Table


@functools.cache
def memory() -> int | None:
    """The bytes that JAX may use on it, which do not depend on how many are free. None on a CPU."""
    device = jax.devices()[0]
    return None if device.platform == "cpu" else (device.memory_stats() or {}).get("bytes_limit")


def is_too_large(table: Table) -> bool:
    """Whether a table must stay in the host's memory, with each chunk's rows copied over."""
    limit = memory()
    return limit is not None and sum(column.nbytes for column in table.columns) > limit / 4


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
