"""Where jobs' threads and sites' requests meet: who is there, and which tasks are open."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue

from covey.federation.messages import SiteRecord, Task
from covey.federation.outcomes import Cause, Report

ABSENT_AFTER = 60.0  # seconds of silence


@dataclass(eq=False)
class Assignment:
    """A task for one site. While open, it takes one answer: a whole upload, or a `report`."""

    task: Task
    site: str
    download: Path
    upload: Path
    max_bytes: int
    answers: "SimpleQueue[Assignment]"
    is_open: bool = True
    fetched: bool = False
    answered: bool = False
    report: Report | None = None
    received: int = 0
    writer: object = None  # the one request that may write the upload
    fault: OSError | None = None  # why the coordinator could not store the upload

    def answer(self, report: Report | None) -> None:
        if not self.answered:
            self.answered, self.report = True, report
            self.answers.put(self)


@dataclass(eq=False)
class Presence:
    """`listener` is the site's check-in that is being held. The next is `due` by then.

    One `process` speaks for the site, and last `asked` then. `rivals` has when each other came.
    """

    record: SiteRecord | None = None
    verdicts: dict[str, Cause] = field(default_factory=dict)
    assignments: dict[str, Assignment] = field(default_factory=dict)
    heard: float | None = None
    listener: asyncio.Event | None = None
    process: str | None = None
    address: str | None = None
    asked: float = -math.inf
    due: float = -math.inf
    rivals: dict[str | None, float] = field(default_factory=dict)

    def wake(self) -> None:
        if self.listener:
            self.listener.set()


_NOBODY = Presence()


class Dispatcher:
    """Only the event loop changes it. Any thread may call its methods.

    `bars` says what is wrong with a site's certificate, if anything.
    """

    def __init__(
        self, known: Iterable[SiteRecord], bars: Callable[[SiteRecord], str | None]
    ) -> None:
        self._bars = bars
        self.soon = asyncio.get_running_loop().call_soon_threadsafe
        self._started = time.monotonic()
        self.sites = defaultdict(Presence, {site.name: Presence(site) for site in known})

    def open(self, assignments: Collection[Assignment]) -> None:
        self.soon(self._post, assignments)

    def close(self, assignments: Collection[Assignment]) -> None:
        for assignment in assignments:
            assignment.is_open = False
        self.soon(self._withdraw, assignments)

    def wake(self, names: Iterable[str]) -> None:
        self.soon(self._wake, names)

    def known(self, revoked: Container[int]) -> list[SiteRecord]:
        records = filter(None, (presence.record for presence in self.sites.values()))
        return [record for record in records if int(record.serial, 16) not in revoked]

    def verdict(self, site: str, job: str) -> Cause | None:
        return self.sites.get(site, _NOBODY).verdicts.get(job)

    def is_connected(self, site: str) -> bool:
        return self.sites.get(site, _NOBODY).heard is not None and not self.is_absent(site)

    def is_absent(self, site: str) -> bool:
        """Whether it is barred or long silent. Silence counts from the start of this process."""
        presence = self.sites.get(site, _NOBODY)
        silence = time.monotonic() - (presence.heard or self._started)
        return bool(self.barred(site)) or (presence.listener is None and silence > ABSENT_AFTER)

    def barred(self, site: str) -> str | None:
        """Why a site cannot connect, which it has no way to say itself."""
        record = self.sites.get(site, _NOBODY).record
        return self._bars(record) if record else None

    def why_silent(self, site: str) -> str:
        return self.barred(site) or "it did not answer in time"

    def _wake(self, names: Iterable[str]) -> None:
        for name in names:
            self.sites[name].wake()

    def _post(self, assignments: Collection[Assignment]) -> None:
        for assignment in assignments:
            self.sites[assignment.site].assignments[assignment.task.id] = assignment
            self.sites[assignment.site].wake()

    def _withdraw(self, assignments: Collection[Assignment]) -> None:
        for assignment in assignments:
            del self.sites[assignment.site].assignments[assignment.task.id]
            if not assignment.answered:
                self.sites[assignment.site].wake()
