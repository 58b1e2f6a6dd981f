"""A site's own record: its jobs, its owner's decisions, what was sent and what privacy it spent."""

import logging
import math
import re
import sqlite3
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.federation.database import Database
from covey.federation.messages import UNDECIDED, Cause, Failure, Task
from covey.federation.records import job_id
from covey.privacy.accounting import Charge, epsilon_of
from covey.site import record
from covey.site.orders import Release
from covey.site.settings import PrivacyBudget
from covey.wire import files

# The column `stance` has the site's verdict on a job.
_SCHEMA = """
CREATE TABLE jobs (
    id TEXT PRIMARY KEY, hash TEXT, title TEXT, submitter TEXT, words TEXT, demands TEXT,
    stance TEXT, detail TEXT, seen REAL, is_over INTEGER
);
CREATE TABLE decisions (hash TEXT PRIMARY KEY, approved INTEGER NOT NULL, time REAL NOT NULL);
CREATE TABLE tasks (
    id TEXT PRIMARY KEY, job TEXT, purpose TEXT, round INTEGER, exchange INTEGER, after TEXT,
    started REAL, cause TEXT, detail TEXT, data_set TEXT, rows INTEGER, bytes INTEGER,
    released REAL, delivered INTEGER DEFAULT 0
);
CREATE TABLE ledger (
    data_set TEXT, multiplier REAL, rate REAL, count INTEGER, of_row INTEGER,
    PRIMARY KEY (data_set, multiplier, rate, of_row)
);
CREATE INDEX by_job ON tasks (job, released);
CREATE INDEX by_data_set ON tasks (data_set, purpose, exchange, released)
"""
# Migration to format 2. Format 1 counted another site's share as noise, though that site knows it.
# It recorded no threshold, so this assumes the worst, 2. The temporary minus sign keeps an updated
# row from colliding with the key of one that is not updated yet.
_WITHOUT_ONE_SHARE = """
UPDATE ledger SET multiplier = -0.7071 * multiplier WHERE NOT of_row;
UPDATE ledger SET multiplier = -multiplier WHERE NOT of_row
"""

log = logging.getLogger("covey")
_ONE_AT_A_TIME = threading.Lock()


class DataRequest(msgspec.Struct, frozen=True):
    """What a job asks of a data set: `releases` in each round, and perhaps a `question`."""

    site: str
    data_set: str
    rounds: int
    releases: list[Release]
    question: bytes | None = None
    last_releases: list[Release] = []


class History:
    """A site's database of jobs, decisions, tasks and privacy spending.

    A task is marked `released` before anything that it learned from the rows starts to leave.
    """

    def __init__(self, state: Path) -> None:
        with files.explaining(state):
            state.mkdir(0o700, parents=True, exist_ok=True)
        self._db = Database(state / "site.sqlite", _SCHEMA, _WITHOUT_ONE_SHARE, record.SCHEMA)
        self.close, self.record = self._db.close, record.Record(self._db)

    def put_job(self, id: str, hash: str = "", title: str = "", submitter: str = "") -> None:
        values = id, hash, title, submitter, time.time()
        self._db.run("REPLACE INTO jobs VALUES (?, ?, ?, ?, '', '[]', NULL, '', ?, 0)", *values)

    def put_review(self, job: str, words: str, demands: list[DataRequest]) -> None:
        values = words, msgspec.json.encode(demands).decode(), job
        self._db.run("UPDATE jobs SET words = ?, demands = ? WHERE id = ?", *values)

    def job(self, hash: str) -> sqlite3.Row | None:
        return next(iter(self._db.run("SELECT * FROM jobs WHERE hash = ?", hash)), None)

    def job_by_id(self, id: str) -> sqlite3.Row | None:
        return next(iter(self._db.run("SELECT * FROM jobs WHERE id = ?", id)), None)

    def put_verdict(self, job: str, cause: Cause | None, detail: str) -> None:
        self._note("UPDATE jobs SET stance = ?, detail = ? WHERE id = ?", cause, detail, job)

    def end_job(self, job: str) -> None:
        self._note("UPDATE jobs SET is_over = 1 WHERE id = ?", job)

    def open_jobs(self) -> list[sqlite3.Row]:
        return self._db.run("SELECT * FROM jobs WHERE NOT is_over ORDER BY seen")

    def last_jobs(self, last: int) -> list[sqlite3.Row]:
        """The latest jobs for which the site began a task, each with when that `started`."""
        sql = (
            "SELECT jobs.*, min(started) AS started FROM jobs JOIN tasks ON job = jobs.id "
            "GROUP BY jobs.id ORDER BY started DESC LIMIT ?"
        )
        return self._db.run(sql, last)[::-1]

    def last_refused(self) -> list[sqlite3.Row]:
        """The latest job that is over, if the site's checks or its policy refused it."""
        rows = self._db.run("SELECT * FROM jobs WHERE is_over ORDER BY seen DESC LIMIT 1")
        return [row for row in rows if row["detail"] and row["stance"] not in UNDECIDED]

    def decide(self, job: str, approved: bool, who: str = "", reason: str = "") -> str:
        """`job` is a whole hash, or the id of a job that is here. Returns the hash."""
        job = job.strip().lower()
        found = [row[0] for row in self._db.run("SELECT hash FROM jobs WHERE id = ?", job)]
        if not found and re.fullmatch("[0-9a-f]{16}", job):
            raise CoveyError(
                f"no job with the id {job} has reached this site. Jobs arrive within seconds "
                "while `covey site` runs, and `covey review` lists them."
            )
        if not re.fullmatch("[0-9a-f]{64}", hash := found[0] if found else job):
            raise CoveyError(
                f"{job!r} is neither a whole hash nor the id of a job. See `covey review`."
            )
        title = known["title"] if (known := self.job(hash)) else ""
        event: Any = "approved" if approved else "declined"
        self.record.add(record.Entry(event, job_id(hash), title=title, who=who, reason=reason))
        self._db.run(
            "REPLACE INTO decisions VALUES (?, ?, ?)", hash, approved, time.time(), sync=True
        )
        return hash

    def ask_again(self, hash: str) -> None:
        """Forget an approval, since the site has learned something that its owner did not know."""
        self._db.run("DELETE FROM decisions WHERE hash = ? AND approved", hash, sync=True)

    def declined(self) -> list[str]:
        return [row[0] for row in self._db.run("SELECT hash FROM decisions WHERE NOT approved")]

    def start_over(self, declined: list[str]) -> None:
        """After a restore: forget every approval, and take up the refusals that were made since."""
        for hash in declined:
            self._db.run("REPLACE INTO decisions VALUES (?, 0, ?)", hash, time.time())
        self._db.run("DELETE FROM decisions WHERE approved", sync=True)

    def decision(self, hash: str) -> bool | None:
        rows = self._db.run("SELECT approved FROM decisions WHERE hash = ?", hash)
        return bool(rows[0][0]) if rows else None

    def task(self, id: str | None) -> sqlite3.Row | None:
        return next(iter(self._db.run("SELECT * FROM tasks WHERE id = ?", id)), None)

    def tasks(self, last: int) -> list[sqlite3.Row]:
        return self._db.run("SELECT * FROM tasks ORDER BY rowid DESC LIMIT ?", last)[::-1]

    def start(self, task: Task) -> None:
        self._db.run(
            "REPLACE INTO tasks (id, job, purpose, round, exchange, after, started) "
            "VALUES (?, ?, ?, ?, ?, ?, ?)",
            *(task.id, task.job, task.purpose, task.round, task.exchange, task.after, time.time()),
        )

    def fail(self, task: Task, failure: Failure) -> None:
        values = failure.report.cause, failure.detail.reveal()[-20_000:], task.id
        self._note("UPDATE tasks SET cause = ?, detail = ? WHERE id = ?", *values)

    def fail_unfinished(self) -> None:
        sql = "UPDATE tasks SET cause = ?, detail = 'the site ended' WHERE cause IS NULL"
        self._db.run(sql, Cause.STOPPED)

    def release(self, task: Task, entry: record.Entry, rows: int | None) -> None:
        """Put a task's release on the disk, together with its `entry` in the record."""
        with self._db.synced():
            self.record.add(entry)
            self._db.run(
                "UPDATE tasks SET cause = coalesce(cause, ?), data_set = ?, rows = ?, bytes = ?, "
                "released = ? WHERE id = ?",
                *(Cause.DONE, entry.data, rows, entry.bytes, time.time(), task.id),
            )

    def deliver(self, task: str | None) -> None:
        self._note("UPDATE tasks SET delivered = 1 WHERE id = ?", task)

    def spent(self, data_set: str) -> list[Release]:
        rows = self._db.run("SELECT * FROM ledger WHERE data_set = ?", data_set)
        return [Release(row[1], row[2], row[3], bool(row[4])) for row in rows]

    def spend(self, data_set: str, release: Release) -> None:
        self._db.run(
            "INSERT INTO ledger VALUES (?, ?, ?, ?, ?) "
            "ON CONFLICT DO UPDATE SET count = count + excluded.count",
            *(data_set, *msgspec.structs.astuple(release)),
            sync=True,
        )

    def ledger(self) -> dict[str, list[Release]]:
        names = self._db.run("SELECT DISTINCT data_set FROM ledger")
        return {row[0]: self.spent(row[0]) for row in names}

    def raise_ledger(self, ledger: dict[str, list[Release]]) -> bool:
        """Count at least these releases. Returns whether any was lacking."""
        sql = (
            "INSERT INTO ledger VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
            "SET count = excluded.count WHERE excluded.count > count RETURNING 1"
        )
        rows = [(name, *msgspec.structs.astuple(x)) for name, each in ledger.items() for x in each]
        return any([self._db.run(sql, *row, sync=True) for row in rows])  # noqa: C419

    def rows_in(self, job: str, purpose: str) -> int | None:
        """How many rows a job's tasks used, or None if it has released nothing yet."""
        sql = "SELECT rows FROM tasks WHERE job = ? AND purpose = ? AND rows >= 0 LIMIT 1"
        return next((row[0] for row in self._db.run(sql, job, purpose)), None)

    def last_release(self, data_set: str, purpose: str, until: float = math.inf) -> float:
        """When a round's first exchange last released anything from this data set, in any job."""
        sql = (
            "SELECT max(released) FROM tasks "
            "WHERE data_set = ? AND purpose = ? AND exchange = 0 AND released <= ?"
        )
        return self._db.run(sql, data_set, purpose, until)[0][0] or 0.0

    def last_released_in(self, job: str) -> sqlite3.Row | None:
        """The job's last released task, by the order of insertion and not by the clock."""
        # The plus signs keep SQLite from the indexes, with which it would sort all the job's tasks.
        sql = "SELECT * FROM tasks WHERE +job = ? AND +released > 0 ORDER BY rowid DESC LIMIT 1"
        return next(iter(self._db.run(sql, job)), None)

    def _note(self, sql: str, *values: object) -> None:
        """Run a write that nothing depends on, and only log an error.

        On a full disk, the site must go on, so that it can report that.
        """
        try:
            self._db.run(sql, *values)
        except CoveyError as error:
            log.error("%s", error)


def epsilon_after(releases: Iterable[Release], budget: PrivacyBudget) -> float:
    """The epsilon that `releases` cost together, for the budget's unit and delta.

    Only the site's own sampling amplifies privacy. One row can reverse a site's whole update, so
    noise that is scaled to the site counts half for a row.
    """
    charges = []
    for release in releases:
        if release.of_row and budget.unit == "site":
            return math.inf
        reach = 2 if budget.unit == "row" and not release.of_row else 1
        charges.append(Charge(release.multiplier / reach, release.rate, release.count))
    return epsilon_of(charges, budget.delta)


def repeated(releases: Iterable[Release], rounds: int) -> list[Release]:
    return [replace(release, count=release.count * rounds) for release in releases]


def check(history: History, data_set: str, budget: PrivacyBudget, new: Sequence[Release]) -> None:
    """Raise `Failure` unless the `new` releases fit in what is left of the budget."""
    if (total := epsilon_after([*history.spent(data_set), *new], budget)) > budget.epsilon:
        detail = f"it would take `{data_set}` to epsilon {total:.4g}, of {budget.epsilon:g}"
        raise Failure(Cause.BUDGET, detail)


def charge(history: History, data_set: str, budget: PrivacyBudget, new: Sequence[Release]) -> None:
    """Record a task's releases in the ledger, or raise `Failure` if they do not fit."""
    with _ONE_AT_A_TIME:
        check(history, data_set, budget, new)
        for release in new:
            history.spend(data_set, release)


def balance(history: History, data_set: str, budget: PrivacyBudget) -> str:
    spent = epsilon_after(history.spent(data_set), budget)
    limit = f"{budget.epsilon:g} for a {budget.unit}, at delta {budget.delta:g}"
    return f"`{data_set}` has spent epsilon {spent:.4g} of {limit}."
