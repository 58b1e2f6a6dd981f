"""The `covey` command. Commands import what they need when they run, so `--help` is quick."""

import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import covey as cv
from covey.cli import coordinator, federation, sites
from covey.cli.common import Deadline, OverSelection, Quorum, Wait
from covey.cli.jobs import JobFile, load_job
from covey.cli.progress import show_progress, summary

app = typer.Typer(
    help="Federated learning and analytics.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command()
def simulate(
    job_file: JobFile,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. The same one resumes.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Threads. One a core if unset.")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write events.")] = False,
    masking: Annotated[
        bool, typer.Option("--masking", help="Run secure sums through the real protocol.")
    ] = False,
) -> None:
    """Run a job on this machine."""
    with _resumable(out):
        job = load_job(job_file)
        with show_progress(job.rounds) as on_round:
            run = cv.simulate(
                job,
                out,
                workers=workers,
                on_round=on_round,
                tensorboard=tensorboard,
                masking=masking,
            )
    _report(run, job, out)


@app.command()
def explain(job_file: JobFile) -> None:
    """Say what runs where in a round, and what leaves a client."""
    print(cv.explain(load_job(job_file)))


@app.command()
def rehearse(
    job_file: JobFile,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. The same one resumes.")
    ] = None,
    quorum: Quorum = 1,
    over_selection: OverSelection = 1.0,
    deadline: Deadline = 600,
    wait: Wait = 600,
) -> None:
    """Run a job through a real coordinator and a real site for each client, on this machine."""
    from covey.cli import rehearsal
    from covey.runtime.submission import terms_for

    job = load_job(job_file)
    job.clients.at_hand()
    terms = terms_for(job, quorum, over_selection=over_selection, deadline=deadline, wait=wait)
    with _resumable(out), tempfile.TemporaryDirectory() as scratch:
        folder = out or Path(scratch)
        try:
            rehearsal.rehearse(job, job_file, terms, folder)
        except cv.CoveyError as error:
            if not out or (out / "rehearsal").exists():
                where = out / "rehearsal" if out else "the folder that --out names"
                error.add_note(f"Each site's log, with any traceback, is in {where}.")
            raise
        _report(cv.open_run(folder), job, out)


for command in (
    federation.enrol,
    sites.preflight,
    sites.site,
    sites.review,
    sites.approve,
    sites.decline,
    sites.history,
):
    app.command(rich_help_panel="At a site")(command)
app.command(rich_help_panel="For a federation")(coordinator.server)
app.add_typer(federation.app, name="federation", rich_help_panel="For a federation")
app.add_typer(coordinator.app, name="jobs", rich_help_panel="For a federation")


@contextmanager
def _resumable(out: Path | None) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        advice = "Run the same command to go on." if out else "With --out, a run can be resumed."
        print(f"\nStopped. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None


def _report(run: "cv.Run", job: "cv.Job", out: Path | None) -> None:
    if all("skipped" in record for record in run.history):
        raise cv.CoveyError("every round was skipped, so nothing was learned")
    where = f" The history and the model are in {out}" if out else ""
    early = ""
    if (done := len(run.history)) < job.rounds:
        is_spent = job.guarantee and not job.guarantee.allows(done + 1)
        early = " with the privacy budget spent" if is_spent else " with no better loss in sight"
    print(f"Finished{early} at round {done}: {summary(run.history[-1])}.{where}")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up, as after Ctrl-C
    try:
        app()
    except cv.CoveyError as error:
        sys.exit("\n  ".join([f"error: {error}", *getattr(error, "__notes__", [])]))
