"""`covey jobs`: the commands by which people use a running coordinator."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from covey.cli.common import (
    SHOWN,
    Deadline,
    JobFile,
    MemberOption,
    OverSelection,
    Quorum,
    Wait,
    print_table,
    say,
    when,
)
from covey.deploy import submitting
from covey.deploy.connection import Connection
from covey.deploy.submitting import follow, linked
from covey.federation.messages import JobList, Sites
from covey.federation.records import job_id

if TYPE_CHECKING:
    from covey.federation.link import Link

app = typer.Typer(help="Run jobs across a federation's sites.", no_args_is_help=True)

JobIdArgument = Annotated[str, typer.Argument(metavar="ID", help="The job's id.", callback=job_id)]


@app.command()
def submit(
    job_file: JobFile,
    member: MemberOption,
    quorum: Quorum = None,
    over_selection: OverSelection = 1.0,
    deadline: Deadline = 600,
    wait: Wait = 86400,
    leave_out: Annotated[
        list[str] | None,
        typer.Option(metavar="METRIC", help="A metric of the round not to ask for."),
    ] = None,
) -> None:
    """Submit a job to the coordinator, and print its id.

    By default, a round needs more than half of its sites, and at least three if it has as many.
    """
    terms: dict[str, Any] = {"deadline": deadline, "wait": wait, "over_selection": over_selection}
    connection = Connection(member, say)
    print(connection.submit(job_file, quorum=quorum, leave_out=leave_out or (), **terms).id)


@app.command()
def view(
    member: MemberOption,
    port: Annotated[
        int, typer.Option(min=0, max=65535, help="The local port. The default is any free one.")
    ] = 0,
) -> None:
    """Show jobs and sites live in a browser.

    This prints an address to open on this machine, and serves it until you stop the command.
    """
    from covey.deploy.viewer import relay

    with contextlib.suppress(KeyboardInterrupt):
        linked(member, lambda link: relay(link, port, lambda address: print(address, flush=True)))


@app.command("list")
def list_jobs(member: MemberOption) -> None:
    """List your jobs. An admin sees everyone's."""
    statuses = linked(member, lambda link: link.ask("GET", "/jobs", JobList)).jobs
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
                "; ".join(map(str.strip, s.note.splitlines()[:2])),
            ]
            for s in statuses
        ),
    )


@app.command()
def watch(id: JobIdArgument, member: MemberOption) -> None:
    """Follow a job to its end. Stopping this does not stop the job."""
    status = follow(member, id, say, SHOWN)
    print(f"Finished at round {status.done}. Fetch it with: covey jobs download {id} --out DIR")


@app.command()
def cancel(id: JobIdArgument, member: MemberOption) -> None:
    """Stop a job. Its finished rounds are kept."""
    status = Connection(member, say).job(id).cancel()
    print(f"Job {id} is {status.state}, after {status.done} rounds.")


@app.command()
def resume(id: JobIdArgument, member: MemberOption) -> None:
    """Resume a job that failed or was cancelled."""
    status = Connection(member, say).job(id).resume()
    print(f"Job {id} goes on after round {status.done}.")


@app.command()
def download(
    id: JobIdArgument,
    member: MemberOption,
    out: Annotated[Path, typer.Option(help="A new folder.")],
) -> None:
    """Download a job's run folder, with the rounds finished so far."""
    status = submitting.download(member, id, out)
    print(f"The history, the model and the report are in {out}. The job is {status.state}.")


@app.command()
def sites(member: MemberOption) -> None:
    """List the sites that have connected, and their data sets."""
    known = linked(member, lambda link: link.ask("GET", "/sites", Sites)).sites
    print_table(
        ["site", "last seen", "certificate until", "covey", "jax", "data sets"],
        (
            [
                s.name,
                when(s.last_seen),
                when(s.expires) if s.expires else "-",
                s.versions.covey,
                s.versions.jax,
                ", ".join(s.data_sets),
            ]
            for s in sorted(known, key=lambda site: site.name)
        ),
    )


@app.command()
def audit(member: MemberOption) -> None:
    """Print the audit log as JSON lines. Only admins may."""
    from covey.federation import client

    async def show(link: "Link") -> None:
        async for entry in client.audit(link):
            print(json.dumps(msgspec.structs.asdict(entry)))

    linked(member, show)
