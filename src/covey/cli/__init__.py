"""The `covey` command. Commands import what they need when they run, so `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import covey as cv
from covey.cli.jobs import load_job
from covey.cli.progress import show_progress, summary

app = typer.Typer(
    help="Federated learning and analytics.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="A Python file that defines `job`.")]


@app.command()
def simulate(
    job_file: JobFile,
    out: Annotated[
        Path | None, typer.Option(help="The run's folder. The same one resumes.")
    ] = None,
    workers: Annotated[int | None, typer.Option(help="Threads. One a core if unset.")] = None,
    tensorboard: Annotated[bool, typer.Option("--tensorboard", help="Also write events.")] = False,
) -> None:
    """Run a job on this machine."""
    try:
        job = load_job(job_file)
        with show_progress(job.rounds) as on_round:
            run = cv.simulate(job, out, workers=workers, on_round=on_round, tensorboard=tensorboard)
    except KeyboardInterrupt:
        advice = "Run the same command to go on." if out else "With --out, a run can be resumed."
        print(f"\nStopped. {advice}", file=sys.stderr)
        raise typer.Exit(130) from None
    if all("skipped" in record for record in run.history):
        raise cv.CoveyError("every round was skipped, so nothing was learned")
    where = f" The history and the model are in {out}" if out else ""
    early = " with no better loss in sight" * (len(run.history) < job.rounds)
    print(f"Finished{early} at round {len(run.history)}: {summary(run.history[-1])}.{where}")


@app.command()
def explain(job_file: JobFile) -> None:
    """Say what runs where in a round, and what leaves a client."""
    print(cv.explain(load_job(job_file)))


def main() -> None:
    try:
        app()
    except cv.CoveyError as error:
        sys.exit("\n  ".join([f"error: {error}", *getattr(error, "__notes__", [])]))
