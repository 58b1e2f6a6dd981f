"""Caching compiled code on disk between runs, unless it could hold a user's array.

JAX has one compilation cache for the whole process. So the cache is on only while a job runs, and
only the job's threads write to it. That relies on a private setting of JAX.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import platformdirs

from covey.backends.jax.compat import as_set_globally, least_seconds, reset_cache
from covey.ir.bodies import Body

# JAX reads the whole folder for each entry that it adds, so a larger one would slow a first run.
_MOST_BYTES = 64 * 2**20


@contextmanager
def keeping_code(bodies: Iterable[Body], runs_python: bool) -> Iterator[None]:
    """Turns the disk cache on, unless the job runs the user's Python or JAX has a cache already.

    It also stays off if any of the `bodies` may hold an array.
    """
    home = Path(platformdirs.user_cache_dir("covey"))
    with suppress(OSError):
        for file in (*home.glob("*-cache"), *home.glob("*-atime")):  # which may hold any array
            file.unlink()
    is_safe = not (runs_python or any(body.may_hold_array for body in bodies))
    if not is_safe or jax.config.values["jax_compilation_cache_dir"] or not _made(home / "code"):
        yield
        return
    settings = {
        "jax_compilation_cache_dir": str(home / "code"),
        "jax_compilation_cache_max_size": _MOST_BYTES,
        "jax_persistent_cache_min_compile_time_secs": math.inf,
    }
    before = {name: jax.config.values[name] for name in settings}
    _configure(settings)
    try:
        with least_seconds(0.0):
            yield
    finally:
        _configure(before)


def as_here(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `function` so that any thread runs it with the current thread's cache setting."""
    seconds = least_seconds.value

    def call(*args: Any) -> Any:
        with least_seconds(seconds):
            return function(*args)

    return call


def keeping_nothing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a user's function so that what it compiles stays out of covey's cache."""

    def call(*args: Any) -> Any:
        with as_set_globally(least_seconds):
            return function(*args)

    return call


def _made(folder: Path) -> bool:
    """Creates the cache folder for this user only, since code written there would be run."""
    with suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return True
    return False


def _configure(settings: dict[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    reset_cache()
