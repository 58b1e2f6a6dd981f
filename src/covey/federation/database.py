"""A party's SQLite file, which has a format version and may be used from any thread."""

import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from covey.errors import CoveyError


class Database:
    def __init__(self, path: Path, *scripts: str) -> None:
        """Open and migrate the database. Each script upgrades it by one format, from none to 1."""
        self._path, self._lock = path, threading.Lock()
        with self._explaining():
            self._db = sqlite3.connect(path, 30, isolation_level=None, check_same_thread=False)
            self._db.row_factory = sqlite3.Row
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > len(scripts):
                raise CoveyError(f"{path} has format {version}, and needs a newer covey")
            if not version:
                self._db.execute("PRAGMA journal_mode = WAL")
            for number, script in enumerate(scripts[version:], version + 1):
                self._db.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT")

    def run(self, sql: str, *values: Any, sync: bool = False) -> list[sqlite3.Row]:
        """Run a statement. Its change survives a crash, and with `sync` also a power cut."""
        with self._lock, self._explaining():
            self._db.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
            return self._db.execute(sql, values).fetchall()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise CoveyError(f"cannot use {self._path}: {error}") from error
