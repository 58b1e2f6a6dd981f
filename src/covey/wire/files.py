"""Writing a file so that it is always either whole or as it was."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from covey.errors import CoveyError


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is written and, with `sync`, on the disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_native_id()}.partial")
    try:
        with explaining(path), partial.open("wb") as file:
            yield file
            file.flush()
            if sync:
                os.fsync(file.fileno())
        with explaining(path):
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left in a folder that nobody is writing to."""
    for path in folder.glob(".*.partial"):
        path.unlink()


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turn the system's errors about `path` into covey's."""
    try:
        yield
    except OSError as error:
        raise CoveyError(f"cannot use {path}: {error.strerror or error}") from error
