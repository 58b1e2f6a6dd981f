"""Counts first, for a formula: the rows behind each of its terms."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.audit import Partition
from covey.tabular.disclosure import is_small
from covey.tabular.formulas.terms import Formula, Variable
from covey.tabular.methods import derived, levels
from covey.tabular.methods.cases import BLOCK, MERGE, Cases
from covey.tabular.methods.columns import FEW_VALUES, value_keys
from covey.tabular.releases import BY_SITE
from covey.tabular.sums import Steps, summed, together

_MOST_CELLS = 2**12  # of an interaction, and of all the flags that are compared


@dataclass(frozen=True)
class Discrete:
    """A variable with few values, or several together. `cells` has each row's among its `size`."""

    name: str
    sources: set[str]
    cells: NDArray[Any]
    size: int


@dataclass(frozen=True)
class Outcome:
    """Which rows have an event.

    A level with none has no finite estimate. If the outcome `is_binary`, nor has one with no other.
    """

    has_event: NDArray[np.bool]
    is_binary: bool


@dataclass(frozen=True)
class Checked:
    """`may_cross` says that no two flags have a small count in common, which a covariance tells.

    `may_count` says that the outcome's own counts are not suppressed.
    """

    events: int | None
    may_cross: bool = True
    may_count: bool = True


def with_levels(cases: Cases, formula: Formula, may_lack: bool = False) -> Formula:
    variables = [cases.with_levels(each, may_lack) for each in formula.variables]
    for each in variables:
        if each.levels and len(each.levels) < 2:
            raise CoveyError(
                f"`{each.label}` is {each.shown_levels[0]} in all of these rows. Leave it out."
            )
    return replace(formula, variables=variables)


def cells_of(cases: Cases, formula: Formula) -> list[Discrete]:
    """For each term with factors or flags, the groups of rows that those tell apart."""
    discrete = [discrete_of(cases, each) for each in formula.variables]
    terms = dict.fromkeys(
        tuple(sorted(i for i in term if discrete[i])) for term in [[], *formula.terms]
    )
    return [crossed(cases, [x for i in term if (x := discrete[i])]) for term in terms]


def check_terms(
    cases: Cases, formula: Formula, outcome: Outcome | None, is_sent: bool
) -> Steps[Checked]:
    """Refuse a formula whose terms set a few rows apart, or that a level separates.

    `is_sent` says that the sums of the terms' products leave the sites, and not only the estimates.
    """
    pool, classes = cases.pool, discrete_of(cases, formula.outcome)
    if outcome:
        sources = cases.rows.selection.sources([formula.outcome])
        classes = Discrete(f"`{formula.outcome}`", sources, outcome.has_event * 1, 2)
    own = [table_of(cases, [classes])] if classes else []
    if pool.has_rules:
        may_cross = yield from _check_cells(cases, formula, classes, own, is_sent)
    else:
        may_cross = True
        yield from pool.check([cases.set, *own])
    # Only now, since its message tells what all the rows of a cell have.
    yield from _refuse_empty_cells(cases, formula, outcome)
    events = own[0].shown()[1] if outcome else None
    return Checked(events, may_cross, not any(table.hidden.any() for table in own))


def _check_cells(
    cases: Cases, formula: Formula, classes: Discrete | None, own: list[Partition], is_sent: bool
) -> Steps[bool]:
    pool, groups = cases.pool, cells_of(cases, formula)
    tables = [table_of(cases, [each]) for each in groups[1:]]
    # Unless a number blurs them, the estimates and their errors give each cell's counts by outcome.
    is_blurred = pool.is_pooled and any(_is_plain(cases, formula, x) for x in formula.terms)
    by_class = [table_of(cases, [x, classes]) for x in groups if classes and not is_blurred]
    # They also give sums of the outcome in each cell, which earlier results may have given too.
    sources = cases.rows.selection.sources(filter(None, [formula.outcome, formula.time]))
    about = (f"the values of `{formula.outcome}` by {each.name}" for each in groups[1:])
    sums = [
        Partition("values", n, sources, x.labels, x.size)
        for n, x in zip(about, tables, strict=True)
    ]
    others: list[Variable | str] = [*formula.variables, *formula.strata, *formula.offsets]
    flags = [*filter(None, [*(discrete_of(cases, each) for each in others), classes])]
    _, may_cross, _ = yield from together(
        pool.check([cases.set, *tables, *own, *by_class, *sums]),
        compared(cases, flags),
        _refuse_rare_values(cases, formula),
    )
    refused = [x for x in tables if x.rare.any()] + [x for x in by_class + sums if x.hidden.any()]
    if refused or (is_sent and not (may_cross or pool.is_pooled)):
        where = refused[0].name if refused else "the cross table of two of its columns"
        advice = MERGE if pool.is_pooled else f"Merge rare levels with `derive`{pool.or_mask}."
        raise CoveyError(
            f"the model is refused, since it would tell of {pool.few} in {where}. {advice}"
        )
    seen = [*tables, *own, *(cases.columns[name].table for name in formula.columns)]
    return may_cross and not any(table.hidden.any() for table in seen)


def _is_plain(cases: Cases, formula: Formula, term: list[int]) -> bool:
    """Whether a term is one number with many values, and with no condition or bend in it."""
    if len(term) != 1 or discrete_of(cases, variable := formula.variables[term[0]]):
        return False
    selection, name = cases.rows.selection, variable.name
    return not (
        derived.conditions_in(selection, name) or derived.bends_in(selection.expression(name))
    )


def crossed(cases: Cases, variables: Sequence[Discrete]) -> Discrete:
    """The combinations of these variables. The last one's cells are next to each other."""
    name, sizes = " by ".join(x.name for x in variables), [x.size for x in variables]
    if (size := math.prod(sizes)) > _MOST_CELLS:
        raise CoveyError(f"the table of {name} has over {_MOST_CELLS:,} cells. Merge levels.")
    cells = np.zeros(len(cases.rows), np.int64)
    for each in variables:
        cells = cells * each.size + each.cells
    return Discrete(name or "all rows", {n for x in variables for n in x.sources}, cells, size)


def table_of(cases: Cases, variables: Sequence[Discrete]) -> Partition:
    whole = crossed(cases, variables)
    labels = cases.rows.labelled(whole.cells, whole.size)
    return Partition("table", f"the table of {whole.name}", whole.sources, labels, whole.size)


def discrete_of(cases: Cases, variable: Variable | str) -> Discrete | None:
    """A factor or a flag. A text names a column.

    Without masks, sites do not pool which numbers are flags. Each is then taken for one, and has a
    single cell at a site where it has many values.
    """
    if isinstance(variable, str):
        variable = cases.with_levels(Variable(variable, variable), may_lack=True)
    column, name = variable.column, f"`{variable.label}`"
    sources = cases.rows.selection.sources([column]) if column else {BY_SITE}
    if variable.levels or not column:
        return Discrete(name, sources, cases.values(variable), len(variable.shown_levels))
    if (table := cases.columns[column].table).revealed:
        return Discrete(name, sources, table.labels[cases.rows.kept] - 1, table.revealed - 1)
    if cases.pool.is_pooled or not cases.pool.has_rules:
        return None
    different, cells = np.unique(cases.values(variable), return_inverse=True)
    return Discrete(name, sources, cells * (len(different) <= FEW_VALUES), FEW_VALUES)


def compared(cases: Cases, flags: list[Discrete]) -> Steps[bool]:
    """Refuse two flags that differ in a few rows. Returns whether all pairs' counts are large."""
    owners, least = [each.name for each in flags for _ in range(each.size)], cases.pool.least
    if len(owners) > _MOST_CELLS:
        raise CoveyError(f"the model's factors have over {_MOST_CELLS:,} levels. Merge some.")
    both = np.zeros((len(owners),) * 2, np.int64)
    for start in range(0, len(cases.rows) * bool(flags), BLOCK):
        lines = [x.cells[start : start + BLOCK] == np.arange(x.size)[:, None] for x in flags]
        both += ((x := np.concatenate(lines, dtype=np.float32)) @ x.T).astype(np.int64)

    def rule(both: Any) -> Any:
        apart = both.diagonal() + both.diagonal()[:, None] - 2 * both
        return np.stack([is_small(apart, least), is_small(both, least)])

    are_twins, are_few = yield from cases.pool.judged(both, rule)
    for a, b in np.argwhere(are_twins):
        raise CoveyError(
            f"the model is refused, since {cases.pool.few} set {owners[a]} apart from "
            f"{owners[b]}. Leave one of them out."
        )
    return not are_few.any()


def _refuse_rare_values(cases: Cases, formula: Formula) -> Steps[None]:
    """A number is a factor in all but name if it has a coefficient for each of its values."""
    pool, selection, sizes = cases.pool, cases.rows.selection, Counter[str]()
    numbers = [x for x in formula.variables if x.levels is None]
    for variable in numbers:
        if len(sources := selection.sources([variable.name])) == 1:
            sizes[sources.pop()] += variable.spline.size if variable.spline else 1
    names = [
        n
        for n, size in sizes.items()
        if size >= FEW_VALUES and selection.schema.columns[n].kind != "category"
    ]
    tallies = [
        np.unique(np.asarray(cases.rows.cells.numbers[n])[cases.rows.kept], return_counts=True)
        for n in names
    ]

    def is_rare(name: str, counts: Any) -> bool:
        return bool(len(counts) <= sizes[name] + 1 and is_small(counts, pool.least).any())

    own = [
        len(n) > sizes[name] + 1 if pool.is_pooled else is_rare(name, n)
        for name, (_, n) in zip(names, tallies, strict=True)
    ]
    (sites,) = yield from summed(np.array(own, bool))
    rare = list(itertools.compress(names, sites)) * (not pool.is_pooled)
    if pool.is_pooled and (
        few := {
            n: x for n, x, is_varied in zip(names, tallies, sites, strict=True) if not is_varied
        }
    ):
        rare = yield from levels.tallied(
            [(value_keys(values), counts) for values, counts in few.values()],
            lambda found: [
                n for n, (_, counts) in zip(few, found, strict=True) if is_rare(n, counts)
            ],
        )
    if rare:
        raise CoveyError(
            f"the model is refused, since it has a coefficient for each value of `{rare[0]}`, and "
            f"one of those has {pool.few}. Use fewer powers or knots."
        )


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
