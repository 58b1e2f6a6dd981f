"""Forecasts for a site's owner of what a job would do with the site's budget and table.

Only `covey review` computes them, never the site's process, so they are not sent anywhere.
"""

import bisect
import sqlite3
from collections.abc import Iterator

import msgspec
import numpy as np

from covey.errors import CoveyError
from covey.site.history import DataRequest, History, balance, epsilon_after, repeated
from covey.site.orders import Release
from covey.site.settings import DataSet, PrivacyBudget, SiteSettings
from covey.site.tables import own_cells
from covey.tabular.methods.train import Train
from covey.tabular.preparation import classes_of
from covey.tabular.question import Proposal, Question, decoded
from covey.tabular.selection import Selected, has_value


def forecast(job: sqlite3.Row, settings: SiteSettings, history: History) -> Iterator[str]:
    last = history.last_released_in(job["id"])
    demands = msgspec.json.decode(job["demands"], type=list[DataRequest])
    for name, data_set in settings.data.items():
        asked = [demand for demand in demands if demand.data_set == name]
        if asked and data_set.budget:
            left = asked[0].rounds - (last["round"] if last else 0)
            releases = [release for demand in asked for release in demand.releases]
            yield from _of_budget(name, releases, left, data_set.budget, history)
        for demand in asked:
            if demand.question and data_set.is_table:
                notes = _of_table(demand.question, data_set, demand.site)
                yield from (f"In this site's file, {note}." for note in notes)


def question_of(job: sqlite3.Row) -> Question | None:
    """What a job in the site's history asked about a table, if anything."""
    demands = msgspec.json.decode(job["demands"], type=list[DataRequest])
    asked = next((_asked(demand.question) for demand in demands if demand.question), None)
    return asked if isinstance(asked, Question) else None


def _asked(message: bytes) -> Question | Proposal:
    fields = msgspec.json.decode(message)
    return decoded(message, Question) if "method" in fields else decoded(message, Proposal)


def _of_budget(
    data_set: str, releases: list[Release], left: int, budget: PrivacyBudget, history: History
) -> Iterator[str]:
    yield f"{balance(history, data_set, budget)} No round may pass that."
    spent = history.spent(data_set)

    def passes(rounds: int) -> bool:
        more = repeated(releases, rounds)
        return epsilon_after([*spent, *more], budget) > budget.epsilon

    if left > 0 and passes(left):
        fitting = bisect.bisect(range(1, left), False, key=passes)
        yield f"Only {fitting:,} of the job's {left:,} further rounds fit, and they use it up."


def _of_table(message: bytes, data_set: DataSet, site: str) -> Iterator[str]:
    asked = _asked(message)
    try:
        cells = own_cells(data_set, asked.selection.schema, site)
    except CoveyError as error:
        yield f"the job would fail: {str(error).rstrip('.')}"
        return
    yield from cells.misfits(asked.selection.schema)
    rows = Selected.of(cells, asked.selection)
    if asked.selection.where:
        yield f"it chooses {len(rows):,} of the {len(cells):,} rows"
    if isinstance(train := getattr(asked, "method", None), Train) and train.positive:
        labelled = rows.within(has_value(rows.everywhere(train.label)))
        count = np.count_nonzero(classes_of(labelled, train.label, train.positive, []))
        yield (
            f"{count:,} of {len(labelled):,} labelled rows have a `{train.label}` among "
            f"{train.positive}"
        )
