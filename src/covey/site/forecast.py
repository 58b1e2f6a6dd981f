"""Forecasts for a site's owner of what a job would do with the site's budget and table.

Only the owner's commands and console compute them, never the site's process, so they are not sent
anywhere.
"""

import bisect
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.errors import CoveyError, first_of
from covey.site.history import DataRequest, History, balance, epsilon_after, repeated
from covey.site.mapping import source_of
from covey.site.orders import Release
from covey.site.questions import Asked
from covey.site.settings import DataSet, PrivacyBudget, SiteSettings
from covey.site.tables import file_of, own_cells
from covey.tabular.headers import NoHeader
from covey.tabular.methods.train import Train
from covey.tabular.preparation import classes_of
from covey.tabular.question import Proposal, Question, decoded
from covey.tabular.schema import Schema, in_order
from covey.tabular.selection import Selected, has_value

_MOST_TRIED = 200  # columns, each of which is read by itself to find those that fail
_HERE = "In this site's file, "


class Finding(NamedTuple):
    """A sentence on what a job would do here. One that is a detail is about a single column."""

    text: str
    fits: bool = True
    is_detail: bool = False


def forecast(job: sqlite3.Row, settings: SiteSettings, history: History) -> Iterator[Finding]:
    last, demands = history.last_released_in(job["id"]), demands_of(job)
    for name, data_set in settings.data.items():
        asked = [demand for demand in demands if demand.data_set == name]
        if asked and data_set.budget:
            left = asked[0].rounds - (last["round"] if last else 0)
            releases = [release for demand in asked for release in demand.releases]
            about = releases, asked[0].last_releases, left, data_set.budget
            yield from map(Finding, _of_budget(name, *about, history))
        for demand in asked:
            if demand.question and data_set.is_table:
                found = of_table(
                    asked_of(demand.question), data_set, demand.site, settings.policy.min_rows
                )
                yield from (
                    x._replace(text=_HERE * (not x.is_detail) + f"{x.text}.") for x in found
                )


def demands_of(job: sqlite3.Row) -> list[DataRequest]:
    return msgspec.json.decode(job["demands"], type=list[DataRequest])


def question_of(job: sqlite3.Row) -> Question | None:
    """What a job in the site's history asked about a table, if anything."""
    asked = next((asked_of(demand.question) for demand in demands_of(job) if demand.question), None)
    return asked if isinstance(asked, Question) else None


def asked_of(message: bytes) -> Question | Proposal:
    fields = msgspec.json.decode(message)
    return decoded(message, Question) if "method" in fields else decoded(message, Proposal)


def _of_budget(
    data_set: str,
    releases: list[Release],
    last: list[Release],
    left: int,
    budget: PrivacyBudget,
    history: History,
) -> Iterator[str]:
    yield f"{balance(history, data_set, budget)} No round may pass that."
    spent = history.spent(data_set)

    def passes(rounds: int) -> bool:
        more = repeated(releases, rounds) + last * (rounds == left)
        return epsilon_after([*spent, *more], budget) > budget.epsilon

    if left > 0 and passes(left):
        fitting = bisect.bisect(range(1, left), False, key=passes)
        yield f"Only {fitting:,} of the job's {left:,} further rounds fit, and they use it up."


def of_table(asked: Asked, data_set: DataSet, site: str, min_rows: int) -> Iterator[Finding]:
    """What a question or a study would read of this site's rows, and what does not fit it."""
    schema = asked.selection.schema
    try:
        with file_of(data_set) as path:
            try:
                cells = own_cells(data_set, path, schema, site)
            except CoveyError as error:
                faults = [*_faults(data_set, path, schema, site)] or [str(error)]
                yield from (Finding(_without(path, fault), False) for fault in faults)
                return
    except CoveyError as error:
        yield Finding(f"the job would fail: {error}", False)
        return
    yield from (Finding(text, False) for text in cells.misfits(schema))
    rows = Selected.of(cells, asked.selection)
    if len(cells) < min_rows:
        yield Finding(f"it would be refused: {len(cells):,} rows are under min_rows", False)
    if asked.selection.where:
        yield Finding(f"it chooses {len(rows):,} of the {len(cells):,} rows")
    else:
        which = f", which are this site's rows where {data_set.where}" * bool(data_set.where)
        yield Finding(f"it reads {len(rows):,} rows{which}")
    for name in schema.columns:
        source, filled = source_of(data_set, name), np.count_nonzero(cells.has(name) & rows.kept)
        own = f", which is `{source.name}` here," * (source.name != name) if source else ""
        yield Finding(
            f"`{name}`{own} has a value in {filled:,} of them{_spread(rows, name)}", is_detail=True
        )
    if isinstance(train := getattr(asked, "method", None), Train) and train.positive:
        labelled = rows.within(has_value(rows.everywhere(train.label)))
        count = np.count_nonzero(classes_of(labelled, train.label, train.positive, []))
        yield Finding(
            f"{count:,} of {len(labelled):,} labelled rows have a `{train.label}` among "
            f"{train.positive}"
        )


def _faults(data_set: DataSet, path: Path, schema: Schema, site: str) -> Iterator[str]:
    """Why each column that cannot be read cannot. A fault of the whole file is told once."""
    for number, columns in enumerate(
        [{}, *({n: c} for n, c in schema.columns.items())][:_MOST_TRIED]
    ):
        try:
            own_cells(data_set, path, replace(schema, columns=columns), site)
        except NoHeader:
            continue
        except CoveyError as error:
            yield f"the job would fail{''.join(f' on `{name}`' for name in columns)}: {error}"
            if not number:
                return


def _without(path: Path, fault: str) -> str:
    return fault.replace(f"{path}: ", "").rstrip(".")


def _spread(rows: Selected, name: str) -> str:
    """Enough of a column's values for its owner to see a wrong unit or code."""
    kind, kept = rows.selection.schema.columns[name].kind, rows.kept & rows.cells.has(name)
    if kind == "number" and kept.any():
        low, median, high = np.quantile(np.asarray(rows.cells.numbers[name])[kept], [0, 0.5, 1])
        return f", from {low:.4g} to {high:.4g}, with a median of {median:.4g}"
    if kind == "category" and kept.any():
        coded = rows.cells.categories[name].at(kept)
        counts = {x: n for x, n in zip(coded.texts, coded.counts(), strict=False) if n}
        return f", as {first_of([f'{x} ({counts[x]:,})' for x in in_order([*counts])], 8)}"
    return ""
