"""`covey server`, and the commands by which people use a running one."""

import asyncio
import json
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import msgspec
import typer

from covey.cli.common import (
    Deadline,
    Member,
    OverSelection,
    Quorum,
    Wait,
    print_table,
    run_service,
    when,
)
from covey.cli.jobs import JobFile, load_job
from covey.cli.progress import show_progress
from covey.errors import CoveyError
from covey.federation.certificates import Role
from covey.federation.identity import Identity
from covey.federation.messages import Hello, JobList, JobState, JobStatus, Sites
from covey.federation.records import printable

if TYPE_CHECKING:
    from covey.federation.link import Link

T = TypeVar("T")

_TRIES = 10  # about ten seconds, in which a coordinator can start

app = typer.Typer(help="Run jobs across a federation's sites.", no_args_is_help=True)

JobId = Annotated[
    str, typer.Argument(metavar="ID", help="The job's id.", callback=lambda id: id.lower()[:16])
]


def server(
    folder: Annotated[Path, typer.Argument(help="The coordinator's folder.")],
    bind: Annotated[
        str, typer.Option(help="The address to listen on. 0.0.0.0 is all.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The port, if not the one that members dial."),
    ] = None,
    rate: Annotated[
        float, typer.Option(min=1, help="The most requests a second from one member.")
    ] = 1000,
    python: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="Python code that jobs may run here."),
    ] = None,
) -> None:
    """Run a coordinator. Jobs that it had not finished go on."""
    allowed = {}
    for name, _, file in (entry.partition("=") for entry in python or ()):
        if not Path(file).is_file():
            raise CoveyError(f"--python takes NAME=FILE, and {file!r} is no file")
        allowed[name] = Path(file).absolute()
    from covey.coordinator.server import serve

    run_service(serve(folder, bind, port, rate, allowed))


@app.command()
def submit(
    job_file: JobFile,
    member: Member,
    quorum: Quorum = None,
    over_selection: OverSelection = 1.0,
    deadline: Deadline = 600,
    wait: Wait = 86400,
    leave_out: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC", help="A metric of the round not to ask for."),
    ] = None,
) -> None:
    """Submit a job. By default, its quorum is more than half of a round's sites."""
    from covey.federation import client
    from covey.runtime import submission

    known = _as(member, lambda link: link.ask("GET", "/sites", Sites)).sites
    job = submission.without_metrics(submission.among(load_job(job_file), known), leave_out or ())
    terms = submission.terms_for(
        job, quorum, over_selection=over_selection, deadline=deadline, wait=wait
    )
    data_sets = {
        purpose: clients.source.name if clients.source else purpose
        for purpose, clients in submission.clients_by_purpose(job).items()
    }
    made = submission.submission_of(job, job_file.name, terms, data_sets, Identity(member))
    status = _as(member, lambda link: client.submit(link, made))
    names = ", ".join(job.clients.names[:10]) + ", ..." * (len(job.clients) > 10)
    print(
        f"Submitted to {len(job.clients)} sites ({names}), with a quorum of {terms.quorum}.\n"
        f"Owners can approve it by its hash, {made.offer.hash()}.\nIts id is:",
        file=sys.stderr,
    )
    print(status.id)


@app.command("list")
def jobs(member: Member) -> None:
    """List your jobs, or as an admin all."""
    statuses = _as(member, lambda link: link.ask("GET", "/jobs", JobList)).jobs
    print_table(
        ["id", "job", "by", "submitted", "state", "rounds", "note"],
        (
            [
                s.id,
                s.title,
                s.submitter,
                when(s.submitted),
                s.state,
                f"{s.done}/{s.rounds}",
                s.note.split("\n")[0],
            ]
            for s in statuses
        ),
    )


@app.command()
def watch(id: JobId, member: Member) -> None:
    """Follow a job to its end. Stopping this does not stop the job."""
    status = _as(member, lambda link: follow(link, id))
    print(f"Finished at round {status.done}. Fetch it with: covey jobs download {id} --out DIR")


@app.command()
def cancel(id: JobId, member: Member) -> None:
    """Stop a job. Its finished rounds stay."""
    status = _as(member, lambda link: link.ask("POST", f"/jobs/{id}/cancel", JobStatus))
    print(f"Job {id} is {status.state}, after {status.done} rounds.")


@app.command()
def resume(id: JobId, member: Member) -> None:
    """Go on with a job that failed or was cancelled."""
    status = _as(member, lambda link: link.ask("POST", f"/jobs/{id}/resume", JobStatus))
    print(f"Job {id} goes on after round {status.done}.")


@app.command()
def download(
    id: JobId, member: Member, out: Annotated[Path, typer.Option(help="A new folder.")]
) -> None:
    """Fetch a job's run folder, as far as it has got."""
    from covey.federation import client

    status = _as(member, lambda link: client.download(link, id, out))
    print(f"The history and the model are in {out}. The job is {status.state}.")


@app.command()
def sites(member: Member) -> None:
    """List the sites that have connected, and their data sets."""
    known = _as(member, lambda link: link.ask("GET", "/sites", Sites)).sites
    print_table(
        ["site", "last seen", "covey", "jax", "data sets"],
        (
            [s.name, when(s.last_seen), s.versions.covey, s.versions.jax, ", ".join(s.data_sets)]
            for s in sorted(known, key=lambda site: site.name)
        ),
    )


@app.command()
def audit(member: Member) -> None:
    """Print the coordinator's audit log, as a JSON object a line. For admins."""
    from covey.federation import client

    async def show(link: "Link") -> None:
        async for entry in client.audit(link):
            print(json.dumps(msgspec.structs.asdict(entry)))

    _as(member, show)


async def follow(link: "Link", id: str) -> JobStatus:
    """Show a job's rounds and troubles as they come. Raises unless it finishes."""
    from covey.federation import client

    rounds, told = (await link.ask("GET", f"/jobs/{id}", JobStatus)).rounds, set()
    with show_progress(rounds) as show:

        def on_round(record: dict[str, Any]) -> None:
            show(record)
            for reason, names in (
                record.get("test_reasons", {}) | record.get("reasons", {})
            ).items():
                if reason not in told:
                    told.add(reason)
                    _say(f"round {record['round']} left out {', '.join(names)}: {reason}")

        status = await client.watch(link, id, on_round, lambda note: _say(f"waiting: {note}"))
    if status.state is JobState.CANCELLED:
        raise CoveyError(f"the job was cancelled after {status.done} rounds")
    if status.state is JobState.FAILED:
        raise CoveyError(f"the job failed after {status.done} rounds: {_shown(status.note)}")
    return status


def _as(member: Path, work: Callable[["Link"], Awaitable[T]]) -> T:
    from covey.federation.link import Link, persistently

    async def linked() -> T:
        async with Link(Identity(member, Role.SUBMITTER, Role.ADMIN)) as link:
            await persistently(lambda: link.ask("GET", "/hello", Hello), _TRIES)
            return await work(link)

    return asyncio.run(linked())


def _say(text: str) -> None:
    print(_shown(text), file=sys.stderr, flush=True)


def _shown(text: str) -> str:
    return "\n".join(printable(line, 1000) for line in text.split("\n"))
