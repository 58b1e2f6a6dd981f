"""What a submitter or an admin asks of the coordinator."""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

import msgspec

from covey import wire
from covey.errors import CoveyError
from covey.federation.link import Link, Refused, Unreachable, blocks_of, retrying
from covey.federation.messages import RUN_FILES, AuditEntry, AuditPage, JobState, JobStatus
from covey.wire import files

_TRIES = 25  # which is about five minutes, for a coordinator to come back
_POLL = 0.2  # seconds at most. A short job is looked at more often.


async def submit(link: Link, submission: Any) -> JobStatus:
    with tempfile.TemporaryDirectory() as folder:
        wire.dump(submission, path := Path(folder) / "submission")
        headers = {"Content-Length": str(path.stat().st_size)}
        return await retrying(
            lambda: link.ask("POST", "/jobs", JobStatus, data=blocks_of(path), headers=headers), 5
        )


async def watch(
    link: Link,
    job: str,
    on_total: Callable[[int], None],
    on_round: Callable[[dict[str, Any]], None],
    on_note: Callable[[str], None],
) -> JobStatus:
    """Follow a job to its end. `on_note` is called whenever its reason for waiting changes.

    `on_total` gets the most rounds that it may have, before any of them. It gets them again if
    they change, as when a table's columns have decided how its model is fitted.
    """
    offset, shown, total, note, start = 0, 0, 0, "", time.monotonic()

    async def look() -> tuple[JobStatus, bytes]:
        try:
            status = await link.ask("GET", f"/jobs/{job}", JobStatus)
            if status.done <= shown:
                return status, b""
            path, headers = f"/jobs/{job}/files/history.jsonl", {"Range": f"bytes={offset}-"}
            async with link.request("GET", path, headers=headers) as response:
                return status, await response.read()
        except Unreachable as error:
            tell(str(error))
            raise

    def tell(new: str) -> None:
        nonlocal note
        if new != note and (note := new):
            on_note(note)

    while True:
        status, text = await retrying(look, _TRIES)
        if status.rounds != total:
            on_total(total := status.rounds)
        for line in text.split(b"\n")[:-1]:
            offset, shown = offset + len(line) + 1, shown + 1
            on_round(msgspec.json.decode(line))
        if status.state is not JobState.RUNNING:
            return status
        tell(status.note)
        await asyncio.sleep(min(0.02 + (time.monotonic() - start) / 40, _POLL))


async def download(link: Link, job: str, out: Path) -> JobStatus:
    """Copy a job's run folder, as far as it has got, to a new folder."""
    status = await link.ask("GET", f"/jobs/{job}", JobStatus)
    if not status.done:
        raise CoveyError(f"job {job} has no finished round")
    require_new(out)
    with files.explaining(out):
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".download-") as scratch:
            (folder := Path(scratch) / "run").mkdir()
            for name in RUN_FILES:
                try:
                    await link.fetch(
                        f"/jobs/{job}/files/{name}", folder / name, 2**62, _TRIES, True
                    )
                except Refused as refusal:
                    if (refusal.status, name) != (404, "best.safetensors"):
                        raise
            folder.replace(out)
    return status


def require_new(out: Path) -> None:
    with files.explaining(out):
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise CoveyError(f"{out} is not empty, and is left as it is. Use a new folder.")


async def audit(link: Link) -> AsyncIterator[AuditEntry]:
    after = {"after": 0}
    while page := (await link.ask("GET", "/audit", AuditPage, params=after)).entries:
        after["after"] = page[-1].number
        for entry in page:
            yield entry
