"""The complete rows of an analysis: their counts, their factors' levels, and their outcomes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from covey.errors import CoveyError, first_of
from covey.tabular.audit import Partition
from covey.tabular.expressions import Numbers, written
from covey.tabular.formulas.matrix import matrix_of
from covey.tabular.formulas.terms import (
    Coefficient,
    Formula,
    Propensity,
    Variable,
    Weights,
    plain_name,
)
from covey.tabular.methods.columns import Counted, counted
from covey.tabular.numbers import is_plain
from covey.tabular.pool import Pool
from covey.tabular.releases import BY_SITE
from covey.tabular.schema import MOST_FOUND, NO, YES, cased_among, in_order, text_key
from covey.tabular.selection import Selected, has_value
from covey.tabular.sums import Steps, summed, together

BLOCK = 2**13  # rows
MERGE = "Merge rare levels with `derive`, or leave out their rows with `where`."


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
        if variable.spline:
            raise CoveyError(f"`{variable.name}` is no number, so it has no spline")
        table, cells = self._cells(variable)
        cased, has_rows = cased_among(cells), (table.counts > 0) | table.hidden
        found = {text_key(x, cased): x for x, has in zip(cells, has_rows, strict=False) if has}
        is_listed = variable.column and self.rows.selection.kinds[variable.column].categories

        def key_of(level: str) -> str:
            if (key := text_key(level, cased)) not in found:
                raise CoveyError(
                    f"no row has the level `{level}` of `{variable.label}`, whose rows have "
                    f"{in_order([*found.values()])!s:.300}. Correct it or the edges of a `cut`, "
                    "or choose the levels with C(x, levels=[...])."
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
                f"`{column}` has values other than 0 and 1, and each row must be one patient. Say "
                f"which value is the event, as in `{written(expression)} == 2`.",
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

    def forbid(self, rows: NDArray[np.bool], why: str) -> None:
        self.faults[why] = bool(rows.any())

    def refuse_faults(self) -> Steps[None]:
        faults, self.faults = self.faults, {}
        (sites,) = yield from summed(np.array([*faults.values()], np.int64))
        for why, count in zip(faults, sites, strict=True):
            if count:
                raise CoveyError(why)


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
        rows = rows.within(has_value_in(rows, name, weight))
    listed = first_of([f"`{plain_name(name)}`" for name in needed], 20)
    first = [
        pool.set_of(
            rows,
            f"the analysis of {selection.rows_in_words}" + f" that have {listed}" * bool(needed),
        )
    ]
    if by_site:
        place = pool.sites.index(pool.party.name) if pool.party.name else 0
        labels = rows.labelled(np.full(len(rows), place), len(pool.sites))
        first.append(
            Partition("table", "the rows of each site", [BY_SITE], labels, len(pool.sites))
        )
    columns, ((sites,),) = yield from together(
        counted(pool, rows, first, for_model=not shown), summed(np.array([len(rows) > 0]))
    )
    if not pool.require(first[0]):
        what = f" has all of {listed}" if needed else " is left"
        raise CoveyError(f"of {selection.rows_in_words}, none{what}")
    if by_site and first[1].rare.any():
        raise CoveyError(f"the site cannot be a term or a group, since one has {pool.few}")
    for name in needed:
        _refuse_rare(pool, columns[name])
    return Cases(
        pool, rows, needed, first[0], columns, int(sites), first[-1] if by_site else None, weight
    )


def _sorted(levels: list[str]) -> list[str]:
    """As statsmodels has them: numbers by their value, and texts with capitals first."""
    return in_order(levels) if all(map(is_plain, levels)) else sorted(levels)


def has_value_in(rows: Selected, name: str, weight: str | None) -> NDArray[np.bool]:
    """Which of the table's rows have a value. A weight of 0 is none, as in R."""
    values = rows.everywhere(name)
    return has_value(values) & (values != 0 if name == weight else True)


def _refuse_rare(pool: Pool, each: Counted) -> None:
    table, what = each.table, f"`{plain_name(each.name)}` is refused, since"
    if each.values is None and table.rare.any():
        raise CoveyError(f"{what} a level of it has {pool.few}. {MERGE}")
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
