"""One try at running a plan among real sites."""

import queue
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from covey.compiler.fold import Arrays
from covey.coordinator.board import Board, Ticket
from covey.coordinator.uploads import Passing, Uploads
from covey.errors import CoveyError
from covey.federation.messages import Purpose, Task
from covey.ir import intrinsics as op
from covey.ir.outcome import Outcome, Unmet
from covey.ir.program import Var
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.runtime.payloads import Parcel, PayloadKind
from covey.runtime.stages import Values

_TICK = 0.25  # seconds between looks at the clock, the sites and the job's flag


class Halted(Exception):
    """The job was cancelled, or the coordinator is stopping."""


class BelowQuorum(Exception):
    pass


class Spare(Unmet):
    """The round had enough sites without this one."""


@dataclass(frozen=True)
class Venue:
    """What all of a job's rounds share. `folder` holds the files of the exchange in progress."""

    job: str
    board: Board
    folder: Path
    deadline: float
    halt: threading.Event


class SiteCohort:
    """An exchange closes when `target` sites count, none is awaited, or the deadline has come.

    `after` has, by position, each site's latest task that counted. `own` has what each sent beside
    its part in aggregates.
    """

    def __init__(
        self,
        venue: Venue,
        purpose: Purpose,
        round: int,
        uploads: Sequence[Uploads],
        sites: Sequence[str],
        seeds: Seeds,
        receipts: Mapping[str, str],
        target: int,
        quorum: int,
    ) -> None:
        self._venue, self._purpose, self._round, self._uploads = venue, purpose, round, uploads
        self._seeds, self._target, self._quorum = seeds, target, quorum
        self.sites, self.outcome = sites, Outcome()
        self.after = [receipts.get(site) for site in sites]
        self.own: dict[int, Values] = {}
        self._collected: dict[int, Values] = {}
        self._context: Values = {}

    @property
    def counted(self) -> list[int]:
        return [p for p in range(len(self.sites)) if p not in self.outcome.left_out]

    def exchange(self, number: int, sent: Values) -> tuple[list[Arrays], list[Values]]:
        exchange = self._uploads[number].exchange
        self._context = {var: sent[source] for var, source in exchange.context.items()}
        folder = self._venue.folder / secrets.token_hex(8)
        folder.mkdir(parents=True)
        tickets: dict[Ticket, int] = {}
        shared = not any(e.intrinsic is op.SELECT for e in exchange.downloads)
        try:
            answers, sizes = queue.SimpleQueue[Ticket](), {}
            for position in self.counted:
                task = self._task(number, position)
                download = folder / ("download" if shared else f"{task.id}.download")
                if download not in sizes:
                    sizes[download] = self._write_download(task, position, sent, download)
                limit = self._uploads[number].parcel(task.id).max_bytes
                site = self.sites[position]
                tickets[Ticket(task, site, download, folder / task.id, limit, answers)] = position
            sent.clear()
            self._venue.board.open(tickets)
            try:
                total = self._collect(self._uploads[number], tickets, answers)
            finally:
                self._venue.board.close(tickets)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        self.outcome.bytes_down += sum(sizes[t.download] for t in tickets if t.fetched)
        if len(self.counted) < self._quorum:
            raise BelowQuorum
        return total, [self._collected.pop(position) for position in self.counted]

    def _task(self, number: int, position: int) -> Task:
        place = self._venue.job, self._purpose, self._round, number
        seed = int(self._seeds[position]).to_bytes(8, "little")
        return Task(secrets.token_hex(16), *place, self.after[position], seed)

    def _write_download(
        self, task: Task, position: int, server: Mapping[Var, Array], path: Path
    ) -> int:
        """Returns the bytes of its arrays."""
        exchange, values = self._uploads[task.exchange].exchange, list[Any]()
        for equation in exchange.downloads:
            sources = [server[var] for var in equation.operands[0]]
            if equation.intrinsic is op.SELECT:
                keys = self.own[position][equation.operands[1][0]]
                sources = [np.asarray(table).take(keys, 0, mode="clip") for table in sources]
            values += sources
        return Parcel(PayloadKind.DOWNLOAD, task.place(), exchange.down).write(values, path)

    def _collect(
        self, uploads: Uploads, tickets: dict[Ticket, int], answers: "queue.SimpleQueue[Ticket]"
    ) -> list[Arrays]:
        """Uploads are added in the cohort's order. One that comes early waits on the disk."""
        awaited, order, count = set(tickets), deque(tickets), 0
        total, end = uploads.zero(), time.monotonic() + self._venue.deadline
        while awaited and count < self._target:
            ticket = self._next_answer(answers, awaited, end)
            if ticket is None:
                break
            awaited.remove(ticket)
            values = self._judged(uploads, ticket, tickets[ticket])
            count += values is not None
            if order[0] is ticket and values is not None:
                total = uploads.add(total, values)
                order.popleft()
            del values  # so that one upload at a time is in memory
            while order and order[0] not in awaited:
                total = self._added(uploads, total, order.popleft(), tickets)
        for ticket in awaited:
            self.outcome.left_out[tickets[ticket]] = (
                Spare("the round had enough sites without it")
                if count == self._target
                else Passing("it did not answer in time")
            )
        for ticket in order:
            total = self._added(uploads, total, ticket, tickets)
        return total

    def _next_answer(
        self,
        answers: "queue.SimpleQueue[Ticket]",
        awaited: set[Ticket],
        end: float,
    ) -> Ticket | None:
        venue = self._venue
        while not venue.halt.is_set():
            try:
                return answers.get(timeout=min(_TICK, max(end - time.monotonic(), 0)))
            except queue.Empty:
                all_absent = all(venue.board.is_absent(ticket.site) for ticket in awaited)
                if time.monotonic() >= end or all_absent:
                    return None
        raise Halted

    def _judged(self, uploads: Uploads, ticket: Ticket, position: int) -> Values | None:
        """The site's values if it counts. All of an upload is checked before any is used."""
        try:
            if ticket.report:
                raise uploads.reason_in(ticket.report)
            values = uploads.read(ticket.task.id, ticket.upload, self._context, check=True)
        except CoveyError as error:
            self.outcome.left_out[position] = type(error)(str(error))  # which holds no arrays
            return None
        exchange = uploads.exchange
        own = [v for v in uploads.vars if v in exchange.requests or v not in exchange.up]
        self.own[position] = {var: np.array(values[var]) for var in own}
        self._collected[position] = {var: np.array(values[var]) for var in exchange.collected}
        self.after[position] = ticket.task.id
        self.outcome.bytes_up += sum(values[var].nbytes for var in exchange.up)
        return values

    def _added(
        self, uploads: Uploads, total: list[Arrays], ticket: Ticket, tickets: dict[Ticket, int]
    ) -> list[Arrays]:
        if tickets[ticket] in self.outcome.left_out:
            return total
        values = uploads.read(ticket.task.id, ticket.upload, self._context, check=False)
        return uploads.add(total, values)
