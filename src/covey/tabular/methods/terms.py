"""Counts first, for a formula: the rows behind each of its terms, and its splines' knots."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.audit import Partition
from covey.tabular.disclosure import is_small
from covey.tabular.formulas.terms import Formula, Propensity, Variable, Weights
from covey.tabular.methods.cases import BLOCK, MERGE, Cases
from covey.tabular.methods.quantiles import at_ranks, quantiles
from covey.tabular.sums import Steps, known, summed, together

_MOST_CELLS = 2**12  # of an interaction, and of all the flags that are compared


@dataclass(frozen=True)
class Discrete:
    """A variable with few values. `cells` has each row's place among its `size`."""

    name: str
    sources: set[str]
    cells: NDArray[Any]
    size: int


@dataclass(frozen=True)
class Outcome:
    """Which rows have an event. A level with none has no finite coefficient, and if the outcome
    `is_binary`, nor has one with only events.
    """

    has_event: NDArray[np.bool]
    is_binary: bool


@dataclass(frozen=True)
class Checked:
    """`may_cross` says that no two flags have a small count in common, as a covariance tells."""

    events: int | None
    may_cross: bool


def with_levels(cases: Cases, formula: Formula, may_lack: bool = False) -> Formula:
    variables = [cases.with_levels(each, may_lack) for each in formula.variables]
    for each in variables:
        if each.levels and len(each.levels) < 2:
            raise CoveyError(
                f"`{each.label}` is {each.shown_levels[0]} in all of these rows. Leave it out."
            )
    return replace(formula, variables=variables)


def check_terms(cases: Cases, formula: Formula, outcome: Outcome | None) -> Steps[Checked]:
    """Refuse a formula whose terms set a few rows apart, or that a level separates."""
    discrete = [_discrete(cases, each) for each in formula.variables]
    if outcome:
        sources = cases.rows.selection.sources([formula.outcome])
        classes: Discrete | None = Discrete(formula.outcome, sources, outcome.has_event * 1, 2)
    else:
        classes = _discrete(cases, Variable(formula.outcome, formula.outcome))
    terms = [[x for i in term if (x := discrete[i])] for term in formula.terms]
    crossed = [term for term in terms if len(term) > 1]
    # With no other term, the estimates and their errors give the outcome's counts in each cell.
    crossed += [[*term, classes] for term in terms if term and classes and all(discrete)]
    tables = [table_of(cases, term) for term in crossed] if cases.pool.has_rules else []
    own = table_of(cases, [classes]) if classes and outcome else None
    strata = [cases.with_levels(Variable(name, name), may_lack=True) for name in formula.strata]
    flags = [*filter(None, [*discrete, *(_discrete(cases, each) for each in strata)])]
    _, may_cross, _ = yield from together(
        cases.pool.check([cases.set, *tables, *filter(None, [own])]),
        _compared(cases, flags, classes) if cases.pool.has_rules else known(True),
        _refuse_empty_cells(cases, formula, outcome),
    )
    for table in tables:
        if table.hidden.any():
            raise CoveyError(
                f"the model is refused, since it would tell of {cases.pool.few} in {table.name}. "
                + MERGE
            )
    is_hidden = any(cases.columns[name].table.hidden.any() for name in formula.columns)
    return Checked(own.shown()[1] if own else None, may_cross and not is_hidden)


def check_weights(cases: Cases, weights: Weights) -> Steps[None]:
    """A propensity model's coefficients are the analyst's to choose, so check its terms too."""
    if not (isinstance(weights, Propensity) and cases.pool.has_rules):
        return
    formula = weights.formula
    discrete = [_discrete(cases, each) for each in formula.variables]
    treated = _discrete(cases, cases.with_levels(Variable(formula.outcome, formula.outcome)))
    crossed = [[x for i in term if (x := discrete[i])] for term in formula.terms]
    tables = [table_of(cases, term) for term in crossed if len(term) > 1]
    tables += [_between_knots(cases, each) for each in formula.variables if each.spline]
    yield from together(
        cases.pool.check([cases.set, *tables]),
        _compared(cases, [*filter(None, [*discrete, treated])], None),
    )
    if hidden := [table.name for table in tables if table.hidden.any()]:
        raise CoveyError(
            f"the weights are refused, since they set {cases.pool.few} apart in {hidden[0]}"
        )


def with_knots(cases: Cases, formula: Formula) -> Steps[Formula]:
    """Place each spline's knots, and check the rows between them. This follows `settle`."""
    if not any(each.spline for each in formula.variables):
        return formula
    pool = cases.pool
    variables = yield from together(*(_knotted(cases, each) for each in formula.variables))
    if pool.has_rules:
        tables = [_between_knots(cases, each) for each in variables if each.spline]
        yield from pool.check([cases.set, *tables])
        if hidden := [table.name for table in tables if table.hidden.any()]:
            raise CoveyError(
                f"the model is refused, since it would tell of {pool.few} in {hidden[0]}. Use "
                "fewer knots, or move them."
            )
        yield from pool.settle()
    return replace(formula, variables=variables)


def table_of(cases: Cases, variables: Sequence[Discrete]) -> Partition:
    """The cross table of these variables. The last one's cells are next to each other."""
    names, sizes = " by ".join(f"`{x.name}`" for x in variables), [x.size for x in variables]
    if (size := math.prod(sizes)) > _MOST_CELLS:
        raise CoveyError(f"the table of {names} has over {_MOST_CELLS:,} cells. Merge levels.")
    cells = np.ravel_multi_index([each.cells for each in variables], sizes)
    sources = {name for each in variables for name in each.sources}
    labels = cases.rows.labelled(np.asarray(cells), size)
    return Partition("table", f"the table of {names}", sources, labels, size)


def _discrete(cases: Cases, variable: Variable) -> Discrete | None:
    """A factor, or a number that has been found to be a flag."""
    sources = cases.rows.selection.sources([variable.column]) if variable.column else {"(site)"}
    if variable.levels:
        return Discrete(variable.label, sources, cases.values(variable), len(variable.levels))
    if not (variable.column and (table := cases.columns[variable.column].table).revealed):
        return None
    return Discrete(variable.label, sources, table.labels[cases.rows.kept] - 1, table.revealed - 1)


def _compared(cases: Cases, flags: list[Discrete], outcome: Discrete | None) -> Steps[bool]:
    """Refuse two flags that differ in a few rows. Returns whether all pairs' counts are large."""
    owners, least = [each.name for each in flags for _ in range(each.size)], cases.pool.least
    flags = [*flags, *filter(None, [outcome])]
    if (size := sum(each.size for each in flags)) > _MOST_CELLS:
        raise CoveyError(f"the model's factors have over {_MOST_CELLS:,} levels. Merge some.")
    both = np.zeros((size, size), np.int64)
    for start in range(0, len(cases.rows) * bool(flags), BLOCK):
        lines = [x.cells[start : start + BLOCK] == np.arange(x.size)[:, None] for x in flags]
        both += ((x := np.concatenate(lines, dtype=np.float32)) @ x.T).astype(np.int64)

    def rule(both: Any) -> Any:
        apart = both.diagonal() + both.diagonal()[:, None] - 2 * both
        return np.stack([is_small(apart, least), is_small(both, least)])

    are_twins, are_few = yield from cases.pool.judged(both, rule)
    for a, b in np.argwhere(are_twins[: len(owners), : len(owners)]):
        raise CoveyError(
            f"the model is refused, since {cases.pool.few} set `{owners[a]}` apart from "
            f"`{owners[b]}`. Leave one of them out."
        )
    return not are_few.any()


def _refuse_empty_cells(cases: Cases, formula: Formula, outcome: Outcome | None) -> Steps[None]:
    """Find the cells of factors and their interactions that have no rows, or only one outcome."""
    terms = [[formula.variables[i] for i in term] for term in formula.terms]
    terms, own = [term for term in terms if all(each.levels for each in term)], []
    for term in terms:
        sizes = [2, *(len(each.shown_levels) for each in term)]
        events = outcome.has_event if outcome else np.ones(len(cases.rows), bool)
        cells = np.ravel_multi_index([events, *map(cases.values, term)], sizes)
        own.append(np.bincount(cells, minlength=math.prod(sizes)).reshape(2, -1) > 0)
    for term, (others, events) in zip(terms, (yield from summed(*own, bits=16)), strict=True):
        names = itertools.product(*([f"`{x.label}` = {n}" for n in x.shown_levels] for x in term))
        for name, has_other, has_event in zip(
            map(" and ".join, names), others, events, strict=True
        ):
            if not (has_other or has_event):
                raise CoveyError(f"no row has {name}, so that interaction has no estimate. {MERGE}")
            if outcome and not (has_event and (has_other or not outcome.is_binary)):
                rows = f"{'every' if has_event else 'no'} row{' with ' * bool(name)}{name}"
                advice = f" That is separation, and its estimate is infinite. {MERGE}" * bool(name)
                raise CoveyError(f"{rows} has an event in `{formula.outcome}`.{advice}")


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


def _between_knots(cases: Cases, variable: Variable) -> Partition:
    assert variable.spline
    knots, sources = variable.spline.knots or [], cases.rows.selection.sources([variable.name])
    cells = np.searchsorted(knots, cases.values(variable))
    return table_of(cases, [Discrete(variable.label, sources, cells, len(knots) + 1)])
