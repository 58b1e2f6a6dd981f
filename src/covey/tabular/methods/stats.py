"""Each column's counts, with its mean and variance or its categories, and what else is asked."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np

from covey.errors import first_of
from covey.privacy.accounting import Charge
from covey.tabular import spec, summary
from covey.tabular.audit import Partition
from covey.tabular.methods import bins
from covey.tabular.methods.columns import Counted, counted, sort_categories, with_moments
from covey.tabular.methods.correlations import correlations
from covey.tabular.methods.method import Answer, Found, Method
from covey.tabular.methods.noisy_stats import NoisyStats
from covey.tabular.methods.quantiles import quantiles
from covey.tabular.methods.survival import survival
from covey.tabular.pool import Pool
from covey.tabular.selection import Selection
from covey.tabular.sums import Steps, collected, known, summed, together

_MAPS, _BITS = 4096, 24  # of the sketch of distinct values


class Stats(Method, frozen=True, tag="stats"):
    about = (
        "each column's missing values, mean, spread, quantiles, histogram or counts by category, "
        "and correlations and survival curves"
    )
    wishes: spec.Stats = spec.Stats()

    def charges(self, multiplier: float) -> list[Charge]:
        return [Charge(multiplier)]

    def in_words(self, selection: Selection) -> Iterator[str]:
        wishes = self.wishes
        yield (
            "for each column, its missing values, and its mean and spread or its categories' counts"
        )
        if wishes.quantiles:
            yield "quantiles of each number, each of which is some row's value"
        if wishes.bins:
            yield f"a histogram of each number, in {wishes.bins} bins"
        if wishes.correlations:
            yield "the correlation of each pair of numbers"
        if wishes.distinct:
            yield f"how many different values there are of {first_of(spec.names(wishes.distinct))}"
        if curve := wishes.survival:
            yield f"a survival curve of {curve.time} until {curve.event}"

    def prepare(self, pool: Pool) -> Steps[Answer]:
        if pool.rules.noise:
            return NoisyStats(pool, self.wishes)
        wishes, kinds = self.wishes, pool.rows.selection.kinds
        columns = yield from counted(pool, pool.rows, [rows := pool.set_of(pool.rows)])
        count = pool.require(rows)
        pool.notes += _on_suppression(pool, columns)
        yield from pool.settle()
        numbers = [columns[name] for name in pool.rows.selection.of_kind("number")]
        shown = [each for each in numbers if each.has_values]
        _, ends, ranked, curve, *distinct = yield from together(
            with_moments(pool.rows, shown),
            _extremes(pool, shown),
            _quantiles(pool, shown, wishes.quantiles),
            survival(pool, rows, wishes.survival) if wishes.survival else known(None),
            *(_distinct(pool, name) for name in spec.names(wishes.distinct)),
        )
        histograms, matrix = yield from together(
            _histograms(pool, rows, shown, ends, wishes.bins) if wishes.bins else known({}),
            correlations(pool, numbers) if wishes.correlations else known(np.zeros((0, 0))),
        )
        found = {name: each.summarised(kinds[name].kind) for name, each in columns.items()}
        for name in pool.rows.selection.of_kind("category"):
            if not kinds[name].categories:
                sort_categories(found[name])
        for name in (each.name for each in numbers):
            values = ranked.get(name) or [None] * len(wishes.quantiles)
            found[name].quantiles = dict(
                zip(map("{:g}".format, wishes.quantiles), values, strict=True)
            )
            found[name].min, found[name].max = ends.get(name, (None, None))
            found[name].histogram = histograms.get(name)
        for name, estimate in zip(spec.names(wishes.distinct), distinct, strict=True):
            found[name].distinct = estimate
        names = [each.name for each in numbers][: len(matrix)]
        pairs = {a: dict(zip(names, matrix[i].tolist(), strict=True)) for i, a in enumerate(names)}
        result = summary.Summary(len(pool.sites), count, found, correlations=pairs, survival=curve)
        return Found({"statistics": msgspec.to_builtins(result)})


def _on_suppression(pool: Pool, columns: dict[str, Counted]) -> Iterator[str]:
    for name in pool.rows.selection.of_kind("number"):
        if (each := columns[name]).withheld:
            yield (
                f"the mean and the other statistics of `{name}` are suppressed, since "
                f"{each.withheld}"
            )
    if names := [f"`{name}`" for name, each in columns.items() if each.table.hidden.any()]:
        yield (
            f"some counts of {first_of(names)} are suppressed, since they rest on {pool.few} or "
            "would give such a count by subtraction. Merge rare categories with `derive`, as in "
            "late=\"stage in ['III', 'IV']\", or leave out incomplete rows from the start."
        )


def _extremes(pool: Pool, columns: Sequence[Counted]) -> Steps[dict[str, Any]]:
    """Each column's least and greatest value, which one row decides and no masked sum can give."""
    if pool.has_rules or pool.rules.threshold or not columns:
        return {}
    filled = (pool.rows.filled(each.name) for each in columns)
    own = np.array([[x.min(initial=np.inf), -x.max(initial=-np.inf)] for x in filled])
    ends = yield from collected(own, lambda sent: np.min([*sent.values()], 0) * [1, -1])
    return {each.name: pair for each, pair in zip(columns, ends.tolist(), strict=True)}


def _quantiles(
    pool: Pool, columns: Sequence[Counted], shares: list[float]
) -> Steps[dict[str, Any]]:
    if shares and pool.has_rules and not pool.is_pooled:
        pool.notes.append("the quantiles are suppressed. Ask three sites or more, masked.")
        return {}
    counts = {c.name: int(c.values.counts[0]) for c in columns if c.values and shares}
    searches = (quantiles(pool.rows, name, n, shares, pool.least) for name, n in counts.items())
    found = dict(zip(counts, (yield from together(*searches)), strict=True))
    if any(None in values for values in found.values()):
        pool.notes.append(
            f"a quantile is suppressed unless {pool.least} rows lie on each side of it, "
            "up to the next"
        )
    return found


def _histograms(
    pool: Pool, rows: Partition, columns: Sequence[Counted], ends: dict[str, Any], count: int
) -> Steps[dict[str, summary.Histogram]]:
    """Each spans the stated range, or the values, or else three deviations either way."""
    selected, edges, tables = pool.rows, {}, {}
    for each in columns:
        name, mean, reach = each.name, each.mean or 0, 3 * math.sqrt(each.variance or 0)
        limits = selected.selection.kinds[name].range or ends.get(name)
        low, high = limits or (mean - reach, mean + reach)
        edges[name] = bins.edges(low, high, count)
        labels = selected.labelled(bins.cells(selected.numbers(name), edges[name]), count + 3)
        about = f"the histogram of `{name}`", selected.selection.sources([name])
        tables[name] = Partition("table", *about, labels, count + 3)
    yield from pool.check([rows, *tables.values()])
    yield from pool.settle()
    hidden = {name: int(t.total - t.counts[~t.hidden].sum()) for name, t in tables.items()}
    return {n: bins.histogram(edges[n], t.shown()[:-1], hidden[n]) for n, t in tables.items()}


def _distinct(pool: Pool, name: str) -> Steps[int | None]:
    """An estimate to about 1%, by Flajolet and Martin's sketch (1985). A row can show in it."""
    if pool.has_rules:
        pool.notes.append(f"`{name}` has no distinct count, since one row can change it (min_cell)")
        return None
    digests = pool.rows.cells.digests[name][pool.rows.kept]
    digests, own = digests[digests != 0], np.zeros((_BITS, _MAPS), np.int64)
    rarity = np.minimum(64 - np.frexp(digests.astype(float))[1], _BITS - 1).clip(0)
    own[rarity, digests % np.uint64(_MAPS)] = 1

    def likeliest(total: Any) -> int:
        set_bits, log = (total > 0).sum(1), 14.0
        chances = 0.5 ** np.minimum(np.arange(1, _BITS + 1), _BITS - 1) / _MAPS
        for step in range(40):
            with np.errstate(over="ignore"):
                gain = set_bits / np.expm1(math.exp(log) * chances) - (_MAPS - set_bits)
            log += np.sign(gain @ chances) * 8 * 0.5**step
        return round(math.exp(log))

    return (yield from summed(own, bits=16, then=likeliest))  # type: ignore[no-any-return]
