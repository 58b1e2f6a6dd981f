"""The `covey` command. Commands import what they need when they run, so `--help` is quick."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import covey as cv
from covey.cli.jobs import load_job
from covey.cli.progress import show_progress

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
    out: Annotated[Path | None, typer.Option(help="A folder for the history and model.")] = None,
    workers: Annotated[
        int | None, typer.Option(help="Threads. One for each core if unset.")
    ] = None,
) -> None:
    """Run a job on this machine."""
    job = load_job(job_file)
    with show_progress(job.rounds) as on_round:
        run = cv.simulate(job, out, workers=workers, on_round=on_round)
    if all("skipped" in record for record in run.history):
        raise cv.CoveyError("every round was skipped, so nothing was learned")
    if out:
        print(f"The history and the model are in {out}")


@app.command()
def explain(job_file: JobFile) -> None:
    """Say what runs where in a round, and what leaves a client."""
    print(cv.explain(load_job(job_file)))


def main() -> None:
    try:
        app()
    except cv.CoveyError as error:
        sys.exit(f"error: {error}")
