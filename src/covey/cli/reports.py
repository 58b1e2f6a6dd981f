"""The command that reports on a run, or compares several."""

import os
from pathlib import Path
from typing import Annotated

import typer

from covey.cli.common import print_table
from covey.errors import CoveyError
from covey.federation.records import printable
from covey.wire import files

_MOST_METRICS = 4  # in the terminal. The page has all.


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
) -> None:
    """Write a run's HTML report, or compare several runs."""
    from covey.report import comparison_page, comparisons, pages
    from covey.report.runs import RunReport
    from covey.runs.folder import RunFolder

    if out and out.suffix.lower() not in ("", ".html", ".htm"):
        raise CoveyError(f"a report is a web page, so {out} must end in .html")
    paths = list(dict.fromkeys(path.resolve() for each in runs for path in _runs_in(each)))
    if len(paths) == 1:
        page, out = pages.page_of(RunReport.of(RunFolder(paths[0]))), out or paths[0] / pages.REPORT
    else:
        root = os.path.commonpath([path.parent for path in paths])
        shown = [RunReport.of(RunFolder(path), str(path.relative_to(root))) for path in paths]
        entries = (comparisons.over_seeds if mean else comparisons.each_alone)(shown)
        page, out = comparison_page.comparison_of(entries), out or Path("comparison.html")
        metrics = comparison_page.metrics_of(entries)[:_MOST_METRICS]
        rows = ([e.name, e.facts["seed"], *map(e.last, metrics)] for e in entries)
        print_table(["run", "seeds" if mean else "seed", *metrics], rows)
        for caution in comparisons.cautions(entries):
            print(f"note: {printable(caution)}")
    with files.replacing(out) as file:
        file.write(page)
    print(f"Wrote {out}")


def _runs_in(folder: Path) -> list[Path]:
    from covey.runs.folder import CHECKPOINT, SETTINGS

    found = [] if (folder / SETTINGS).exists() else sorted(p.parent for p in folder.rglob(SETTINGS))
    begun = [path for path in found if (path / CHECKPOINT).exists()]
    for path in sorted({*found} - {*begun}):
        print(f"note: {path} holds no finished round, and is left out")
    return begun or [folder]
