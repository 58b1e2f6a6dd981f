"""The statistics of a table: one round's program, and the summary of what it found."""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey import analytics
from covey import language as cv
from covey.analytics.hashing import as_words
from covey.analytics.pools import Pool
from covey.analytics.strings import blank_sketch, strings_in, with_strings
from covey.errors import CoveyError
from covey.ir.trees import Array
from covey.language import Value
from covey.runtime.checkpoint import RoundRecord
from covey.studies.spec import Stats
from covey.studies.survival import Curve
from covey.tables import summary
from covey.tables.cells import MISSING
from covey.tables.readings import WORD, Survey
from covey.tables.schema import MOST_FOUND, case_in_doubt, codes_in_doubt, in_order, text_key
from covey.tables.splits import HELD_OUT, UNLABELLED, USED

METRIC = "statistics"
_MOST_TEXTS = 8192  # in all columns and at all sites together


@dataclass(frozen=True)
class Surveyor:
    """With no `wishes`, it finds only what a model's preparation needs."""

    reading: Survey
    wishes: Stats | None

    def statistics(self, pool: Pool) -> dict[str, Any]:
        reading, roles = self.reading, np.array([USED, HELD_OUT, UNLABELLED])
        found = {"roles": analytics.count(pool, lambda batch: batch["role"][:, None] == roles)}
        if self._numbers:
            found |= self._of_numbers(pool)
        if self._others:
            found["filled"] = analytics.count(pool, lambda b: b["filled"] & _is_used(b))
        if listed := reading.listed:
            most = max(map(len, listed.values()))
            found["listed"] = analytics.category_counts(pool, _codes, categories=most)
        if reading.unlisted:
            found["texts"] = self._texts(pool)
        for i in range(len(reading.distinct)):
            found[f"distinct {i}"] = analytics.distinct(pool, functools.partial(_digests, column=i))
        return {METRIC: found}

    def summary(self, record: RoundRecord) -> summary.Summary:
        found = record[METRIC]
        rows, held_out, unlabelled = map(_whole, found["roles"])
        filled = dict(zip(self._others, map(_whole, found.get("filled", ())), strict=True))
        texts = self._decoded(found["texts"]) if self.reading.unlisted else {}
        columns: dict[str, Any] = {}
        shares = self.wishes.quantiles if self.wishes else []
        for name, column in self.reading.schema.columns.items():
            if column.kind == "number":
                columns[name] = _number(found, self._numbers.index(name), rows, shares)
                continue
            count, missing = filled[name], max(rows - filled[name], 0)
            if column.kind == "text":
                wanted = self.reading.distinct
                distinct = found[f"distinct {wanted.index(name)}"] if name in wanted else None
                columns[name] = summary.Texts(count, missing, 0, distinct and int(distinct))
            elif column.categories:
                each = _column(found["listed"], list(self.reading.listed).index(name))
                counts = dict(zip(column.categories, map(_whole, each["counts"]), strict=False))
                hidden, other = _whole(each["hidden"]), _whole(each["other"])
                columns[name] = summary.Categories(count - hidden, missing, hidden, counts, other)
            else:
                hidden = count - sum(texts[name].values())
                columns[name] = summary.Categories(count - hidden, missing, hidden, texts[name], 0)
        pairs = zip(self._numbers, found.get("correlations", ()), strict=False)
        curve = None
        if self.wishes and (wish := self.wishes.survival):
            events = None if record.get("epsilon") else columns[wish.event]
            curve = Curve(wish, self.reading).summary(found["survival"], events)
        return summary.Summary(
            record["clients"],
            rows,
            columns,
            held_out,
            unlabelled,
            record.get("reasons", {}),
            {name: dict(zip(self._numbers, row, strict=True)) for name, row in pairs},
            curve,
            record.get("epsilon"),
        )

    @property
    def _numbers(self) -> list[str]:
        return list(self.reading.schema.of_kind("number"))

    @property
    def _others(self) -> list[str]:
        return list(self.reading.schema.of_kind("category", "text"))

    def _of_numbers(self, pool: Pool) -> dict[str, Value]:
        columns = self.reading.schema.of_kind("number").values()
        stated = np.array([column.range or (np.nan, np.nan) for column in columns]).T
        found = {"moments": analytics.moments(pool, _values, range=stated if pool.noise else None)}
        if self.wishes is None:
            return found
        shares, bins = self.wishes.quantiles, self.wishes.bins
        if pool.noise and (shares or self.wishes.correlations):
            raise CoveyError("with an `epsilon`, [stats] can have only `bins` and `survival`")
        if shares:
            found["quantiles"] = analytics.quantiles(pool, _values, at=shares)
        if not (pool.noise or pool.secure):
            found["extremes"] = analytics.extremes(pool, _values)
        if bins:
            ends = (
                stated
                if pool.noise
                else cv.map(_limits, stated, {n: found[n] for n in found if n != "quantiles"})
            )
            found["histogram"] = analytics.histogram(pool, _values, range=ends, bins=bins)
        if self.wishes.correlations:
            found["correlations"] = analytics.correlations(pool, _values)
        if wish := self.wishes.survival:
            found["survival"] = Curve(wish, self.reading).statistic(pool, _values, _codes)
        return found

    def _texts(self, pool: Pool) -> Value:
        """The site's own code has tallied them, in a few rows after the table's."""
        capacity = min(4 * MOST_FOUND * len(self.reading.unlisted), _MOST_TEXTS)

        def add(sketch: Array, batch: Any, is_real: Array) -> Array:
            counts = (batch["count"] * is_real).astype(np.int64)
            return lax.cond(
                counts.any(),
                lambda: with_strings(sketch, as_words(batch["word"]), counts),
                lambda: sketch,
            )

        def finish(sketch: Array) -> Any:
            found = strings_in(sketch, capacity)
            return found | {"lost": sketch[0, :, 0].sum() - found["counts"].sum()}

        return cv.map(finish, pool.sum(pool.totals(add, blank_sketch(capacity, WORD))))

    def _decoded(self, found: Any) -> dict[str, dict[str, int]]:
        """Each column's counts, under the spelling that the sites use most."""
        if found["lost"]:
            raise CoveyError(
                "the sites have too many different categories to tell of. In [columns], list the "
                'categories that matter, or make a column with very many "text".'
            )
        columns = self.reading.unlisted
        counts: dict[str, dict[str, int]] = {name: {} for name in columns}
        for words, count in zip(found["words"], found["counts"], strict=True):
            word = np.array(words, "<u4").tobytes()
            if count and (column := int.from_bytes(word[:2])) < len(columns):
                counts[columns[column]][word[2:].rstrip(b"\0").decode(errors="replace")] = count
        return {name: _merged(name, each) for name, each in counts.items()}


def _merged(column: str, counts: dict[str, int]) -> dict[str, int]:
    if codes := codes_in_doubt([text] for text in counts):  # which may all be of different sites
        raise CoveyError(case_in_doubt(column, codes))
    firsts, merged = dict[str, str](), Counter[str]()
    for text, count in counts.items():
        merged[firsts.setdefault(text_key(text), text)] += count
    return {text: merged[text] for text in in_order(list(merged))}


def _is_used(batch: Any) -> Array:
    return (batch["role"] == USED)[:, None]


def _values(batch: Any) -> Array:
    return jnp.where(_is_used(batch), batch["numbers"], np.nan)


def _codes(batch: Any) -> Array:
    return jnp.where(_is_used(batch) & (batch["codes"] != MISSING), batch["codes"], np.nan)


def _digests(batch: Any, column: int) -> Array:
    digests = batch["digests"][:, column]
    return jnp.where(digests == 0, np.nan, (digests >> 11).astype(np.float64))


def _limits(stated: Array, found: Any) -> tuple[Array, Array]:
    """A histogram spans the stated range, or the values, or else three deviations either way."""
    moments, ends = found["moments"], found.get("extremes")
    limits = moments["mean"] + 3 * jnp.sqrt(moments["variance"]) * np.array([[-1], [1]])
    for better in (jnp.stack([ends["min"], ends["max"]]) if ends else np.nan, stated):
        limits = jnp.where(jnp.isnan(better), limits, better)
    low, high = jnp.nan_to_num(limits)
    return low, jnp.where(high > low, high, low + jnp.maximum(abs(low), 1))


def _number(found: Any, position: int, rows: int, shares: list[float]) -> summary.Numbers:
    moments = _column(found["moments"], position)
    count, hidden, variance = (
        _whole(moments["count"]),
        _whole(moments["hidden"]),
        moments["variance"],
    )
    counts = count, max(rows - count - hidden, 0), hidden
    numbers = summary.Numbers(*counts, moments["mean"], variance, variance and math.sqrt(variance))
    if "quantiles" in found:
        numbers.quantiles = dict(
            zip(map("{:g}".format, shares), found["quantiles"][position], strict=True)
        )
    if "extremes" in found:
        numbers.min, numbers.max = (found["extremes"][end][position] for end in ("min", "max"))
    if "histogram" in found:
        each = _column(found["histogram"], position)
        outside = (_whole(each[name]) for name in ("below", "above", "hidden"))
        numbers.histogram = summary.Histogram(
            each["edges"], [*map(_whole, each["counts"])], *outside
        )
    return numbers


def _column(statistic: dict[str, Any], position: int) -> dict[str, Any]:
    return {name: values[position] for name, values in statistic.items()}


def _whole(count: float) -> int:
    """Noise makes counts fractional, and may make them negative."""
    return max(round(count), 0)
