"""Writing files safely: each is either whole or as it was, and a folder has one writer."""

import os
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from covey.errors import CoveyError, mistake


@contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is written and, with `sync`, on the disk."""
    path = path.resolve()  # so that a symbolic link stays one
    with _beside(path) as partial, partial.open("wb") as file:
        if path.exists():
            shutil.copymode(path, partial)
        yield file
        file.flush()
        if sync:
            os.fsync(file.fileno())


def replace_with_link(path: Path, original: Path) -> None:
    """Make `path` a second name for the file `original`, which saves writing it again."""
    with _beside(path) as partial:
        partial.hardlink_to(original)


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    if path.exists() and not path.is_file():
        raise CoveyError(f"cannot replace {path}, which is not a plain file. Give an open stream.")
    partial = path.with_name(
        f".{path.name}.{os.getpid()}-{threading.get_native_id()}.covey-partial"
    )
    try:
        with explaining(path):
            yield partial
            partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def remove_partial_files(folder: Path) -> None:
    """Remove what killed writers left in a folder that nobody is writing to."""
    for path in folder.glob(".*.covey-partial"):
        path.unlink()


@contextmanager
def sole_use(folder: Path) -> Iterator[None]:
    """Make a folder if need be, and hold it against a second process."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    with explaining(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            advice = "Wait for it to end, or use another folder."
            raise mistake(f"another process is already running in {folder}", advice) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def explaining(path: Path) -> Iterator[None]:
    """Turn the system's errors about `path` into covey's."""
    try:
        yield
    except OSError as error:
        raise CoveyError(f"cannot use {path}: {error.strerror or error}") from error
