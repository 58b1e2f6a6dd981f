"""Running the Python that a site's owner installed: the files under [python], and loaders."""

import os
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.errors import CoveyError
from covey.job.installed import run_file
from covey.site import sandbox

AT_SITE = "COVEY_AT_SITE"  # by which a job's file knows not to read its author's data
RunFile = Callable[[Path], dict[str, Any]]


def run_own(path: Path) -> dict[str, Any]:
    """Run one of the owner's files, and return what it defines."""
    before, os.environ[AT_SITE] = os.environ.get(AT_SITE), "1"
    try:
        with naming_the_line(path):
            return run_file(path)
    finally:
        if before is None:
            os.environ.pop(AT_SITE, None)


@contextmanager
def naming_the_line(path: Path) -> Iterator[None]:
    """Put the file's line and the cause before the traceback, of which a log keeps the start."""
    try:
        yield
    except (CoveyError, MemoryError):
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        advice = (
            ". The sandbox has no network, and reads only the data set's file, the code's folder "
            "and `engine.reads`. So download any model first, and list its folder there"
        ) * (isinstance(error, OSError) and sandbox.is_inside())
        what = f"{path}{''.join(lines[-1:])}: {cause[:500].rstrip('.')}{advice}."
        raise CoveyError(f"{what}\n{traceback.format_exc()}") from None
