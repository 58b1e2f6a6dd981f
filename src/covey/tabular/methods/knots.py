"""Placing a spline's knots at the pooled quantiles, and checking the rows between them."""

import itertools

import numpy as np
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.tabular.audit import Partition
from covey.tabular.formulas.terms import Formula, Variable
from covey.tabular.methods.cases import Cases
from covey.tabular.methods.quantiles import at_ranks, quantiles
from covey.tabular.methods.term_counts import Discrete, table_of
from covey.tabular.sums import Steps, together


def with_knots(cases: Cases, formula: Formula) -> Steps[Formula]:
    """Place each spline's knots, and check the rows between them. This follows `settle`."""
    if not any(each.spline for each in formula.variables):
        return formula
    pool = cases.pool
    variables = yield from together(*(_knotted(cases, each) for each in formula.variables))
    if pool.has_rules:
        tables = [between_knots(cases, each) for each in variables if each.spline]
        yield from pool.check([cases.set, *tables])
        if rare := [table.name for table in tables if table.rare.any()]:
            raise CoveyError(
                f"the model is refused, since it would tell of {pool.few} in {rare[0]}. Use "
                "fewer knots, or move them."
            )
        yield from pool.settle()
    return replace(formula, variables=variables)


def _knotted(cases: Cases, variable: Variable) -> Steps[Variable]:
    if not (spline := variable.spline):
        return variable
    pool, rows, count, name = cases.pool, cases.rows, cases.count, variable.column or ""
    shares = [] if spline.knots is not None else np.linspace(0, 1, spline.inner + 2)[1:-1].tolist()
    inset = max(pool.least - 1, 0)
    ranks = [] if spline.ends else [inset, count - 1 - inset]
    if (shares or ranks) and pool.has_rules and not pool.is_pooled:
        raise CoveyError(
            f"`{variable.label}` needs quantiles. Give its `knots`, `lower_bound` and "
            f"`upper_bound`{pool.or_mask}."
        )
    found, ends = yield from together(
        quantiles(rows, name, count, shares, pool.least), at_ranks(rows, name, count, ranks)
    )
    knots, (low, high) = spline.knots or found, spline.ends or ends
    if None in knots or not all(a < b for a, b in itertools.pairwise([low, *knots, high])):
        raise CoveyError(
            f"the knots of `{variable.label}` must differ, and lie well inside its values. Lower "
            "`df`, or give other `knots`."
        )
    if ranks and inset:
        pool.notes.append(
            f"`{variable.label}` has the bounds {low:g} and {high:g}, with {pool.least} rows at or "
            "beyond each, since extremes are never shown. `lower_bound` and `upper_bound` set them."
        )
    return replace(
        variable, spline=replace(spline, knots=knots, ends=(low, high), inner=len(knots))
    )


def between_knots(cases: Cases, variable: Variable) -> Partition:
    assert variable.spline
    knots, sources = variable.spline.knots or [], cases.rows.selection.sources([variable.name])
    cells = np.searchsorted(knots, cases.values(variable))
    return table_of(cases, [Discrete(f"`{variable.label}`", sources, cells, len(knots) + 1)])
