"""The command that reports on a run, or compares several."""

from pathlib import Path
from typing import Annotated

import typer

import covey as cv
from covey.wire import files


def report(
    runs: Annotated[
        list[Path], typer.Argument(metavar="RUN", help="Run folders, or folders that hold some.")
    ],
    out: Annotated[
        Path | None, typer.Option(help="By default the run's report.html, or comparison.html here.")
    ] = None,
    mean: Annotated[
        bool, typer.Option("--mean", help="Average the runs that differ only in their seed.")
    ] = False,
    score: Annotated[
        str | None, typer.Option(help="The score that --target is for, such as test_accuracy.")
    ] = None,
    target: Annotated[
        float | None,
        typer.Option(
            help="Count rounds and bytes up to this. By default, the best that all reach."
        ),
    ] = None,
) -> None:
    """Write a run's HTML report, or compare several runs."""
    from covey.report import RunReport, comparisons, pages
    from covey.runs.folder import RunFolder

    out = out and comparisons.checked_page(out)
    first, *others = {path for each in runs for path in comparisons.folders_in(each, [])}
    if others or score or target is not None:
        comparison = cv.compare(runs, mean=mean, score=score, target=target)
        print(comparison)
        comparison.save(out := out or Path("comparison.html"))
    else:
        page = pages.page_of(RunReport.of(RunFolder(first)))
        with files.replacing(out := out or first / pages.REPORT) as file:
            file.write(page)
    print(f"Wrote {out}")
