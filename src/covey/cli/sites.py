"""The commands for a site's owner."""

import getpass
import sqlite3
import textwrap
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.common import print_table, run_service, when
from covey.errors import CoveyError
from covey.federation.messages import UNDECIDED, Cause, Report
from covey.federation.records import printable
from covey.site.history import History
from covey.site.record import HEADING, in_csv
from covey.site.settings import read_settings
from covey.wire.files import replacing

SiteFile = Annotated[Path, typer.Argument(metavar="SITE", help="The site.toml, or its folder.")]
JobHash = Annotated[str, typer.Argument(metavar="JOB", help="The job's id, or its whole hash.")]
By = Annotated[str | None, typer.Option(help="Your name, for the record. Your login if unset.")]
Reason = Annotated[str, typer.Option(help="Why, for the record.")]


def site(file: SiteFile) -> None:
    """Run a site.

    It connects out to the coordinator, and runs the jobs that its owner allows.
    """
    from covey.site.service import run_site

    run_service(run_site(read_settings(file)))


def console(
    file: SiteFile,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8480,
) -> None:
    """Serve the owner's page on this machine, and print its secret address.

    The page shows what waits for a decision, the data sets and the record of releases.
    """
    from covey.site.console import serve

    run_service(serve(read_settings(file), port, lambda address: print(address, flush=True)))


def preflight(
    file: SiteFile,
    study: Annotated[
        Path | None, typer.Option(help="A study's TOML file, to check this site's columns against.")
    ] = None,
) -> None:
    """Check a site's certificate, network, clock, versions, sandbox and data.

    It also checks the site's columns against each study that is on offer.
    """
    from covey.deploy.questions import proposal_in
    from covey.site.preflight import preflight

    all_passed = True
    for name, passed, found in preflight(
        read_settings(file), [proposal_in(study)] if study else []
    ):
        print(f"{'ok' if passed else 'FAILED':7}{name:13}{found}", flush=True)
        all_passed &= passed
    raise typer.Exit(not all_passed)


def review(file: SiteFile) -> None:
    """Show the jobs offered to a site, and what each would send."""
    from covey.site.forecast import forecast

    settings = read_settings(file)
    with closing(History(settings.state)) as history:
        if not (jobs := history.open_jobs()):
            print("No job is offered now. Jobs arrive while `covey site` runs.")
        for job in jobs or history.last_refused():
            over = ", has ended. Its submitter can resume it." * job["is_over"]
            title, submitter = printable(job["title"]), printable(job["submitter"])
            print(f"Job {job['id']}, {title!r}, from {submitter}{over}")
            now = (
                printable(x.text, 2000) for x in forecast(job, settings, history) if not x.is_detail
            )
            lines = [job["words"], *now, f"Its hash is {job['hash']}.", _verdict(job, file)]
            print(textwrap.indent("\n".join(filter(None, lines)).rstrip(), "  "), end="\n\n")


def approve(file: SiteFile, job: JobHash, by: By = None, reason: Reason = "") -> None:
    """Approve a job or a study at a site. The site's policy still applies."""
    with closing(History(read_settings(file).state)) as history:
        print(f"Approved {(hash := history.decide(job, True, by or getpass.getuser(), reason))}.")
        found = history.job(hash)
    if found and found["stance"] not in (None, Cause.DONE, *UNDECIDED, Cause.DECLINED):
        print(f"That does not override the policy. {_verdict(found, file)}")
    elif found and found["is_over"]:
        print("The job has ended, and runs again only if its submitter resumes it.")


def decline(file: SiteFile, job: JobHash, by: By = None, reason: Reason = "") -> None:
    """Keep a site out of a job or a study, until you approve it."""
    with closing(History(read_settings(file).state)) as history:
        print(f"Declined {history.decide(job, False, by or getpass.getuser(), reason)}.")


def history(
    file: SiteFile,
    last: Annotated[
        int, typer.Option(min=1, max=10**9, help="How many recent tasks and jobs to show.")
    ] = 20,
) -> None:
    """Show a site's recent tasks and questions.

    This lists what each task sent, what each question about a table asked, the privacy budget spent
    so far, and why the last failure happened.
    """
    from covey.site.forecast import question_of
    from covey.site.history import balance

    settings = read_settings(file)
    with closing(History(settings.state)) as record:
        tasks, jobs = record.tasks(last), record.last_jobs(last)
        for name, data_set in settings.data.items():
            if budget := data_set.budget:
                print(balance(record, name, budget), end="\n\n")
    rows, asked = [], {job["id"]: found for job in jobs if (found := question_of(job))}
    for task in tasks:
        outcome = "running" if task["cause"] is None else Report(Cause(task["cause"]))
        sent = (
            f"{task['bytes']:,} bytes" + ", unconfirmed" * (not task["delivered"])
            if task["cause"] == Cause.DONE
            else "-"
        )
        purpose = asked[task["job"]].method.name if task["job"] in asked else task["purpose"]
        where = task["job"], task["round"], f"{purpose} {task['exchange'] + 1}"
        read = task["data_set"] or "-", "-" if task["rows"] is None else task["rows"]
        rows.append([when(task["started"]), *where, *read, sent, outcome])
    print_table(["started", "job", "round", "exchange", "data", "rows", "sent", "outcome"], rows)
    for job in (job for job in jobs if job["id"] in asked):
        print(f"\n{when(job['started'])}, in job {job['id']}, {printable(job['submitter'])} asked:")
        print(textwrap.indent(printable(str(asked[job["id"]]), 100_000), "  "))
    if failed := [task for task in tasks if task["detail"]]:
        print(f"\nLast failure, in round {failed[-1]['round']}:\n{_indented(failed[-1]['detail'])}")


def releases(
    file: SiteFile,
    search: Annotated[str, typer.Option(help="Only the entries that have all these words.")] = "",
    csv: Annotated[Path | None, typer.Option(help="Write them to this file.")] = None,
) -> None:
    """Show a site's record of releases and decisions, and check that it is whole.

    It fails if an entry was changed or removed.
    """
    with closing(History(read_settings(file).state)) as history:
        entries, faults = history.record.entries(search), history.record.faults()
    if csv:
        with replacing(csv) as target:
            target.write(in_csv(entries))
        print(f"Wrote {len(entries):,} entries to {csv}.")
    for entry in entries * (not csv):
        cells = dict(zip(HEADING, entry.cells, strict=True))
        print(cells.pop("time"), cells.pop("event"), cells.pop("job"))
        print(*(f"  {name}: {printable(x, 10_000)}\n" for name, x in cells.items() if x), sep="")
    if faults:
        raise CoveyError("the record is not whole.\n  " + "\n  ".join(map(printable, faults[:20])))
    print("The record is whole.")


def _verdict(job: sqlite3.Row, file: Path) -> str:
    match job["stance"]:
        case None:
            return "The site is still checking it."
        case Cause.DONE:
            return "It is approved, and within the policy."
        case Cause.NOT_APPROVED:
            return f"It is within the policy. To let it run: covey approve {file} {job['id']}"
        case Cause.OUTSIDE | Cause.OVERLAP:
            why = f"No standing approval covers it:\n{_indented(job['detail'])}"
            return f"{why}\nTo let it run all the same: covey approve {file} {job['id']}"
        case cause:
            return f"The site refuses it ({Report(Cause(cause))}).\n{_indented(job['detail'])}"


def _indented(text: str) -> str:
    return "\n".join(f"  | {printable(line, 2000)}" for line in text.splitlines())
