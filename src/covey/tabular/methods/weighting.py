"""Each row's weight, and the checks that weights single out no few rows."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.tabular.expressions import Numbers
from covey.tabular.formulas.families import LINKS
from covey.tabular.formulas.terms import Propensity, Weights
from covey.tabular.methods.cases import Cases
from covey.tabular.methods.columns import power_sums
from covey.tabular.methods.influence import are_decided, totals_by
from covey.tabular.methods.knots import between_knots
from covey.tabular.methods.term_counts import Discrete, compared, discrete_of, table_of
from covey.tabular.sums import Steps, summed_exactly, together

_MOST_WEIGHT = 1e12
_ROUNDING = 1e-6  # of a weight, by which equal ones may seem to differ


@np.errstate(all="ignore")
def weights_of(cases: Cases, weights: Weights) -> Numbers:
    if weights is None:
        return np.ones(len(cases.rows))
    if not isinstance(weights, Propensity):
        found = cases.outcome(weights)
        cases.forbid(found < 0, f"some rows have a `{weights}` below 0, so it is no weight")
        return found
    formula, link = weights.formula, LINKS[weights.link]
    for variable in formula.variables:  # which refuses a level that the model has not seen
        today = cases.with_levels(replace(variable, reference=None), may_lack=True)
        if (today.levels is None) != (variable.levels is None):
            raise CoveyError(f"`{variable.label}` is of another kind than in the propensity model")
    matrices = cases.matrices(formula, formula.coefficients())
    predictor = np.concatenate([*(np.array(weights.params) @ x for x in matrices), []])
    predictor += cases.offset(formula)
    chance, rest = link.mean(predictor), link.rest(predictor)
    target = {"ate": 1, "att": chance, "overlap": chance * rest}[weights.estimand]
    found = target / np.where(cases.events(formula.outcome)[0], chance, rest)
    cases.forbid(
        ~((found > 0) & (found < _MOST_WEIGHT)),
        "the propensity model gives some rows a chance of nearly 0 or 1. Use fewer terms.",
    )
    return np.asarray(found)


def check_weights(cases: Cases, weights: Weights, groups: Sequence[Discrete]) -> Steps[None]:
    """The counts behind the weights. A column that is a flag is crossed with each of `groups`.

    A propensity model's coefficients are the analyst's to choose, so its terms are checked too.
    """
    if not (weights and cases.pool.has_rules):
        return
    if isinstance(weights, Propensity):
        formula = weights.formula
        discrete = [discrete_of(cases, each) for each in formula.variables]
        crossed = [[x for i in term if (x := discrete[i])] for term in formula.terms]
        tables = [table_of(cases, term) for term in crossed if len(term) > 1]
        tables += [between_knots(cases, each) for each in formula.variables if each.spline]
        flags = [*filter(None, [*discrete, discrete_of(cases, formula.outcome)])]
    else:
        flags = [*filter(None, [discrete_of(cases, weights)])]
        tables = [table_of(cases, [group, flag]) for group in groups for flag in flags]
    yield from together(cases.pool.check([cases.set, *tables]), compared(cases, flags))
    if rare := [table.name for table in tables if table.rare.any()]:
        raise CoveyError(
            f"the weights are refused, since they set {cases.pool.few} apart in {rare[0]}"
        )


def relative(cases: Cases, weights: Numbers) -> Steps[Numbers]:
    """The weights over their pooled mean."""
    total, _ = yield from summed_exactly(power_sums(weights, "the weights"))
    return weights / float(total / cases.count)


def are_uneven(cases: Cases, weights: Numbers, group: Discrete) -> Steps[bool]:
    """Whether in some cell a few rows decide a weighted mean, or its distance from the plain one.

    `weights` must be `relative`, and 0 for a row that is in no sum.
    """
    if not (pool := cases.pool).has_rules:
        return False
    cells, is_used = group.cells, weights > 0
    rows, totals = yield from totals_by(pool, cells, group.size, is_used, weights)
    means = (totals / rows.clip(1))[cells]
    apart = (weights - means) * (abs(weights - means) > _ROUNDING * means) * is_used
    # In a small cell, a few rows always have most of the spread.
    apart *= rows[cells] >= 4 * pool.least
    found = yield from together(
        *(are_decided(pool, x**2, cells, group.size) for x in (weights, apart))
    )
    return any(found)


def refuse_uneven(cases: Cases, weights: Numbers, groups: Sequence[Discrete]) -> Steps[None]:
    found = yield from together(*(are_uneven(cases, weights, each) for each in groups))
    for group in (each for each, is_uneven in zip(groups, found, strict=True) if is_uneven):
        raise CoveyError(
            f"the weights are refused, since they single out {cases.pool.few} among {group.name}. "
            'Use fewer terms in a propensity model, or its estimand "overlap".'
        )
