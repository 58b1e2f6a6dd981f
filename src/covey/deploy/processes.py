"""covey's own commands as child processes, kept alive as systemd would keep them."""

import asyncio
import os
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from covey.errors import CoveyError

T = TypeVar("T")

TETHERED = "COVEY_TETHERED"  # if this is set, a service ends when its standard input does
_SHARING = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}  # or the first would take most of a GPU
_MOST_KILLS = 10
_GRACE = 60  # seconds that a process has to end by itself


class Processes:
    """A group of child processes, which end when this process does, however it ends."""

    def __init__(self) -> None:
        self._by_log: dict[Path, subprocess.Popen[bytes]] = {}
        self._kills = Counter[Path]()

    def start(self, log: Path, *arguments: str | Path) -> None:
        self._start(log, [sys.executable, "-m", "covey", *arguments])

    async def during(self, work: Coroutine[Any, Any, T]) -> T:
        """Await `work`, and raise if a process exits first. One that gets SIGKILL is restarted."""
        running = asyncio.create_task(work)
        while not (await asyncio.wait([running], timeout=0.2))[0]:
            self._tend()
        return running.result()

    def _tend(self) -> None:
        for log, process in self._by_log.items():
            if (code := process.poll()) == -signal.SIGKILL:
                process.communicate()
                self._kills[log] += 1
                if self._kills[log] >= _MOST_KILLS:
                    what = f"a process was killed {_MOST_KILLS} times, as when memory runs out"
                    raise CoveyError(f"{what}. Its log is {log}")
                self._start(log, process.args)
            elif code is not None:
                raise CoveyError(f"a process ended early, with the code {code}. Its log is {log}")

    def close(self) -> None:
        for process in self._by_log.values():
            process.terminate()
        for process in self._by_log.values():
            with process, suppress(subprocess.TimeoutExpired):
                try:
                    process.wait(_GRACE)
                finally:
                    process.kill()

    def _start(self, log: Path, command: Any) -> None:
        with log.open("ab") as file:
            self._by_log[log] = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=file,
                stderr=file,
                env=_SHARING | dict(os.environ) | {TETHERED: "1"},
            )
