"""Giving back the memory of jobs that are over, in a process that runs one after another."""

import ctypes
import gc
import platform

import jax
import psutil

from covey.backends.jax.compat import clear_all_caches

_GROWTH = 1.04
_resident = 0  # bytes, when traces were last forgotten


class CacheCleaner:
    """JAX's own caches keep up to thousands of exports and executables that nothing else holds.

    They can only be cleared whole, after which each job that goes on compiles again. So that is
    done once as many jobs have ended as go on, which costs at most one compilation for each job.
    """

    def __init__(self) -> None:
        self._ended = 0

    def sweep(self, ended: int, going_on: int) -> None:
        """Call this once the jobs that have `ended` are no longer referred to."""
        self._ended += ended
        if self._ended >= max(going_on, 1):
            self._ended = 0
            jax.clear_caches()
            gc.collect()
            _trim()


def forget_traces() -> None:
    """For a process that is the user's, whose own compiled functions must stay as they are.

    The next job then traces JAX's own functions again, so this waits until memory has grown.
    """
    global _resident
    _trim()
    if psutil.Process().memory_info().rss > _GROWTH * _resident:
        clear_all_caches()
        gc.collect()
        _trim()
        _resident = psutil.Process().memory_info().rss


def _trim() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
