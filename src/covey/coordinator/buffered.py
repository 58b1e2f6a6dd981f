"""Buffered rounds among real sites, whose tasks stay open from one round to the next."""

import queue
import secrets
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from covey.compiler.fold import Arrays
from covey.coordinator.board import Ticket
from covey.coordinator.cohort import SiteCohort
from covey.coordinator.polls import TICK, Halted, Venue
from covey.coordinator.uploads import Passing, Uploads
from covey.federation.messages import Task
from covey.ir import randomness
from covey.runtime.buffering import Arrivals, idle_clients
from covey.runtime.course import Course
from covey.runtime.payloads import Parcel
from covey.runtime.stages import Values
from covey.wire.payload import PayloadKind


@dataclass(frozen=True)
class _Flight:
    """`sent` has what the arrival needs of the round that asked. `size` is of its download."""

    client: int
    sent: Values
    size: int
    due: float


class Flights:
    """The tasks that are open. None outlasts the coordinator's process."""

    def __init__(self, venue: Venue) -> None:
        self._venue, self._folders = venue, set[Path]()
        self.open: dict[Ticket, _Flight] = {}
        self.answers = queue.SimpleQueue[Ticket]()

    def new_folder(self) -> Path:
        """For a round's download and its uploads. Those of rounds with no open task go."""
        self._tidy()
        self._folders.add(folder := self._venue.folder / secrets.token_hex(8))
        folder.mkdir(parents=True)
        return folder

    def end(self, ticket: Ticket) -> None:
        del self.open[ticket]
        self._venue.board.close([ticket])
        ticket.upload.unlink(missing_ok=True)

    def close(self) -> None:
        for ticket in list(self.open):
            self.end(ticket)
        self._tidy()

    def _tidy(self) -> None:
        in_use = {ticket.download.parent for ticket in self.open}
        for folder in self._folders - in_use:
            shutil.rmtree(folder, ignore_errors=True)
        self._folders = in_use


class BufferedCohort(SiteCohort):
    """Its sites are those that answer or are given up in this round, in that order.

    `unready` says why a site cannot be asked now, if there is a reason.
    """

    def __init__(
        self,
        venue: Venue,
        course: Course,
        round: int,
        uploads: Uploads,
        flights: Flights,
        receipts: Mapping[str, str],
        quorum: int,
        unready: Callable[[str], str | None],
    ) -> None:
        assert course.buffer
        seeds = randomness.client_seeds(course.round_seed(round), np.arange(len(course.names)))
        super().__init__(
            venue, "train", round, [uploads], [], seeds, {}, course.buffer.size, quorum
        )
        self._course, self._flights = course, flights
        self._receipts, self._unready = receipts, unready
        self._arrivals = Arrivals(course.buffer, course.plan, round, self.outcome)

    def exchange(self, number: int, sent: Values) -> tuple[list[Arrays], list[Values]]:
        flights, total = self._flights, self._uploads[0].zero()
        for ticket in list(flights.open):
            if too_stale := self._arrivals.too_stale(ticket.task.round):
                self._give_up(ticket, too_stale)
        busy = {flight.client for flight in flights.open.values()}
        seed = self._course.round_seed(self._round)
        idle, ask = list(idle_clients(len(self._course.names), busy, seed)), self._asker(sent)
        while self._arrivals.missing:
            if self._venue.halt.is_set():
                raise Halted
            self._give_up_on_the_silent()
            ready = [client for client in idle if not self._unready(self._course.names[client])]
            for client in ready[: self._course.sampler.size - len(flights.open)]:
                idle.remove(client)
                ask(client)
            if not flights.open:
                break
            try:
                ticket = flights.answers.get(timeout=TICK)
            except queue.Empty:
                continue
            total = self._added(total, ticket) if ticket in flights.open else total
        for client in idle if len(self._arrivals) < self._quorum else ():
            why = self._unready(self._course.names[client]) or "it is not ready"
            self.outcome.left_out[self._place(client)] = Passing(why)
        self._require_quorum()
        self.outcome.facts = {"staleness": self._arrivals.mean_staleness}
        return total, [self._collected.pop(position) for position in self.counted]

    def _asker(self, sent: Values) -> Callable[[int], None]:
        """A function that sends a site this round's download."""
        (uploads,), flights, venue = self._uploads, self._flights, self._venue
        exchange, download = uploads.exchange, flights.new_folder() / "download"

        def task_for(client: int) -> Task:
            after = self._receipts.get(self._course.names[client])
            seed = int(self._seeds[client]).to_bytes(8, "little")
            return Task(secrets.token_hex(16), venue.job, "train", self._round, 0, after, seed)

        values = [sent[var] for equation in exchange.downloads for var in equation.operands[0]]
        size = Parcel(PayloadKind.DOWNLOAD, task_for(0).place(), exchange.down).write(
            values, download
        )
        needed = {source: sent[source] for source in exchange.context.values()}
        sent.clear()

        def ask(client: int) -> None:
            task, site = task_for(client), self._course.names[client]
            files, limit = (
                (download, download.with_name(task.id)),
                uploads.parcel(task.id).max_bytes,
            )
            ticket = Ticket(task, site, *files, limit, flights.answers)
            flights.open[ticket] = _Flight(client, needed, size, time.monotonic() + venue.deadline)
            venue.board.open([ticket])

        return ask

    def _added(self, total: list[Arrays], ticket: Ticket) -> list[Arrays]:
        (uploads,), flight = self._uploads, self._flights.open[ticket]
        position = self._place(flight.client)
        sent = self._arrivals.discounted(flight.sent, ticket.task.round)
        self._context = {var: sent[source] for var, source in uploads.exchange.context.items()}
        if (values := self._judged(uploads, ticket, position, None)) is not None:
            total, self.after[position] = uploads.add(total, values), ticket.task.id
            self._arrivals.count(ticket.task.round)
        self._end(ticket)
        return total

    def _give_up_on_the_silent(self) -> None:
        for ticket, flight in list(self._flights.open.items()):
            is_late = time.monotonic() > flight.due or self._venue.board.is_absent(ticket.site)
            if is_late and not ticket.answered:
                self._give_up(ticket, Passing(self._venue.board.why_silent(ticket.site)))

    def _give_up(self, ticket: Ticket, why: Exception) -> None:
        self.outcome.left_out[self._place(self._flights.open[ticket].client)] = why
        self._end(ticket)

    def _end(self, ticket: Ticket) -> None:
        self.outcome.bytes_down += self._flights.open[ticket].size * ticket.fetched
        self._flights.end(ticket)

    def _place(self, client: int) -> int:
        self.sites = [*self.sites, self._course.names[client]]
        self.after.append(None)
        return self._arrivals.place(client)
