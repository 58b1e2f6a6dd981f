"""One task for each of some sites, and the wait for their answers."""

import queue
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from covey.coordinator.board import Assignment, Dispatcher
from covey.federation.messages import Task

TICK = 0.25  # seconds between looks at the clock, the sites and the job's flag


class Halted(Exception):
    """The job was cancelled, or the coordinator is stopping."""


@dataclass(frozen=True)
class JobContext:
    """What all of a job's rounds share. `folder` holds the files of the exchange in progress.

    `is_signed` is as an `Agreement` takes it.
    """

    job: str
    hash: str
    dispatcher: Dispatcher
    folder: Path
    deadline: float
    halt: threading.Event
    is_signed: Callable[[str, bytes, bytes, bytes], bool]


class Poll:
    """Assignments are by the site's position. They close, and their files go, when it is left."""

    def __init__(self, context: JobContext) -> None:
        self._context, self.folder = context, context.folder / secrets.token_hex(8)
        self._answers, self._positions = queue.SimpleQueue[Assignment](), dict[Assignment, int]()
        self.assignments: dict[int, Assignment] = {}
        self.awaited: set[int] = set()
        self._is_open = False

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_open:
            self._context.dispatcher.close(self._positions)
        shutil.rmtree(self.folder, ignore_errors=True)

    def add(self, position: int, site: str, task: Task, download: Path, limit: int) -> None:
        assignment = Assignment(task, site, download, self.folder / task.id, limit, self._answers)
        self.assignments[position], self._positions[assignment] = assignment, position

    def answers(self) -> Iterator[int]:
        """Each site as it answers, until the deadline, or until all that are awaited are absent."""
        context, end = self._context, time.monotonic() + self._context.deadline
        context.dispatcher.open(self._positions)
        self._is_open, self.awaited = True, set(self.assignments)
        while self.awaited:
            if context.halt.is_set():
                raise Halted
            try:
                assignment = self._answers.get(timeout=min(TICK, max(end - time.monotonic(), 0)))
            except queue.Empty:
                sites = (self.assignments[position].site for position in self.awaited)
                if time.monotonic() >= end or all(map(context.dispatcher.is_absent, sites)):
                    return
                continue
            self.awaited.remove(self._positions[assignment])
            yield self._positions[assignment]
