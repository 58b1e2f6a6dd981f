"""Copying a coordinator's folder while it runs, so that the copy can take its place."""

import contextlib
import shutil
import sqlite3
import tempfile
from pathlib import Path

from covey.coordinator.store import DATABASE, PRIVACY, PrivacyState
from covey.errors import CoveyError
from covey.federation.identity import KEY
from covey.federation.messages import RUN_FILES
from covey.wire.files import explaining


def back_up(folder: Path, out: Path) -> None:
    """The folder `out` appears only once it is whole."""
    if not ((folder / DATABASE).exists() and (folder / KEY).exists()):
        raise CoveyError(f"{folder} is no folder in which `covey server` has run")
    if out.exists() or out.resolve().is_relative_to(folder.resolve()):
        raise CoveyError(f"{out} must be a new folder, outside {folder}")
    with explaining(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".covey-") as scratch:
            (copy := Path(scratch) / "copy").mkdir(0o700)
            _copy(folder, copy)
            copy.rename(out)


def _copy(folder: Path, copy: Path) -> None:
    # The database comes first, so that each job in it has its files, and its run is no older.
    try:
        with (
            contextlib.closing(sqlite3.connect(folder / DATABASE, 30)) as source,
            contextlib.closing(sqlite3.connect(copy / DATABASE)) as target,
        ):
            source.backup(target)
    except sqlite3.Error as error:
        raise CoveyError(f"cannot copy {folder / DATABASE}: {error}") from None
    paths = [*folder.glob("*.pem"), *folder.glob("jobs/*/*.covey")]
    paths += [run / name for run in folder.glob("runs/*") for name in (*RUN_FILES, "report.html")]
    for path in paths:
        (copied := copy / path.relative_to(folder)).parent.mkdir(0o700, True, True)
        # Each file is replaced whole or only added to, so an open one is never half written.
        with (
            contextlib.suppress(FileNotFoundError),
            path.open("rb") as old,
            copied.open("wb") as new,
        ):
            shutil.copyfileobj(old, new)
            shutil.copymode(path, copied)
    # A private job may have gone on since, and none of its rounds may run twice.
    for job in copy.glob("jobs/*"):
        PrivacyState(job / PRIVACY).charge(2**62)
