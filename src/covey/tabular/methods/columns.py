"""The counts behind each column's results, and then its mean and variance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.numerics import mixed
from covey.tabular import summary
from covey.tabular.audit import Partition
from covey.tabular.cells import MISSING, OTHER
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Call, Expression, Number, Numbers, columns_in, written
from covey.tabular.methods import derived, levels
from covey.tabular.pool import Pool
from covey.tabular.schema import in_order
from covey.tabular.selection import Selected
from covey.tabular.sums import Steps, summed, summed_exactly, together

FEW_VALUES = 3  # whose counts all follow from a count, a mean and a variance
_CODES = np.arange(FEW_VALUES, dtype=float)


@dataclass(eq=False)
class Counted:
    """A column's table. Its cells are the `categories` or a flag's values, then other and missing.

    A number's `values` are the rows behind its sums, and are None if those are `withheld`. A
    category's names are withheld if they alone would bound a small count.
    """

    name: str
    table: Partition
    values: Partition | None = None
    categories: list[str] = field(default_factory=list)
    withheld: str = ""
    mean: float | None = None
    variance: float | None = None

    @property
    def has_values(self) -> bool:
        return bool(self.values and self.values.is_shown and self.values.counts[0])

    def summarised(self, kind: str) -> Any:
        *cells, other, missing = self.table.shown()
        total, shown = self.table.total, self.table.counts[~self.table.hidden].sum()
        counts = None if missing is None else total - missing, missing, int(total - shown)
        if kind == "number":
            std = self.variance and math.sqrt(self.variance)
            return summary.Numbers(*counts, self.mean, self.variance, std)
        if kind == "category":
            named = {} if self.withheld else dict(zip(self.categories, cells, strict=True))
            return summary.Categories(*counts, named, other)
        return summary.Texts(*counts)


def counted(
    pool: Pool, rows: Selected, first: Sequence[Partition], for_model: bool = False
) -> Steps[dict[str, Counted]]:
    """Check each of the question's columns over `rows`, whose own set begins `first`.

    A model shows no counts, so `for_model` a stored flag's sums need only that no side is small.
    """
    kinds, selection = rows.selection.kinds, rows.selection
    unlisted = {n: rows.coded(n) for n in selection.of_kind("category") if not kinds[n].categories}
    numbers = selection.of_kind("number")
    keys, flags, withheld = yield from together(
        levels.commonest(pool, list(unlisted.values())),
        _flags(pool, rows, numbers),
        derived.withheld(pool, rows, numbers),
    )
    found, partitions, keys_of = (
        dict[str, Counted](),
        list(first),
        dict(zip(unlisted, keys, strict=True)),
    )
    for name, column in kinds.items():
        if column.kind == "category":
            found[name] = _of_category(rows, name, keys_of.get(name))
            partitions.append(found[name].table)
            continue
        values = rows.numbers(name)
        cells, size = _cells_of(values, flags.get(name)), len(flags.get(name) or ())
        found[name] = each = Counted(name, _table(rows, selection.expression(name), cells, size))
        partitions.append(each.table)
        if flags.get(name, []) is None:
            each.withheld = f"{pool.few} differ from the rest"
        elif name in withheld:
            each.withheld = withheld[name]
        elif column.kind == "number":
            conditions = _conditions(rows, name) if pool.has_rules else []
            is_free = for_model and name not in selection.derived
            guards = conditions if is_free else [*conditions, each.table]
            labels = rows.labelled(cells == size + 1, 2)
            labels = labels if labels is rows.labels else (labels == 1).view(np.uint8)
            about = f"the values of `{name}`", selection.sources([name])
            each.values = Partition("values", *about, labels, guards=guards)
            partitions += [*conditions, each.values]
    _, texts = yield from together(pool.check(partitions), levels.spellings(pool, unlisted, keys))
    for name, spelt in zip(unlisted, texts, strict=True):
        found[name].categories, table = spelt, found[name].table
        if spelt and table.hidden.all() and table.total < pool.least * (len(spelt) + 1):
            found[name].withheld = f"a category of it has {pool.few}"
    for each in found.values():
        if each.values and each.table.rare[: each.table.revealed].any():
            each.values.hidden[:] = True
        if each.values and not each.values.is_shown:
            each.withheld = _why_hidden(pool, each)
    return found


def _why_hidden(pool: Pool, each: Counted) -> str:
    assert each.values
    if each.values.rare[0]:
        return f"{pool.few} have a value"
    if any(table.rare[: table.revealed].any() for table in (each.table, *each.values.guards)):
        return f"it is a flag, or has a condition or a bend in it, with {pool.few} on one side"
    if each.table.rare[-1]:
        return f"{pool.few} lack it. Leave those out from the start, with `complete` or `where`"
    return f"with another result it would tell of {pool.few}"


def _table(rows: Selected, expression: Expression, cells: NDArray[Any], size: int) -> Partition:
    about = f"the counts of {written(expression, 9)}", columns_in(expression)
    return Partition("table", *about, rows.labelled(cells, size + 2), size + 2, size and size + 1)


def _of_category(rows: Selected, name: str, keys: levels.Keys | None) -> Counted:
    coded, listed = rows.coded(name), rows.selection.kinds[name].categories or []
    if keys is None:
        codes, size = coded.among(listed), len(listed)
    else:
        places, size = {key: place for place, key in enumerate(keys.tolist())}, len(keys)
        own = [places.get(key, OTHER) for key in levels.keys_of(coded).tolist()]
        codes = np.array([*own, MISSING], np.int32)[coded.codes]
    cells = codes % (size + 2)  # which puts other and missing last
    table = _table(rows, rows.selection.expression(name), cells, size)
    table.common = 0 if keys is None else size
    return Counted(name, table, None, listed)


def _cells_of(values: Numbers, keys: Sequence[int] | None) -> NDArray[Any]:
    """Each value's place among `keys`, or else that for other or for missing."""
    cells = np.isnan(values).view(np.uint8)
    if keys:
        cells, hashes = cells + np.uint8(len(keys)), value_keys(values)
        for place, key in enumerate(keys):
            cells[hashes == key] = place
    return cells


def value_keys(values: Numbers) -> levels.Keys:
    return mixed((values + 0.0).view(np.uint64))  # type: ignore[no-any-return]


def _conditions(rows: Selected, name: str) -> list[Partition]:
    """The tables of a derived number's conditions, and of the sides of its bends."""
    selection, codes = rows.selection, value_keys(_CODES[:2]).tolist()
    sides = {x: rows.values(x) for x in derived.conditions_in(selection, name)}
    for term in derived.bends_in(selection.expression(name)):
        sides.setdefault(Call("<", (term, Number("0"))), (rows.values(term) < 0).astype(float))
    return [_table(rows, x, _cells_of(values, codes), 2) for x, values in sides.items()]


def _flags(pool: Pool, rows: Selected, names: list[str]) -> Steps[dict[str, list[int] | None]]:
    """The keys of the values of each number that has very few. None means that one is rare.

    Only numbers that no site can clear by itself have their values' hashes pooled.
    """
    if not pool.has_rules:
        return {}
    tallies, least = [_tally(rows.filled(name), pool.least) for name in names], pool.least
    own = np.array([_variety(*tally, least) for tally in tallies], np.int64).reshape(-1, 4)
    own[:, 0] = own[:, 0] if pool.is_pooled else [_has_a_rare(n, least) for _, n in tallies]
    (totals,) = yield from summed(own * [1, 1, pool.is_pooled, pool.is_pooled])
    flags: dict[str, list[int] | None] = {}
    doubtful = {}
    for name, tally, (odd, uncoded, varied, filled) in zip(names, tallies, totals, strict=True):
        if not uncoded:
            flags[name] = value_keys(_CODES).tolist()
        elif not pool.is_pooled:
            flags |= {name: None} if odd or _has_a_rare(tally[1], least) else {}
        elif filled >= least and (odd < least or not varied):
            doubtful[name] = value_keys(tally[0]), tally[1]

    def judged(found: list[tuple[levels.Keys, Any]]) -> list[list[int] | None]:
        few = (keys.tolist() * (len(keys) <= FEW_VALUES) for keys, _ in found)
        pairs = zip(few, found, strict=True)
        return [None if _has_a_rare(n, least) else sorted(keys) for keys, (_, n) in pairs]

    if doubtful:
        told = yield from levels.tallied(list(doubtful.values()), judged)
        flags |= zip(doubtful, told, strict=True)
    return flags


def _tally(values: Numbers, least: int) -> tuple[Numbers, Any]:
    """The different values and their counts, or only the first few if those show it is no flag."""
    different, counts = np.unique(values[:1024], return_counts=True)
    if len(different) > FEW_VALUES and counts.sum() - counts.max() >= least:
        return different, counts
    return np.unique(values, return_counts=True)


def _variety(values: Numbers, counts: Any, least: int) -> list[int]:
    """Rows without the commonest value; whether any is not 0, 1 or 2; whether many; and rows."""
    odd, is_uncoded = counts.sum() - counts.max(initial=0), not np.isin(values, _CODES).all()
    return [min(odd, least), is_uncoded, len(values) > FEW_VALUES, min(counts.sum(), least)]


def _has_a_rare(counts: Any, least: int) -> bool:
    """Whether values with these counts make a flag with a small side."""
    if len(counts) <= FEW_VALUES:
        return bool(is_small(counts, least).any())
    return bool(counts.sum() - counts.max() < min(least, counts.max()))


def with_moments(rows: Selected, columns: Sequence[Counted]) -> Steps[None]:
    """Fill in the mean and the sample variance of each column whose values may be summed."""
    columns = [each for each in columns if each.has_values]
    own = [total for each in columns for total in power_sums(rows.filled(each.name), each.name)]
    totals = iter((yield from summed_exactly(own)))
    for each, first, second in zip(columns, totals, totals, strict=True):
        assert each.values
        count = int(each.values.counts[0])
        each.mean = float(first / count)
        if count > 1:
            each.variance = max(float((second - first**2 / count) / (count - 1)), 0.0)


@np.errstate(over="ignore", invalid="ignore")
def power_sums(values: Numbers, name: str) -> tuple[Fraction, Fraction]:
    """The sum of the values and that of their squares.

    Squares are taken about these values' own mean, and the rest of the arithmetic is exact. So
    values such as 10^9 ± 0.01 lose no digits.
    """
    if not len(values):
        return Fraction(0), Fraction(0)
    offsets = values - values[0]
    offsets -= (mean := offsets.mean())
    if not max(abs(values[0]), math.sqrt(squares := np.square(offsets, out=offsets).sum())) < 1e150:
        raise CoveyError(f"`{name}` has values too large to square. Divide it by a large number.")
    total = (Fraction(values[0]) + Fraction(mean)) * len(values)
    return total, Fraction(squares) + total**2 / len(values)


def sort_categories(found: summary.Categories) -> None:
    found.categories = {text: found.categories[text] for text in in_order(list(found.categories))}
