"""`cv.compare`: runs side by side."""

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from covey.errors import mistake, number_in
from covey.plotting import shown_figure
from covey.report import comparison_page, figures
from covey.report.comparison_page import Overview
from covey.report.comparison_tables import bytes_so_far, checked_score, target_of
from covey.report.pages import in_order
from covey.report.run_groups import RunGroup, each_alone, over_seeds
from covey.report.runs import RunReport, titled
from covey.runs.folder import CHECKPOINT, SETTINGS, RunFolder
from covey.runs.run import Run
from covey.wire import files

if TYPE_CHECKING:  # since they take long to import
    import pandas as pd
    from matplotlib.figure import Figure

Source = str | os.PathLike[str] | Run


def compare(
    runs: Source | Iterable[Source] | Mapping[Any, Source | Iterable[Source]],
    *,
    mean: bool = False,
    score: str | None = None,
    target: float | None = None,
) -> "Comparison":
    """Puts runs side by side: what differs between them, their scores, and what those cost.

    Args:
        runs: Run folders, folders that hold some, or `cv.Run` objects, saved or not. A dict gives
            them names, and under each name it may have several.
        mean: Whether runs that differ only in their seed become one line, with the mean and the
            standard deviation.
        score: The score that `target` is for, and that `plot` draws. The default is the first that
            all runs have, of test, validation and training scores, such as `"test_accuracy"`. If a
            name does not tell whether higher is better, begin it with `max:` or `min:`.
        target: The value of `score` up to which rounds and bytes are counted. The default is the
            best value that every run reaches, to three digits, apart from runs that never improve.

    Returns:
        A `cv.Comparison`.

    Examples:
        >>> import optax
        >>> x = np.ones(4, "float32")
        >>> clients = cv.data.iid((x, 2 * x), clients=2)
        >>> model = cv.models.from_jax(0.0, lambda w, x: w * x, lambda out, y: (out - y) ** 2)
        >>> algorithms = [cv.algorithms.fedavg(model, optax.sgd(rate)) for rate in (0.1, 0.25)]
        >>> runs = [cv.simulate(cv.Job(algorithm, clients, rounds=5)) for algorithm in algorithms]
        >>> cv.compare(runs, target=1.0).table["rounds_to_target"].to_dict()
        {'sgd(learning_rate=0.1)': 5.0, 'sgd(learning_rate=0.25)': 2.0}
    """
    value = None if target is None else number_in("target", target, -1e300, 1e300)
    notes: list[str] = []
    if isinstance(runs, Mapping):
        entries = [x for n, each in runs.items() for x in _under(str(n), each, mean, notes)]
        entries = [replace(entry, color=at, dashed=False) for at, entry in enumerate(entries)]
    else:
        entries = _entries(runs, mean, notes)
    if not entries:
        raise mistake("there are no runs to compare")
    every = [run for entry in entries for run in entry.runs]
    metrics = in_order([name for run in every for name in run.metrics])
    return Comparison(Overview(entries, metrics, target_of(every, metrics, score, value), notes))


class Comparison:
    """What `cv.compare` returns. Printed, or in a notebook, it shows what differs and a summary.

    Only covey creates these, so use the class for annotations and `isinstance`.

    Examples:
        >>> counting = cv.Algorithm(lambda n, rows: (n + 1, {"n": n + 1}), 0)
        >>> jobs = {n: cv.Job(counting, cv.data.iid([1, 2], 2), rounds=n) for n in (2, 3)}
        >>> comparison = cv.compare({f"{n} rounds": cv.simulate(job) for n, job in jobs.items()})
        >>> comparison.differences["rounds"].tolist(), comparison.table["n"].tolist()
        (['2', '3'], [2.0, 3.0])
    """

    def __init__(self, overview: Overview) -> None:
        self._overview = overview

    @property
    def table(self) -> "pd.DataFrame":
        """A data frame of numbers, with a row for each run or each mean over seeds.

        | column | holds |
        | --- | --- |
        | `test_accuracy`, and each other metric | Its value in the last round. |
        | `best_round`, `best_test_accuracy`, ... | The best validation round, and its scores. |
        | `rounds_to_target`, `bytes_to_target` | What it took to reach the target, or NaN. |
        | `rounds`, `bytes_up`, `bytes_down`, `seconds`, `left_out` | The whole run's totals. |
        | `seeds`, `test_accuracy_std`, ... | For means, their runs and standard deviations. |
        """
        overview = self._overview
        found: dict[str, Any] = {}
        for column in (each for part in overview.parts.values() for each in part):
            means, spreads = zip(*map(column.numbers, overview.entries), strict=True)
            found.setdefault(column.name, means)
            if overview.has_means and column.has_spread:
                found.setdefault(f"{column.name}_std", spreads)
        if overview.has_means:
            found.setdefault("seeds", [len(entry.runs) for entry in overview.entries])
        return self._frame(found)

    @property
    def differences(self) -> "pd.DataFrame":
        """A data frame of the settings that differ, as texts, with the same rows as `table`.

        A column such as `code differs` has a letter for each variant that no setting explains.
        """
        return self._frame(self._overview.differences)

    def plot(self, score: str | None = None, by: Literal["round", "bytes"] = "round") -> "Figure":
        """Returns a figure of each run's curve. A mean has a band of one standard deviation.

        Args:
            score: The metric to draw. The default is the comparison's `score`.
            by: `"round"`, or `"bytes"` for all that has been sent so far in both directions.
        """
        overview = self._overview
        if by not in ("round", "bytes"):
            raise mistake(f'`by` is "round" or "bytes", not {by!r}')
        usual = overview.target.score if overview.target else next(iter(overview.metrics), None)
        score = checked_score(usual if score is None else score, overview.metrics)
        values_of = functools.partial(RunReport.values, metric=score)
        curves = [entry.series(values_of) for entry in overview.entries]
        sent = [x.series(bytes_so_far).values for x in overview.entries] if by == "bytes" else None
        return shown_figure(lambda x: figures.draw_runs(x, curves, titled(score), sent))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the comparison as one web page, with all scores, curves and settings.

        Args:
            path: A file whose name ends in `.html`.
        """
        with files.replacing(checked_page(path)) as file:
            file.write(comparison_page.page_of(self._overview))

    def __repr__(self) -> str:
        return comparison_page.text_of(self._overview)

    def _repr_html_(self) -> str:
        return comparison_page.cell_of(self._overview)

    def _frame(self, columns: Mapping[str, Any]) -> "pd.DataFrame":
        import pandas as pd

        names = [entry.name for entry in self._overview.entries]
        return pd.DataFrame(dict(columns), pd.Index(names, name="run"))


def checked_page(path: str | os.PathLike[str]) -> Path:
    if Path(path).suffix.lower() not in ("", ".html", ".htm"):
        raise mistake(f"a report is a web page, so {path} must end in .html")
    return Path(path).expanduser()


def folders_in(folder: str | os.PathLike[str], notes: list[str]) -> list[Path]:
    """The folder if it is a run's, or else the runs in it. `notes` tell of those not yet begun."""
    root = RunFolder(folder).path.resolve()
    if not root.exists():
        raise mistake(f"{folder} does not exist")
    found = [] if (root / SETTINGS).exists() else sorted(p.parent for p in root.rglob(SETTINGS))
    begun = [path for path in found if (path / CHECKPOINT).exists()]
    notes += [f"{x} holds no finished round, and is left out" for x in found if x not in begun]
    return [path.resolve() for path in begun] or [root]


def _under(name: str, runs: Any, mean: bool, notes: list[str]) -> list[RunGroup]:
    entries = _entries(runs, mean, notes)
    return [replace(x, name=f"{name}: {x.name}" if len(entries) > 1 else name) for x in entries]


def _entries(runs: Any, mean: bool, notes: list[str]) -> list[RunGroup]:
    sources: dict[Any, Run | Path] = {}
    for each in runs if isinstance(runs, Iterable) and not isinstance(runs, str) else [runs]:
        if isinstance(each, Run):
            sources[id(each)] = each
        elif isinstance(each, str | os.PathLike):
            sources |= {path: path for path in folders_in(each, notes)}
        else:
            advice = "Give run folders, or what cv.simulate returned."
            raise mistake(f"cannot compare a {type(each).__name__}", advice)
    parents = [each.parent for each in sources.values() if isinstance(each, Path)]
    root = os.path.commonpath(parents) if parents else ""
    reports = [
        RunReport.of(RunFolder(each), str(each.relative_to(root)))
        if isinstance(each, Path)
        else RunReport.of_run(each, f"run {at}" * mean)
        for at, each in enumerate(sources.values(), 1)
    ]
    return over_seeds(reports) if mean else each_alone(reports)
