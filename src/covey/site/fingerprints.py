"""Checking that a job's rows stay the same throughout the job.

The engine keeps them in memory, and reads them again only after a restart. By then a file may have
been replaced, so the job's folder has a fingerprint of them. The rows themselves are not copied.
"""

from pathlib import Path

from covey import wire
from covey.federation import records
from covey.federation.messages import Cause, Failure
from covey.federation.records import Record
from covey.site.orders import failing_as
from covey.site.settings import DataSet


class Fingerprint(Record, frozen=True):
    """Identifies the rows that a job began with. `rows` is their hash, whatever their order."""

    data_set: str
    rows: str

    def keep(self, path: Path) -> None:
        """Store it, once a task has used the rows. Until then, they may change."""
        if not path.exists():
            wire.dump(self, path)


def stored_at(path: Path, data_set: str) -> Fingerprint | None:
    with failing_as(Cause.STATE_LOST):
        found = records.read(path, Fingerprint) if path.exists() else None
    return found if found and found.data_set == data_set else None


def changed(name: str, data_set: DataSet) -> Failure:
    return Failure(
        Cause.ROWS_CHANGED,
        f"`{name}` does not have the rows that it had when the job began, so the site has left the "
        f"job. To rejoin, put back those of {data_set.origin} and start the site "
        "again. New rows need a new job.",
    )
