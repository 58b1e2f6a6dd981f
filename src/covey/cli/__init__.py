"""The `covey` command. Commands import what they need when they run, so `--help` is quick."""

import gc
import io
import signal
import sys
from typing import Annotated

import typer

import covey as cv
from covey.cli import federation, jobs, reports, running, sites, studies, tables

app = typer.Typer(
    help="Federated learning and analytics.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _version(is_asked: bool) -> None:
    if is_asked:
        print(f"covey {cv.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_version, is_eager=True, help="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


for each in (
    running.example,
    running.simulate,
    running.explain,
    running.rehearse,
    reports.report,
    tables.stats,
    tables.schema,
    tables.predict,
    tables.score,
    tables.export,
):
    app.command()(each)
app.add_typer(studies.app, name="study")
for command in (
    federation.enrol,
    sites.preflight,
    sites.site,
    sites.console,
    sites.review,
    sites.approve,
    sites.decline,
    sites.history,
    sites.releases,
):
    app.command(rich_help_panel="At a site")(command)
app.command(rich_help_panel="For a federation")(federation.server)
app.command(rich_help_panel="For a federation")(federation.backup)
app.add_typer(federation.app, name="federation", rich_help_panel="For a federation")
app.add_typer(jobs.app, name="jobs", rich_help_panel="For a federation")


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # to clean up, as after Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except cv.CoveyError as error:
        sys.exit("\n  ".join([f"error: {error}", *getattr(error, "__notes__", [])]))
    finally:
        gc.freeze()  # or Python would search JAX's many objects for cycles as it exits
