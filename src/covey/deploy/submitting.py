"""Submitting a job to a coordinator, and following it."""

import asyncio
import logging
import queue
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from covey.errors import CoveyError, first_of
from covey.federation.identity import Identity, Role
from covey.federation.messages import JobState, JobStatus, Sites
from covey.federation.offers import Terms
from covey.federation.records import printable, printable_lines
from covey.runs.progress import Progress, is_stop

if TYPE_CHECKING:
    from covey.federation.link import Link
    from covey.job.job import Job

T = TypeVar("T")
Say = Callable[[str], None]  # gets sentences, which may quote what a site said
Watching = Callable[[Coroutine[Any, Any, JobStatus]], Coroutine[Any, Any, JobStatus]]

MAX_SITES = 100_000
MAX_LISTED = 500_000  # names in all of a job's cohorts
_START = 10  # seconds, in which a coordinator can start


def logged(text: str) -> None:
    logging.getLogger("covey").warning("%s", printable_lines(text))


def noting(say: Say) -> Say:
    """Says each text as a note, on one line."""
    return lambda text: say(f"note: {printable(text, 1000)}")


def submit(
    member: Path,
    job: "Job",
    title: str | None,
    quorum: int | None,
    options: dict[str, float],
    leave_out: Collection[str],
    say: Say,
) -> tuple[str, "Job"]:
    """Submit `job` without the metrics in `leave_out`. `options` are fields of `Terms`.

    Returns its id, and the job as the sites run it.
    """
    from covey.federation import client
    from covey.runtime import submission
    from covey.runtime.masks import Masks

    known = linked(member, lambda link: link.ask("GET", "/sites", Sites)).sites
    for clients in submission.clients_by_purpose(job).values():
        if clients.source is None and len(clients) > MAX_SITES:
            raise CoveyError(
                f"the job has {len(clients):,} clients, and may have at most {MAX_SITES:,} "
                "real sites. To ask for a data set at the sites that have it, use "
                'cv.data.at_sites("name", like=clients).'
            )
    job = submission.without_metrics(submission.among(job, known).for_sites(), leave_out)
    terms, title = terms_of(job, quorum, options), title_of(job, title)
    data_sets = {
        purpose: clients.source.name if clients.source else purpose
        for purpose, clients in submission.clients_by_purpose(job).items()
    }
    made = submission.submission_of(job, title, terms, data_sets, Identity(member))
    status = linked(member, lambda link: client.submit(link, made))
    say(
        f"Submitted {title} to {len(job.clients)} sites ({first_of(job.clients.names)}), with a "
        f"quorum of {terms.quorum}.\nOwners can approve it by its hash, {made.offer.hash()}."
    )
    for line in Masks(job, terms.quorum).in_words():
        say(line)
    return status.id, job


def title_of(job: "Job", given: str | None = None) -> str:
    """What owners see it as: by default its file's name, or else its algorithm's."""
    about = job.description
    return str(given or about.title or about.facts.get("algorithm", "a job"))[:200]


def terms_of(job: "Job", quorum: int | None, options: dict[str, float]) -> Terms:
    from covey.runtime.submission import terms_for

    is_listed = job.sampler.settings["cohort"] == "a function"
    if is_listed and job.rounds * max(job.sampler.size, 1) > MAX_LISTED:
        raise CoveyError(
            f"a `cohort` function is called for all {job.rounds:,} rounds before they run at real "
            f"sites, and may list at most {MAX_LISTED:,} names in all. Ask for fewer rounds, or "
            "give `cohort` as a number."
        )
    return terms_for(job, quorum, **options)


def follow(
    member: Path,
    id: str,
    say: Say,
    progress: Progress,
    watching: Watching = lambda work: work,
) -> JobStatus:
    """Report a job's rounds and troubles as they come. Raises unless it finishes.

    The callbacks run on the caller's thread, to which MLflow ties a run and a notebook a cell. One
    that returns True cancels the job. `watching` wraps the coroutine that waits.
    """
    from covey.federation import client

    news, told = queue.SimpleQueue[int | dict[str, Any] | str | None](), set[str]()

    async def watch(link: "Link") -> JobStatus:
        return await client.watch(link, id, news.put, news.put, news.put)

    with _started(watching(with_link(member, watch))) as ending, ExitStack() as display:
        ending.add_done_callback(lambda _: news.put(None))
        for each in iter(news.get, None):
            if isinstance(each, int):
                display.close()
                on_round = display.enter_context(progress(each))
            elif isinstance(each, str):
                say(f"waiting: {each}")
            else:
                for line in _troubles(each, told):
                    say(line)
                if is_stop(on_round(each)):
                    cancel(member, id)
                    return linked(member, lambda x: x.ask("GET", f"/jobs/{id}", JobStatus))
        status = ending.result()
    if status.state is JobState.CANCELLED:
        raise CoveyError(f"the job was cancelled after {status.done} rounds")
    if status.state is JobState.FAILED:
        raise CoveyError(
            f"the job failed after {status.done} rounds: {printable_lines(status.note)}"
        )
    return status


def _troubles(record: dict[str, Any], told: set[str]) -> Iterator[str]:
    """A round's notes, and its reasons for leaving sites out that are not yet in `told`."""
    yield from (f"note: {note}" for note in record.get("notes", ()))
    lists = (record.get(f"{kind}reasons", {}) for kind in ("validation_", "test_", ""))
    for reason, names in (pair for each in lists for pair in each.items()):
        if reason not in told:
            told.add(reason)
            yield f"round {record['round']} left out {', '.join(names)}: {reason}"


def download(member: Path, id: str, out: Path, with_report: bool = True) -> JobStatus:
    """Copy a job's run folder, as far as it has got, to the new folder `out`."""
    from covey.federation import client
    from covey.report import write_report
    from covey.runs.folder import RunFolder

    status = linked(member, lambda link: client.download(link, id, out))
    if with_report:
        write_report(RunFolder(out))
    return status


def cancel(member: Path, id: str) -> None:
    """Cancel a job, unless it has ended."""
    from covey.federation.link import Refused

    with suppress(Refused):
        linked(member, lambda link: link.ask("POST", f"/jobs/{id}/cancel", JobStatus))


def linked(member: Path, work: Callable[["Link"], Awaitable[T]]) -> T:
    """Connect to the coordinator as the submitter or admin in `member`, and run `work`."""
    return completed(with_link(member, work))


async def with_link(
    member: Path, work: Callable[["Link"], Awaitable[T]], seconds: float = _START
) -> T:
    """The coordinator has so many `seconds` to start."""
    from covey.federation.link import Link, retrying

    async with Link(Identity(member, Role.SUBMITTER, Role.ADMIN)) as link:
        await retrying(link.hello, seconds=seconds)
        return await work(link)


def completed(work: Coroutine[Any, Any, T]) -> T:
    with _started(work) as ending:
        return ending.result()


@contextmanager
def _started(work: Coroutine[Any, Any, T]) -> Iterator[Future[T]]:
    """Run `work` until the block ends, in a thread of its own, since a notebook's has a loop."""
    with (
        asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner,
        ThreadPoolExecutor(1) as pool,
    ):
        loop = runner.get_loop()
        task = loop.create_task(work)
        try:
            yield pool.submit(loop.run_until_complete, task)
        finally:  # as after Ctrl-C
            loop.call_soon_threadsafe(task.cancel)
            pool.submit(runner.close).result()
