"""Telling a caller of each round: by a callback, and by a bar in a notebook or a terminal."""

import html
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from covey.errors import mistake, notebook
from covey.federation.records import printable

Callback = Callable[[dict[str, Any]], Any]
# Given the most rounds that a run may have, a context that yields the callback for each of them.
Progress = Callable[[int], AbstractContextManager[Callback]]

_STARTING = "starting"
_PAUSE = 0.25  # seconds between two drawings of a bar


def progress_of(
    on_round: Callback | None, progress: bool | None, may_stop: bool = True
) -> Progress:
    """Combines the arguments `on_round` and `progress`, which `cv.simulate` describes."""
    if on_round is not None and not callable(on_round):
        raise mistake(f"`on_round` must be one function, not a {type(on_round).__name__}")

    @contextmanager
    def following(rounds: int) -> Iterator[Callback]:
        def tell(record: dict[str, Any]) -> bool:
            show(record)
            return is_stop(on_round and on_round(record)) and may_stop

        with _display(progress, rounds) as show:
            yield tell

    return following


def is_stop(answer: Any) -> bool:
    """Whether a callback has asked to end the run. Other truthy results, as a logger's, do not."""
    return answer is True or answer is np.True_


UNSEEN = progress_of(None, False)


def _display(progress: bool | None, rounds: int) -> AbstractContextManager[Callback]:
    if progress is not False:
        if notebook():
            return _in_notebook(rounds)
        if sys.stdout and sys.stdout.isatty():
            return _on_terminal(rounds)

    def line(record: dict[str, Any]) -> None:
        if progress:
            print(f"round {record['round']}/{rounds}  {summary(record)}", flush=True)

    return nullcontext(line)


@contextmanager
def _in_notebook(rounds: int) -> Iterator[Callback]:
    """One output that is replaced as rounds end. It needs no widget, and is saved with the cell."""
    from IPython.display import display

    last, drawn = (0, ""), -_PAUSE

    def bar(done: int, total: int, text: str) -> dict[str, str]:
        words = f"round {done:,} of {total:,}: {text}" if done else text
        element = f'<progress value="{done}" max="{total}" aria-label="rounds"></progress>'
        return {"text/plain": words, "text/html": f"{element} {html.escape(words)}"}

    def show(record: dict[str, Any]) -> None:
        nonlocal last, drawn
        last = record["round"], summary(record)
        if time.monotonic() - drawn > _PAUSE:
            output.update(bar(last[0], rounds, last[1]), raw=True)
            drawn = time.monotonic()

    output = display(bar(0, rounds, _STARTING), raw=True, display_id=True)
    try:
        yield show
    finally:
        nothing = {"text/plain": "", "text/html": ""}
        output.update(bar(last[0], rounds, last[1]) if last[0] else nothing, raw=True)


@contextmanager
def _on_terminal(rounds: int) -> Iterator[Callback]:
    from rich import console, progress

    columns = progress.BarColumn(12), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    with progress.Progress(
        *columns,
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(soft_wrap=True),
        refresh_per_second=1 / _PAUSE,
        redirect_stderr=sys.stderr.isatty(),
    ) as bar:
        task = bar.add_task(_STARTING, total=rounds)
        try:
            yield lambda x: bar.update(task, completed=x["round"], description=summary(x))
        finally:
            bar.update(task, visible=bool(bar.tasks[0].completed))


def summary(record: dict[str, Any]) -> str:
    """A round's scores and troubles, in one line."""
    from covey.runs.history import metrics_in, rounded  # which imports JAX

    metrics = metrics_in(record).items()
    parts = [f"{name} {rounded(name, x)}" for name, x in metrics if "_alone_" not in name]
    if record["left_out"]:
        parts.append(f"{record['left_out']} left out")
    if "masked" in record:
        parts.append("masked" if record["masked"] else "summed without masks")
    if isinstance(record.get("privacy"), str):
        parts.append("seeded noise, which protects nobody")
    if "skipped" in record:
        parts.append("skipped")
    return printable("  ".join(parts), 10_000)
