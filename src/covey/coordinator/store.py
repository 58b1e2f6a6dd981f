"""What a coordinator remembers beside its run folders: jobs, sites, the audit log and privacy."""

import errno
import logging
import os
import sqlite3
import time
from pathlib import Path

from covey import wire
from covey.federation import records
from covey.federation.database import Database
from covey.federation.messages import AuditEntry, Bookmark, JobStatus, SiteRecord
from covey.federation.records import Count, Record

_SCHEMA = """
CREATE TABLE jobs (id TEXT PRIMARY KEY, status BLOB NOT NULL);
CREATE TABLE sites (name TEXT PRIMARY KEY, record BLOB NOT NULL);
CREATE TABLE audit (number INTEGER PRIMARY KEY, time REAL, who TEXT, what TEXT, detail TEXT)
"""
_BOOKMARKS = "CREATE TABLE bookmarks (site TEXT PRIMARY KEY, bookmark BLOB NOT NULL)"
_PAGE = 50
DATABASE, PRIVACY = "coordinator.sqlite", "privacy.covey"

log = logging.getLogger("covey")


def storage_fault(error: BaseException) -> str | None:
    """What the members may be told, if `error` is about the coordinator's own files."""
    origin = error if isinstance(error, OSError) else error.__cause__
    if isinstance(origin, OSError):
        is_full = origin.errno in (errno.ENOSPC, errno.EDQUOT)
    elif isinstance(origin, sqlite3.Error):
        is_full = getattr(origin, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    else:
        return None
    return "its disk is full" if is_full else "its storage failed, as its log says"


class Store:
    """The coordinator's database of jobs, known sites, their bookmarks and the audit log."""

    def __init__(self, folder: Path) -> None:
        self._db = Database(folder / DATABASE, _SCHEMA, _BOOKMARKS)
        self.close = self._db.close
        stored = self._db.run("SELECT * FROM bookmarks")
        self.bookmarks = {site: records.read(message, Bookmark) for site, message in stored}

    def put_bookmark(self, site: str, bookmark: Bookmark) -> None:
        self._db.run("REPLACE INTO bookmarks VALUES (?, ?)", site, wire.dumps(bookmark))
        self.bookmarks[site] = bookmark

    def jobs(self) -> list[JobStatus]:
        return [records.read(row[0], JobStatus) for row in self._db.run("SELECT status FROM jobs")]

    def put_job(self, status: JobStatus) -> None:
        self._db.run("REPLACE INTO jobs VALUES (?, ?)", status.id, wire.dumps(status), sync=True)

    def sites(self) -> list[SiteRecord]:
        return [records.read(r[0], SiteRecord) for r in self._db.run("SELECT record FROM sites")]

    def put_site(self, record: SiteRecord) -> None:
        self._db.run("REPLACE INTO sites VALUES (?, ?)", record.name, wire.dumps(record))

    def audit(self, who: str, what: str, detail: str = "") -> None:
        log.info("%s: %s %s", who, what, records.printable(detail))
        self._db.run("INSERT INTO audit VALUES (NULL, ?, ?, ?, ?)", time.time(), who, what, detail)

    def audit_after(self, number: int) -> list[AuditEntry]:
        sql = "SELECT * FROM audit WHERE number > ? ORDER BY number LIMIT ?"
        return [AuditEntry(*row) for row in self._db.run(sql, number, _PAGE)]


class Charged(Record, frozen=True):
    secret: bytes
    round: Count


class PrivacyState:
    """A job's privacy state on disk: the `secret` of its noise and sampling, and its last round."""

    def __init__(self, path: Path) -> None:
        self._path = path
        stored = records.read(path, Charged) if path.exists() else Charged(os.urandom(32), 0)
        self.secret, self._round = stored.secret, stored.round

    def charge(self, round: int) -> bool:
        """Record on disk that `round` has begun, before any of it is released. False if it had."""
        if round <= self._round:
            return False
        if not self._path.exists():
            self._path.parent.chmod(0o700)
        wire.dump(Charged(self.secret, round), self._path)
        self._round = round
        return True
