"""Submitting a job to a coordinator, and following it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from covey.errors import CoveyError, first_of
from covey.federation.identity import Identity, Role
from covey.federation.messages import JobState, JobStatus, Sites
from covey.federation.offers import Terms
from covey.federation.records import printable_lines

if TYPE_CHECKING:
    from covey.federation.link import Link
    from covey.job.job import Job

T = TypeVar("T")

MAX_SITES = 100_000
MAX_LISTED = 500_000  # names in all of a job's cohorts
_START = 10  # seconds, in which a coordinator can start


log = logging.getLogger("covey")


@dataclass(frozen=True)
class Callbacks:
    """How a caller hears of a job. `say` gets sentences, which may quote what a site said.

    `progress(rounds)` is a context that lasts as long as the job, and yields the function to call
    with each round's record.
    """

    say: Callable[[str], None] = lambda text: log.warning("%s", printable_lines(text))
    progress: Callable[[int], AbstractContextManager[Callable[[dict[str, Any]], None]]] = (
        lambda rounds: nullcontext(lambda record: None)
    )

    def without_progress(self) -> "Callbacks":
        return Callbacks(self.say)


@dataclass
class Submitter:
    """Submits jobs as the member whose folder is `member`. `options` are fields of `Terms`."""

    member: Path
    quorum: int | None
    options: dict[str, float]
    callbacks: Callbacks = field(default_factory=Callbacks)

    def submit(self, job: "Job", leave_out: Collection[str] = ()) -> str:
        """Submit `job` without the metrics in `leave_out`, and return its id."""
        from covey.federation import client
        from covey.runtime import submission
        from covey.runtime.masks import Masks

        known = linked(self.member, lambda link: link.ask("GET", "/sites", Sites)).sites
        for clients in submission.clients_by_purpose(job).values():
            if clients.source is None and len(clients) > MAX_SITES:
                raise CoveyError(
                    f"the job has {len(clients):,} clients, and may have at most {MAX_SITES:,} "
                    "real sites. To ask for a data set at the sites that have it, use "
                    'cv.data.at_sites("name", like=clients).'
                )
        job = submission.without_metrics(submission.among(job, known).for_sites(), leave_out)
        terms = terms_of(job, self.quorum, self.options)
        data_sets = {
            purpose: clients.source.name if clients.source else purpose
            for purpose, clients in submission.clients_by_purpose(job).items()
        }
        title = job.description.title[:200]
        made = submission.submission_of(job, title, terms, data_sets, Identity(self.member))
        status = linked(self.member, lambda link: client.submit(link, made))
        names = first_of(job.clients.names)
        self.callbacks.say(
            f"Submitted {title} to {len(job.clients)} sites ({names}), with a quorum of "
            f"{terms.quorum}.\nOwners can approve it by its hash, {made.offer.hash()}."
        )
        for line in Masks(job, terms.quorum).in_words():
            self.callbacks.say(line)
        return status.id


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


async def follow(link: "Link", id: str, callbacks: Callbacks) -> JobStatus:
    """Report a job's rounds and troubles as they come. Raises unless it finishes."""
    from covey.federation import client

    rounds, told = (await link.ask("GET", f"/jobs/{id}", JobStatus)).rounds, set()
    with callbacks.progress(rounds) as show:

        def on_round(record: dict[str, Any]) -> None:
            for note in record.get("notes", ()):
                callbacks.say(f"note: {note}")
            show(record)
            lists = (record.get(f"{kind}reasons", {}) for kind in ("validation_", "test_", ""))
            for reason, names in (pair for each in lists for pair in each.items()):
                if reason not in told:
                    told.add(reason)
                    callbacks.say(f"round {record['round']} left out {', '.join(names)}: {reason}")

        status = await client.watch(
            link, id, on_round, lambda note: callbacks.say(f"waiting: {note}")
        )
    if status.state is JobState.CANCELLED:
        raise CoveyError(f"the job was cancelled after {status.done} rounds")
    if status.state is JobState.FAILED:
        raise CoveyError(
            f"the job failed after {status.done} rounds: {printable_lines(status.note)}"
        )
    return status


def linked(member: Path, work: Callable[["Link"], Awaitable[T]]) -> T:
    """Connect to the coordinator as the submitter or admin in `member`, and run `work`."""

    from covey.federation.link import Link, retrying

    async def run() -> T:
        async with Link(Identity(member, Role.SUBMITTER, Role.ADMIN)) as link:
            await retrying(link.hello, seconds=_START)
            return await work(link)

    return completed(run())


def completed(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` to its end, in a thread of its own, since a notebook's has a running loop."""
    with (
        asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner,
        ThreadPoolExecutor(1) as pool,
    ):
        loop = runner.get_loop()
        task = loop.create_task(work)
        try:
            return pool.submit(loop.run_until_complete, task).result()
        finally:  # as after Ctrl-C
            loop.call_soon_threadsafe(task.cancel)
            pool.submit(runner.close).result()
