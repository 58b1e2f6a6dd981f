"""Finding the derived numbers that treat a few rows unlike the rest.

The mean of such a number, less that of a plainer one, would be a sum over those rows alone. They
can be singled out by a condition, by their size, or by a bend such as that of `abs(age - 98)`.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from covey.tabular.disclosure import is_small
from covey.tabular.expressions import (
    Call,
    Expression,
    Name,
    Number,
    arithmetic_in,
    columns_in,
    parts_of,
    type_of,
    written,
)
from covey.tabular.pool import Pool
from covey.tabular.selection import Selected, Selection, has_value
from covey.tabular.sums import Steps, together

_SIZES = 2.0 ** np.arange(-128, 128)  # the bins for a value's distance from its site's median
_DOMINANT = 0.99  # of the squared distances


def conditions_in(selection: Selection, name: str) -> list[Expression]:
    """The conditions that enter a derived number, as in `bp * (age > 60)`."""
    inner = [*arithmetic_in(selection.expression(name))][1:]
    return [x for x in dict.fromkeys(inner) if type_of(x, selection.schema.columns) == "condition"]


def bends_in(expression: Expression) -> list[Expression]:
    """The terms at whose change of sign a number can go over to another formula.

    That is the operand of `abs`, and anything multiplied under a root, since `sqrt(x * x)` is the
    same. A root of a sum that has each column only once can bend nowhere else.
    """
    terms = [step.operands[0] for step in _steps(expression, "abs")]
    for radicand in _radicands(expression):
        terms += [x for step in _steps(radicand, "*", "/", "**") for x in step.operands]
    return [term for term in dict.fromkeys(terms) if columns_in(term)]


def withheld(pool: Pool, rows: Selected, names: list[str]) -> Steps[dict[str, str]]:
    """Those of these numbers that may have no sums whatever their tables show, and why."""
    if not pool.has_rules:
        return {}
    expressions = {name: rows.selection.expression(name) for name in names}
    bends = [(name, term) for name, x in expressions.items() for term in bends_in(x)]
    above = np.array([np.count_nonzero(rows.values(term) > 0) for _, term in bends], np.int64)
    dominated, are_few = yield from together(
        _dominated(pool, rows, names), pool.judged(above, lambda n: is_small(n, pool.least))
    )
    reasons = dict.fromkeys(dominated, f"{pool.few} have nearly all of its spread")
    for (name, term), is_few in zip(bends, are_few, strict=True):
        if is_few:
            reasons[name] = f"it bends where {written(term):.60} is 0, with {pool.few} on one side"
    for name, expression in expressions.items():
        for total in _repeating_sums(expression):
            reasons[name] = (
                f"it takes a root or a logarithm of {written(total):.60}, which has a column twice "
                f"and so could bend at {pool.few}. Write that as a product"
            )
    return reasons


def _steps(expression: Expression, *operators: str) -> list[Call]:
    return [x for x in arithmetic_in(expression) if isinstance(x, Call) and x.operator in operators]


def _radicands(expression: Expression) -> Iterator[Expression]:
    """The operands of roots, and of logarithms and powers, which can give roots too."""
    for step in _steps(expression, "sqrt", "log", "**"):
        power = step.operands[-1] if step.operator == "**" else None
        if not (isinstance(power, Number) and float(power.digits).is_integer()):
            yield step.operands[0]


def _repeating_sums(expression: Expression) -> Iterator[Expression]:
    for radicand in _radicands(expression):
        for total in _steps(radicand, "+", "-"):
            if sum(isinstance(x, Name) for x in parts_of(total)) > len(columns_in(total)):
                yield total


def _dominated(pool: Pool, rows: Selected, names: list[str]) -> Steps[set[str]]:
    """The derived numbers in which, at any step of the arithmetic, a few rows outweigh the rest."""
    selection = rows.selection
    steps = [
        (name, part)
        for name in names
        for part in dict.fromkeys(arithmetic_in(selection.expression(name)))
        if type_of(part, selection.schema.columns) == "number"
    ]
    counts = np.zeros((len(steps), len(_SIZES) + 1), np.int64)
    for row, (_, part) in zip(counts, steps, strict=True):
        if len(values := (values := rows.values(part))[has_value(values)]):
            center = np.median(values) if len(values) > 2 else 0
            row += np.bincount(np.searchsorted(_SIZES, abs(values - center)), minlength=len(row))

    def rule(counts: Any) -> Any:
        above = counts[:, ::-1].cumsum(1)[:, ::-1] - counts
        top, squares = np.clip(pool.least - 1 - above, 0, counts), np.r_[0, _SIZES**2]
        is_enough = counts.sum(1) >= 4 * pool.least  # below which a few always have most of it
        return is_enough & (top @ squares > _DOMINANT * (counts @ squares))

    found = yield from pool.judged(counts, rule)
    return {name for (name, _), is_dominated in zip(steps, found, strict=True) if is_dominated}
