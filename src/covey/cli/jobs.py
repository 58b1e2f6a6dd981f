"""`covey jobs`: the commands by which people use a running coordinator."""

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from covey.cli.common import (
    ON_TERMINAL,
    Deadline,
    JobFile,
    MemberOption,
    OverSelection,
    Quorum,
    Wait,
    note,
    print_table,
    when,
)
from covey.deploy.job_files import is_toml, load_job, load_table
from covey.deploy.submitting import Submitter, follow, linked
from covey.errors import CoveyError
from covey.federation.messages import JobList, JobState, JobStatus, Sites

if TYPE_CHECKING:
    from covey.federation.link import Link

app = typer.Typer(help="Run jobs across a federation's sites.", no_args_is_help=True)

JobIdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="The job's id.", callback=lambda id: id.lower()[:16])
]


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
    options = {"deadline": deadline, "wait": wait, "over_selection": over_selection}
    if not is_toml(job_file):
        print(
            Submitter(member, quorum, options, ON_TERMINAL).submit(
                load_job(job_file), leave_out or ()
            )
        )
        return
    from covey.deploy.questions import AtSites

    spec = (table := load_table(job_file, False, note)).spec
    if set(leave_out or ()) - {"by_client"}:
        raise CoveyError(
            "a job on a table can leave out only by_client. For no scores, set held_out = 0."
        )
    if leave_out:
        spec = msgspec.structs.replace(
            spec, train=msgspec.structs.replace(spec.train, by_client=False)
        )
    print(AtSites(member, quorum, options, ON_TERMINAL).submit(table, table.train(spec)))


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
    status = linked(member, lambda link: follow(link, id, ON_TERMINAL))
    print(f"Finished at round {status.done}. Fetch it with: covey jobs download {id} --out DIR")


@app.command()
def cancel(id: JobIdArgument, member: MemberOption) -> None:
    """Stop a job. Its finished rounds are kept."""
    status = linked(member, lambda link: link.ask("POST", f"/jobs/{id}/cancel", JobStatus))
    if status.state is JobState.RUNNING:
        raise CoveyError(
            f"job {id} is cancelled, but its own code still runs at the coordinator. If that does "
            "not end, the coordinator's owner must start it again."
        )
    print(f"Job {id} is {status.state}, after {status.done} rounds.")


@app.command()
def resume(id: JobIdArgument, member: MemberOption) -> None:
    """Resume a job that failed or was cancelled."""
    status = linked(member, lambda link: link.ask("POST", f"/jobs/{id}/resume", JobStatus))
    print(f"Job {id} goes on after round {status.done}.")


@app.command()
def download(
    id: JobIdArgument,
    member: MemberOption,
    out: Annotated[Path, typer.Option(help="A new folder.")],
) -> None:
    """Download a job's run folder, with the rounds finished so far."""
    from covey.federation import client
    from covey.report import write_report
    from covey.runs.folder import RunFolder

    status = linked(member, lambda link: client.download(link, id, out))
    write_report(RunFolder(out))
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
