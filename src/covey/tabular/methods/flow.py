"""Counting the rows that an analysis leaves out, for a paper's flow of rows."""

import numpy as np

from covey.errors import first_of
from covey.tabular.audit import Partition
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import columns_in, evaluated, written
from covey.tabular.findings import Flow
from covey.tabular.formulas.terms import plain_name
from covey.tabular.methods.cases import Cases, has_value_in
from covey.tabular.sums import Steps

FLOW = "how many rows each filter and each missing value leaves out"  # for a review


def flow_of(cases: Cases) -> Steps[Flow]:
    """`settle` must follow.

    These counts are tables, so they are suppressed where they would clash with other results. If a
    filter leaves out a few rows, the count of all is not given, so that the other steps can be.
    """
    pool, rows = cases.pool, cases.rows
    filters = list(dict.fromkeys(rows.selection.where))
    has = [evaluated(condition, rows.cells) == 1 for condition in filters]
    has += [has_value_in(rows, name, cases.weight) for name in cases.needed]
    causes = np.full(len(rows.cells), len(has) + 1, np.min_scalar_type(len(has) + 1))
    for place in reversed(range(len(has))):
        causes[~has[place]] = place + 1
    own = np.bincount(causes, minlength=len(has) + 1)[1 : 1 + len(filters) * pool.has_rules]
    slight = np.flatnonzero((yield from pool.judged(own, lambda n: is_small(n, pool.least))))
    causes[np.isin(causes, slight + 1)] = 0
    # Like every set of rows, they have the column "", by which an audit relates such sets.
    sources = {"", *(name for condition in filters for name in columns_in(condition))}
    whole = Partition("table", "the count of all rows", [""], (causes > 0).view(np.uint8))
    table = Partition("table", "the flow of rows", sources, causes, len(has) + 1)
    yield from pool.check([whole, table])
    may_have = table.rare | (table.counts > 0) | (table.hidden & (not pool.is_pooled))
    counts = [count if may else 0 for count, may in zip(table.shown(), may_have, strict=True)]
    flow = Flow(
        cases.sites, cases.count, None if len(slight) else whole.shown()[0], least=pool.least
    )
    flow.filtered = {written(x): None if i in slight else counts[i] for i, x in enumerate(filters)}
    parts = []
    for place, name in enumerate(cases.needed, len(filters)):
        if (count := counts[place]) != 0:
            cause = plain_name(name) + " (or one of 0)" * (name == cases.weight)
            cause += " (or none that is finite)" * rows.selection.is_calculated(name)
            flow.missing[plain_name(name)] = count
            size = "some rows" if count is None else f"{count:,} row{'s' * (count > 1)}"
            parts.append(f"{pool.few if table.rare[place] else size} with no {cause}")
    if parts:
        pool.notes.append(f"left out {first_of(parts)}")
    return flow
