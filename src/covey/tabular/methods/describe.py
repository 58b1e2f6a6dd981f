"""A paper's first table: each column over all rows and in each group, with rank tests."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from covey.errors import first_of
from covey.tabular.audit import Partition
from covey.tabular.expressions import Call
from covey.tabular.findings import OTHER, Described, Description, Test
from covey.tabular.formulas.terms import Variable, Weights, weights_have_site, weights_in_words
from covey.tabular.methods.balance import weighted
from covey.tabular.methods.cases import Cases, complete_cases
from covey.tabular.methods.columns import Counted, counted, with_moments
from covey.tabular.methods.flow import FLOW, flow_of
from covey.tabular.methods.groups import Groups, groups_of, require_groups
from covey.tabular.methods.method import Answer, Found, Method
from covey.tabular.methods.ordering import Histogram
from covey.tabular.methods.quantiles import quantiles
from covey.tabular.methods.rank_tests import rank_test
from covey.tabular.methods.weighting import check_weights, weights_of
from covey.tabular.pool import Pool
from covey.tabular.schema import TextList, in_order
from covey.tabular.selection import Selected, Selection
from covey.tabular.sums import Steps, known, summed, together

_QUARTILES = 0.25, 0.5, 0.75
_COUNTS = 2**13  # for one column in one exchange of a rank test

Columns = dict[str, Counted]


class Describe(Method, frozen=True, tag="describe"):
    about = (
        "each column's missing values, mean, spread and quartiles or counts by category, in groups "
        "and with weights too, and tests between groups"
    )
    columns: TextList
    by: Variable | None = None
    weights: Weights = None

    @property
    def by_site(self) -> bool:
        return bool(self.by and self.by.column is None) or weights_have_site(self.weights)

    def in_words(self, selection: Selection) -> Iterator[str]:
        where = f" in each group of {self.by.name}" if self.by else ""
        yield (
            f"for each column{where}, its missing values, and its mean, spread and quartiles or "
            f"its categories' counts{weights_in_words(self.weights)}"
        )
        if self.by:
            yield "tests between the groups, for which the coordinator sees fine histograms"
        yield FLOW

    def prepare(self, pool: Pool) -> Steps[Answer]:
        rows, names = yield from _with_flags_as_categories(pool.rows, self.columns)
        by = [self.by] if self.by else []
        needed = [each.column for each in by if each.column]
        cases = yield from complete_cases(pool, needed, self.weights, self.by_site, names, rows)
        groups, weights = (yield from groups_of(cases, by)), weights_of(cases, self.weights)
        whole = {name: cases.columns[name] for name in names}
        flow, _, _, *parts = yield from together(
            flow_of(cases),
            cases.refuse_faults(),
            check_weights(cases, self.weights, [groups.cells]),
            *(
                _in_group(pool, whole, *each)
                for each in zip(groups.rows, groups.sets, strict=True)
                if by
            ),
        )
        sizes = dict(zip(groups.names, require_groups(cases, groups), strict=True)) if by else {}
        parts, everywhere = [whole, *parts], [cases.rows, *groups.rows * len(by)]
        pool.notes += _hide_alike(pool, parts, dict(zip(names, self.columns, strict=True)))
        yield from pool.settle()
        can_rank = pool.is_pooled or not pool.has_rules
        if not can_rank and any(each.has_values for each in whole.values()):
            pool.notes.append(
                "quartiles and rank tests are suppressed. Ask three sites or more, masked."
            )
        is_tested = [
            can_rank and bool(by) and not self.weights and _is_whole(parts, n) for n in names
        ]
        described, tests = yield from together(
            together(
                *(
                    _described(pool, x, own, can_rank)
                    for x, own in zip(everywhere, parts, strict=True)
                )
            ),
            together(
                *(
                    _ranked(cases, groups, n) if x else known(None)
                    for n, x in zip(names, is_tested, strict=True)
                )
            ),
        )
        found = Description(
            flow,
            sizes,
            {
                given: [each[name] for each in described]
                for given, name in zip(self.columns, names, strict=True)
            },
            {given: test for given, test in zip(self.columns, tests, strict=True) if test},
        )
        if self.weights:
            yield from weighted(
                cases, groups, weights, dict(zip(self.columns, whole.values(), strict=True)), found
            )
        return Found({"statistics": msgspec.to_builtins(found)})


def _with_flags_as_categories(
    rows: Selected, names: list[str]
) -> Steps[tuple[Selected, list[str]]]:
    """A number that is always 0 or 1 is counted like a category, under another name."""
    selection = rows.selection
    numbers = [name for name in names if selection.kinds[name].kind == "number"]
    own = [(not np.isin(x := rows.filled(name), (0, 1)).all(), len(x) > 0) for name in numbers]
    (sites,) = yield from summed(np.array(own, bool).reshape(-1, 2), bits=16)
    flags = {
        n: f"category({n})"
        for n, (odd, filled) in zip(numbers, sites, strict=True)
        if filled and not odd
    }
    derived = {new: Call("category", (selection.expression(n),)) for n, new in flags.items()}
    selection = replace(selection, derived=selection.derived | derived)
    return Selected(rows.cells, selection, rows.kept), [flags.get(name, name) for name in names]


def _in_group(pool: Pool, whole: Columns, rows: Selected, own: Partition) -> Steps[Columns]:
    """Check the columns within one group. A category keeps the cells that it has over all rows."""
    categories = {}
    for name in set(whole) & set(rows.selection.of_kind("category")):
        table = whole[name].table
        about = f"{table.name} in {own.name}", table.columns, table.labels * rows.kept
        categories[name] = Counted(
            name, Partition("table", *about, table.size), None, whole[name].categories
        )
    selection = replace(rows.selection, columns=[name for name in whole if name not in categories])
    first = [own, *(categories[name].table for name in whole if name in categories)]
    found = categories | (
        yield from counted(pool, Selected(rows.cells, selection, rows.kept), first)
    )
    return {name: found[name] for name in whole}


def _hide_alike(pool: Pool, parts: Sequence[Columns], given: dict[str, str]) -> Iterator[str]:
    """What is hidden in one group is hidden in all, since the rest would give it. Yields notes."""
    gaps = []
    for name in parts[0]:
        columns = [each[name] for each in parts]
        is_category = (
            pool.rows.selection.kinds[given[name]].kind == "category" or name != given[name]
        )
        if is_category:
            hidden = np.any([each.table.hidden for each in columns], 0)
        else:
            hidden = np.array(any(each.table.hidden[-1] for each in columns))
        why = next((each.withheld for each in columns if each.withheld), "")
        for each in columns:
            each.table.hidden |= hidden
            each.withheld = why
            if why and each.values:
                each.values.hidden[:] = True
        gaps += [f"`{given[name]}`"] * bool(hidden.any())
        if why and not is_category:
            where = "in a group " * (len(parts) > 1)
            advice = "If it has only a few values, derive a yes or no from it."
            yield f"`{given[name]}` is suppressed, since {where}{why}. {advice}"
    if gaps:
        yield (
            f"some counts and the tests of {first_of(gaps)} are suppressed, since they rest on "
            f"{pool.few} or would give such a count by subtraction. If a few rows lack a value, "
            "leave them out from the start, with `complete`. Merge rare categories with `derive`."
        )


def _is_whole(parts: Sequence[Columns], name: str) -> bool:
    """Whether it is a number whose values and counts are shown. A test would tell the counts."""
    return parts[0][name].has_values and not parts[0][name].table.hidden[-1]


def _described(
    pool: Pool, rows: Selected, columns: Columns, can_rank: bool
) -> Steps[dict[str, Described]]:
    shown = [each for each in columns.values() if each.has_values]
    counts = {x.name: int(x.values.counts[0]) for x in shown if x.values and can_rank}
    _, *found = yield from together(
        with_moments(rows, shown),
        *(quantiles(rows, name, count, _QUARTILES, pool.least) for name, count in counts.items()),
    )
    quartiles, described = dict(zip(counts, found, strict=True)), {}
    for name, each in columns.items():
        *cells, other, missing = each.table.shown()
        described[name] = new = Described(
            missing, None if missing is None else each.table.total - missing
        )
        if rows.selection.kinds[name].kind == "number":
            new.mean, new.variance = each.mean, each.variance
            new.quartiles = quartiles.get(name, [None] * 3)
            continue
        levels = {} if each.withheld else dict(zip(each.categories, cells, strict=True))
        order = levels if rows.selection.kinds[name].categories else in_order([*levels])
        new.levels = {**{level: levels[level] for level in order}, OTHER: other}
    return described


def _ranked(cases: Cases, groups: Groups, name: str) -> Steps[Test | None]:
    is_filled, size = ~np.isnan(values := cases.rows.numbers(name)), len(groups.names)
    bins = Histogram(values[is_filled], groups.places[is_filled], size)

    def tested() -> Any:
        return msgspec.json.encode(rank_test(bins.counts, bins.is_tied))

    told = yield from bins.search(max(_COUNTS // (size + 2), 512), tested)
    return msgspec.json.decode(told, type=Test | None)
