"""What a coordinator keeps of a job's privacy outside the run folder, which others download."""

import os
from pathlib import Path

from covey import wire
from covey.federation import records
from covey.federation.records import Count, Record


class Charged(Record, frozen=True):
    secret: bytes
    round: Count


class PrivacyState:
    """The `secret` of the job's noise and sampling, and the last round that was begun."""

    def __init__(self, path: Path) -> None:
        self._path = path
        stored = records.read(path, Charged) if path.exists() else Charged(os.urandom(32), 0)
        self.secret, self._round = stored.secret, stored.round

    def charge(self, round: int) -> bool:
        """Whether `round` is new. If so, it is on the disk before any of it can be released."""
        if round <= self._round:
            return False
        if not self._path.exists():
            self._path.parent.chmod(0o700)
        wire.dump(Charged(self.secret, round), self._path)
        self._round = round
        return True
