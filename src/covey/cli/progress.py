"""Showing a run as it goes: a live bar on a terminal, and a line a round anywhere else."""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from covey.cli.common import say
from covey.cli.submitting import Callbacks

RoundRecord = dict[str, Any]


@contextmanager
def show_progress(rounds: int) -> Iterator[Callable[[RoundRecord], None]]:
    """Gives the function to call with each round's line of the history."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        if not sys.stdout.isatty():
            yield lambda r: print(f"round {r['round']}/{rounds}  {summary(r)}", flush=True)
            return
        text = TextColumn("{task.description}", markup=False)
        with Progress(BarColumn(12), MofNCompleteColumn(), TimeRemainingColumn(True), text) as bar:
            task = bar.add_task("compiling", total=rounds)
            yield lambda r: bar.update(task, completed=r["round"], description=summary(r))


def summary(record: RoundRecord) -> str:
    from covey.runtime.records import metrics_in

    parts = [f"{name} {x:.4g}" for name, x in metrics_in(record).items() if "_alone_" not in name]
    if record["left_out"]:
        parts.append(f"{record['left_out']} left out")
    if "masked" in record:
        parts.append("masked" if record["masked"] else "summed without masks")
    if isinstance(record.get("privacy"), str):
        parts.append("seeded noise, which protects nobody")
    if "skipped" in record:
        parts.append("skipped")
    return "  ".join(parts)


ON_TERMINAL = Callbacks(say, show_progress)
