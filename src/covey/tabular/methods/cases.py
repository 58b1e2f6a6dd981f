"""The complete rows of an analysis: their counts, their factors' levels, and their weights."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.errors import CoveyError, first_of
from covey.tabular.audit import Partition
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers, columns_in, evaluated, written
from covey.tabular.findings import Flow
from covey.tabular.formulas.families import LINKS
from covey.tabular.formulas.matrix import matrix_of
from covey.tabular.formulas.terms import Coefficient, Formula, Propensity, Variable, Weights
from covey.tabular.methods.columns import Counted, counted
from covey.tabular.numbers import is_plain
from covey.tabular.pool import Pool
from covey.tabular.schema import MOST_FOUND, NO, YES, cased_among, in_order, text_key
from covey.tabular.selection import Selected, has_value
from covey.tabular.sums import Steps, summed, together

BLOCK = 2**13  # rows
MERGE = "Merge rare levels with `derive`, or leave out their rows with `where`."
FLOW = "how many rows each filter and each missing value leaves out"  # for a review
_MOST_WEIGHT = 1e12


@dataclass(eq=False)
class Cases:
    """The rows that have all the `needed` columns, once they have passed the first checks.

    `set` is their partition, and `sites` counts those that have any. `by_site` has each one's rows,
    if the site is a variable. `weight` is a column of weights. `faults` gathers what the rows may
    not have, until `refuse_faults`.
    """

    pool: Pool
    rows: Selected
    needed: list[str]
    set: Partition
    columns: dict[str, Counted]
    sites: int
    by_site: Partition | None
    weight: str | None
    faults: dict[str, bool] = field(default_factory=dict)

    @property
    def count(self) -> int:
        return int(self.set.counts[0])

    def with_levels(self, variable: Variable, may_lack: bool = False) -> Variable:
        """A factor with its levels and its reference, as the pooled rows spell them.

        A level that is listed and has no row is an error, or with `may_lack` is left out.
        """
        if variable.column and self.rows.selection.kinds[variable.column].kind == "number":
            return replace(variable, levels=None)
        table, cells = self._cells(variable)
        cased, has_rows = cased_among(cells), (table.counts > 0) | table.hidden
        found = {text_key(x, cased): x for x, has in zip(cells, has_rows, strict=False) if has}
        is_listed = variable.column and self.rows.selection.kinds[variable.column].categories

        def key_of(level: str) -> str:
            if (key := text_key(level, cased)) not in found:
                raise CoveyError(
                    f"no row has the level `{level}` of `{variable.label}`, whose rows have "
                    f"{in_order([*found.values()])!s:.300}. Correct it, or choose the levels with "
                    "C(x, levels=[...])."
                )
            return key

        wanted = variable.levels or (cells if is_listed else _sorted([*found.values()]))
        places = {key_of(x): x for x in wanted if not may_lack or text_key(x, cased) in found}
        if unlisted := [
            f"`{level}`" for level in found.values() if text_key(level, cased) not in places
        ]:
            raise CoveyError(
                f"`{variable.label}` also has rows of {first_of(unlisted)}. List that among its "
                "levels, or leave those rows out with `where`."
            )
        levels = [*places.values()]
        reference = places[key_of(variable.reference or levels[0])]
        return replace(variable, levels=levels, reference=reference)

    def _cells(self, variable: Variable) -> tuple[Partition, list[str]]:
        if variable.column is None:
            assert self.by_site
            return self.by_site, self.pool.sites
        return self.columns[variable.column].table, self.columns[variable.column].categories

    def values(self, variable: Variable, rows: Selected | None = None) -> NDArray[Any]:
        """A number's values in `rows`, or a factor's places among its levels."""
        rows = self.rows if rows is None else rows
        if variable.column is None:
            levels, name = variable.levels or [], self.pool.party.name
            return np.full(len(rows), levels.index(name) if name in levels else 0)
        if variable.levels is None:
            return rows.numbers(variable.column)
        return rows.coded(variable.column).among(variable.levels)

    def matrices(self, formula: Formula, coefficients: Sequence[Coefficient]) -> Iterator[Numbers]:
        """The model's matrix, in blocks of rows."""
        for start in range(0, len(self.rows.cells), BLOCK):
            if len(rows := self.rows[start : start + BLOCK]):
                values = [self.values(variable, rows) for variable in formula.variables]
                yield matrix_of(formula.variables, values, coefficients, len(rows))

    def events(self, column: str) -> tuple[Numbers, str]:
        """A column that must be 0 or 1, or no or yes, and in words the rows that have a 1."""
        expression = self.rows.selection.expression(column)
        if self.rows.selection.kinds[column].kind == "number":
            values = self.rows.numbers(column)
            self.forbid(
                (values != 0) & (values != 1),
                f"`{column}` has values other than 0 and 1. Say which is the event, as in "
                f"`{written(expression)} == 2`.",
            )
            is_condition = self.rows.selection.is_condition(column)
            return values, written(expression) if is_condition else f"{column} == 1"
        levels = in_order(self.columns[column].categories)
        yes = [level for level in levels if text_key(level) in YES]
        if not yes or not set(map(text_key, levels)) <= YES | NO:
            raise CoveyError(
                f"`{column}` has {levels!s:.200}. Say which is the event, as in "
                f"`{written(expression)} == {levels[-1]!r}`."
            )
        return (self.rows.coded(column).among(yes) >= 0).astype(float), f"{column} == {yes[0]!r}"

    def outcome(self, column: str) -> Numbers:
        """A column that must be a number."""
        if self.rows.selection.kinds[column].kind != "number":
            raise CoveyError(
                f'`{column}` is a category. For a yes or no, use `glm` with family="binomial".'
            )
        return self.rows.numbers(column)

    def times(self, column: str) -> Numbers:
        times = self.outcome(column)
        advice = "Correct them, or list their values under `missing`."
        self.forbid(times < 0, f"some rows have a `{column}` below 0. {advice}")
        return times

    def offset(self, formula: Formula) -> Numbers:
        return sum(map(self.outcome, formula.offsets), np.zeros(len(self.rows)))

    @np.errstate(all="ignore")
    def weights(self, weights: Weights) -> Numbers:
        if weights is None:
            return np.ones(len(self.rows))
        if not isinstance(weights, Propensity):
            found = self.outcome(weights)
            self.forbid(found < 0, f"some rows have a `{weights}` below 0, so it is no weight")
            return found
        formula, link = weights.formula, LINKS[weights.link]
        for variable in formula.variables:
            # This refuses a level that the model has not seen.
            self.with_levels(replace(variable, reference=None), may_lack=True)
        blocks = (
            np.array(weights.params) @ x for x in self.matrices(formula, formula.coefficients())
        )
        predictor = np.concatenate([*blocks, []]) + self.offset(formula)
        treated, chance, rest = (
            self.events(formula.outcome)[0],
            link.mean(predictor),
            link.rest(predictor),
        )
        target = {"ate": 1, "att": chance, "overlap": chance * rest}[weights.estimand]
        found = target / np.where(treated, chance, rest)
        self.forbid(
            ~((found > 0) & (found < _MOST_WEIGHT)),
            "the propensity model gives some rows a chance of nearly 0 or 1. Use fewer terms.",
        )
        return np.asarray(found)

    def forbid(self, rows: NDArray[np.bool], why: str) -> None:
        self.faults[why] = bool(rows.any())

    def refuse_faults(self) -> Steps[None]:
        faults, self.faults = self.faults, {}
        (sites,) = yield from summed(np.array([*faults.values()], np.int64))
        for why, count in zip(faults, sites, strict=True):
            if count:
                raise CoveyError(why)

    def flow(self) -> Steps[Flow]:
        """Count the rows that are left out. `settle` must follow.

        These counts are tables, so they are suppressed where they would clash with other results.
        If a filter leaves out a few rows, the count of all is not given, so that the other steps
        can be.
        """
        pool, selection, cells = self.pool, self.rows.selection, self.rows.cells
        filters = list(dict.fromkeys(selection.where))
        has = [evaluated(condition, cells) == 1 for condition in filters]
        has += [_has(self.rows, name, self.weight) for name in self.needed]
        causes = np.full(len(cells), len(has) + 1, np.min_scalar_type(len(has) + 1))
        for place in reversed(range(len(has))):
            causes[~has[place]] = place + 1
        own = np.bincount(causes, minlength=len(has) + 1)[1 : 1 + len(filters) * pool.has_rules]
        slight = np.flatnonzero((yield from pool.judged(own, lambda n: is_small(n, pool.least))))
        causes[np.isin(causes, slight + 1)] = 0
        # Like every set of rows, they have the column "", by which an audit relates such sets.
        sources = {"", *(name for condition in filters for name in columns_in(condition))}
        whole = Partition("table", "the count of all rows", [""], (causes > 0).view(np.uint8))
        table = Partition("table", "the rows left out", sources, causes, len(has) + 1)
        yield from pool.check([whole, table])
        names = [*map(written, filters), *self.needed]
        may_have = table.rare | (table.counts > 0) | (table.hidden & (not pool.is_pooled))
        counts = [
            (n, x if may else 0) for n, x, may in zip(names, table.shown(), may_have, strict=False)
        ]
        filtered = {
            n: None if i in slight else x for i, (n, x) in enumerate(counts[: len(filters)])
        }
        missing = {name: count for name, count in counts[len(filters) :] if count != 0}
        few = {name for name, is_rare in zip(names, table.rare, strict=False) if is_rare}
        sizes = {
            n: "some rows" if x is None else f"{x:,} row{'s' * (x > 1)}" for n, x in missing.items()
        }
        if parts := [
            f"{pool.few if n in few else size} with no `{n}`" for n, size in sizes.items()
        ]:
            pool.notes.append(f"left out {first_of(parts)}")
        total = None if len(slight) else whole.shown()[0]
        return Flow(self.sites, self.count, total, filtered, missing, pool.least)


def complete_cases(
    pool: Pool,
    needed: Sequence[str],
    weights: Weights = None,
    by_site: bool = False,
    shown: Sequence[str] = (),
    rows: Selected | None = None,
) -> Steps[Cases]:
    """Check the rows that have the `needed` columns and a weight. `shown` ones may have gaps."""
    if isinstance(weights, Propensity):
        more, by_site, weight = weights.formula.columns, by_site or weights.formula.has_site, None
    else:
        more, weight = [weights] if weights else [], weights
    needed, rows = list(dict.fromkeys([*needed, *more])), pool.rows if rows is None else rows
    selection = replace(rows.selection, columns=list(dict.fromkeys([*needed, *shown])))
    if len(selection.of_kind("number", "category")) < len(selection.columns):
        raise CoveyError("this method takes only numbers and categories")
    rows = Selected(rows.cells, selection, rows.kept)
    for name in needed:
        rows = rows.within(_has(rows, name, weight))
    first = [pool.set_of(rows, "the analysis of " + selection.rows_in_words)]
    if by_site:
        place = pool.sites.index(pool.party.name) if pool.party.name else 0
        labels = rows.labelled(np.full(len(rows), place), len(pool.sites))
        first.append(
            Partition("table", "the rows of each site", ["(site)"], labels, len(pool.sites))
        )
    columns, ((sites,),) = yield from together(
        counted(pool, rows, first, for_model=not shown), summed(np.array([len(rows) > 0]))
    )
    if not pool.require(first[0]):
        what = f" has all of {first_of([f'`{name}`' for name in needed])}" if needed else " is left"
        raise CoveyError(f"of {selection.rows_in_words}, none{what}")
    if by_site and first[1].hidden.any():
        raise CoveyError(
            f"the site cannot be a term or a group, since a site has {_few(pool, first[1])}"
        )
    for name in needed:
        _refuse_rare(pool, columns[name], name in selection.derived)
    return Cases(
        pool, rows, needed, first[0], columns, int(sites), first[-1] if by_site else None, weight
    )


def _sorted(levels: list[str]) -> list[str]:
    """As statsmodels has them: numbers by their value, and texts with capitals first."""
    return in_order(levels) if all(map(is_plain, levels)) else sorted(levels)


def _has(rows: Selected, name: str, weight: str | None) -> NDArray[np.bool]:
    """Which of the table's rows have a value. A weight of 0 is none, as in R."""
    values = rows.everywhere(name)
    return has_value(values) & (values != 0 if name == weight else True)


def _few(pool: Pool, table: Partition) -> str:
    return pool.few if table.rare.any() else f"{pool.few} more or less than in another result"


def _refuse_rare(pool: Pool, each: Counted, is_derived: bool) -> None:
    table, what = each.table, f"`{each.name}` is refused, since"
    if each.values is None and (table.hidden if is_derived else table.rare).any():
        raise CoveyError(f"{what} a level of it has {_few(pool, table)}. {MERGE}")
    if each.withheld:
        raise CoveyError(
            f"{what} {each.withheld}. Leave it out, or choose more rows{pool.or_mask}."
        )
    if each.values is None and table.counts[-2]:
        if len(each.categories) >= MOST_FOUND:
            raise CoveyError(
                f"{what} it has over {MOST_FOUND} levels. Use it as a number, or `cut` it."
            )
        rare = f", or one that has {pool.few}" * pool.has_rules
        raise CoveyError(
            f"{what} some rows have a level that is not among its categories{rare}. {MERGE}"
        )
