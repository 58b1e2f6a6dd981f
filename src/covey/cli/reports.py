"""`covey report`."""

from pathlib import Path
from typing import Annotated

import typer

from covey.wire import files


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    out: Annotated[
        Path | None, typer.Option(help="By default the run's report.html, or comparison.html here.")
    ] = None,
) -> None:
    """Write a run's page again, or one page that compares several runs."""
    from covey.report import REPORT, Shown, page_of
    from covey.runtime.folder import RunFolder

    folders = list(map(RunFolder, runs))
    names = [folder.path.name if len(runs) > 1 else "" for folder in folders]
    names = names if len(set(names)) == len(names) else list(map(str, runs))
    page = page_of(list(map(Shown.of, folders, names)))
    out = out or (Path("comparison.html") if len(runs) > 1 else runs[0] / REPORT)
    with files.replacing(out) as file:
        file.write(page)
    print(f"Wrote {out}")
