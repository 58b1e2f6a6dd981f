"""Telling a site's owner what goes on: by their own command, and in a file for their console."""

import asyncio
import contextlib
import logging
import time
from asyncio.subprocess import DEVNULL, PIPE
from pathlib import Path

from covey import wire
from covey.errors import CoveyError
from covey.federation import records
from covey.federation.messages import MAX_WAIT
from covey.federation.records import Record, printable
from covey.wire.files import replacing

_FILE = "connection.covey"
_EVERY = 10  # seconds between writes of a connection that stays as it was
_PATIENCE = 60  # seconds for the owner's command

log = logging.getLogger("covey")


class Connection(Record, frozen=True):
    """How the site's last try to reach the coordinator went."""

    time: float
    route: str
    trouble: str

    @property
    def is_recent(self) -> bool:
        return time.time() - self.time < 3 * MAX_WAIT


class Notices:
    def __init__(self, command: list[str], state: Path) -> None:
        self._command, self._path = command, state / _FILE
        self._last, self._running = Connection(0, "", ""), set[asyncio.Task[None]]()

    def tell(self, *lines: str) -> None:
        """Run the owner's command, with a message on its standard input. No shell reads that."""
        if self._command:
            # Each line starts with covey's own words, so that none is a command to a mail program.
            text = "".join(f"{printable(line, 1000)}\n" for line in lines)
            self._running.add(task := asyncio.create_task(self._run(text)))
            task.add_done_callback(self._running.discard)

    def connected(self, route: str, trouble: str) -> None:
        now = time.time()
        if (route, trouble) != (self._last.route, self._last.trouble) or abs(
            now - self._last.time
        ) > _EVERY:
            self._last = Connection(now, route, trouble)
            with contextlib.suppress(CoveyError), replacing(self._path, sync=False) as file:
                wire.dump(self._last, file)

    def stopped(self) -> None:
        with contextlib.suppress(OSError):
            self._path.unlink()

    async def _run(self, text: str) -> None:
        try:
            process = await asyncio.create_subprocess_exec(
                *self._command, stdin=PIPE, stdout=DEVNULL
            )
            try:
                await asyncio.wait_for(process.communicate(text.encode()), _PATIENCE)
            finally:
                if process.returncode is None:
                    process.kill()
            if process.returncode:
                log.error("the command under `notify` ended with the code %s", process.returncode)
        except OSError as error:  # a timeout too
            log.error("the command under `notify` failed: %s", error.strerror or "it took too long")


def connection_of(state: Path) -> Connection | None:
    """None unless the site is running."""
    with contextlib.suppress(CoveyError):
        return found if (found := records.read(state / _FILE, Connection)).is_recent else None
    return None
