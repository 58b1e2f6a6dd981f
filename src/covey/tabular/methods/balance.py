"""Weighted means and shares in each group, which show how well weights balance the groups."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from covey.errors import first_of
from covey.tabular.expressions import Numbers
from covey.tabular.findings import OTHER, Described, Description
from covey.tabular.methods.cases import Cases
from covey.tabular.methods.columns import Counted
from covey.tabular.methods.groups import Groups
from covey.tabular.methods.weighting import are_uneven, refuse_uneven, relative
from covey.tabular.sums import Steps, known, summed, together


def weighted(
    cases: Cases,
    groups: Groups,
    weights: Numbers,
    columns: Mapping[str, Counted],
    found: Description,
) -> Steps[None]:
    """Fill in `found` for each column of which nothing is suppressed."""
    pool, size = cases.pool, len(groups.names)
    weights = yield from relative(cases, weights)
    yield from refuse_uneven(cases, weights, [groups.cells])
    sums, squares = yield from _sums(groups.places, size, weights, weights**2)
    found.effective = (sums**2 / squares).tolist()
    steps = (
        known(None)
        if each.withheld or each.table.hidden.any()
        else _column(cases, groups, weights, each)
        for each in columns.values()
    )
    results = dict(zip(columns, (yield from together(*steps)), strict=True))
    found.weighted = {name: each for name, each in results.items() if each}
    if gaps := [f"`{name}`" for name, each in results.items() if not each]:
        pool.notes.append(
            f"with weights, {first_of(gaps)} would tell of {pool.few}, and is suppressed"
        )


def _column(
    cases: Cases, groups: Groups, weights: Numbers, column: Counted
) -> Steps[list[Described] | None]:
    size, places = len(groups.names), groups.places
    if cases.rows.selection.kinds[column.name].kind == "category":
        width = column.table.size
        cells = places * width + column.table.labels[cases.rows.kept] - 1
        if (
            yield from are_uneven(
                cases, weights, replace(groups.cells, cells=cells, size=size * width)
            )
        ):
            return None
        (sums,) = yield from _sums(cells, size * width, weights)
        filled = sums.reshape(size, width)[:, :-1]
        shares = filled / filled.sum(1, keepdims=True).clip(1e-300)
        return [
            Described(levels=dict(zip([*column.categories, OTHER], x, strict=True)))
            for x in shares.tolist()
        ]
    centre, unit = column.mean or 0.0, math.sqrt(column.variance or 1)
    values = (cases.rows.numbers(column.name) - centre) / unit
    weights, values = weights * ~np.isnan(values), np.nan_to_num(values)
    if (yield from are_uneven(cases, weights, groups.cells)):
        return None
    powers = yield from _sums(
        places, size, weights, weights**2, weights * values, weights * values**2
    )
    found = []
    for total, squares, first, second in zip(*(each.tolist() for each in powers), strict=True):
        found.append(each := Described())
        if total:
            each.mean = centre + unit * first / total
        if total**2 > squares * (1 + 1e-9):
            each.variance = (
                unit**2 * max(second - first**2 / total, 0) * total / (total**2 - squares)
            )
    return found


def _sums(cells: Any, size: int, *values: Numbers) -> Steps[list[Numbers]]:
    return summed(*(np.bincount(cells, each, size) * 1.0 for each in values))
