"""What the commands share: their options, and printing tables, notes and progress."""

import asyncio
import contextlib
import datetime as dt
import logging
import os
import signal
import sys
import warnings
from collections.abc import Coroutine, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from covey.deploy.processes import TETHERED
from covey.federation.records import printable, printable_lines
from covey.runs.progress import progress_of

JobFile = Annotated[
    Path, typer.Argument(metavar="JOB", help="A TOML file, or a Python file that defines `job`.")
]
Rehearse = Annotated[
    bool, typer.Option("--rehearse", help="Run through real sites on this machine.")
]
SitesAs = Annotated[
    Path | None,
    typer.Option("--as", metavar="FOLDER", help="Ask real sites, with this member's key."),
]
Quorum = Annotated[
    int | None, typer.Option(help="The fewest sites that make a round.", show_default=False)
]
OverSelection = Annotated[
    float, typer.Option(help="Ask so many times the cohort, and take the first to answer.")
]
Deadline = Annotated[float, typer.Option(help="Seconds that sites have for one exchange.")]
Wait = Annotated[float, typer.Option(help="Seconds without a quorum, after which the job fails.")]
MemberOption = Annotated[
    Path,
    typer.Option("--as", envvar="COVEY_AS", metavar="FOLDER", help="Your key and certificate."),
]
RoundRecord = dict[str, Any]


def run_service(service: Coroutine[Any, Any, None]) -> None:
    """Run with a log on standard error, until Ctrl-C or SIGTERM ends it cleanly."""
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("covey").setLevel(logging.INFO)
    logging.captureWarnings(True)

    async def until_signalled() -> None:
        task, loop = asyncio.create_task(service), asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, task.cancel)
        if os.environ.get(TETHERED):
            loop.add_reader(0, lambda: (loop.remove_reader(0), task.cancel()))
        with contextlib.suppress(asyncio.CancelledError):
            await task

    asyncio.run(until_signalled())


def say(text: str) -> None:
    """Print lines that may hold another party's text on standard error."""
    print(printable_lines(text), file=sys.stderr, flush=True)


def note(text: str) -> None:
    print(f"note: {printable(text, 1000)}", file=sys.stderr, flush=True)


def print_table(heading: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    lines = [[printable(str(cell), 1000) for cell in row] for row in (heading, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def when(time: float) -> str:
    return f"{dt.datetime.fromtimestamp(time):%F %T}"


@contextmanager
def plain_warnings() -> Iterator[None]:
    """Print warnings without Python's file and line."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        yield


SHOWN = progress_of(None, True)
