"""The statistics of a table: one round's program, and the summary of what it found."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from msgspec.structs import replace

from covey import analytics
from covey import language as cv
from covey.analytics.curves import survival_curve
from covey.analytics.pools import Pool
from covey.analytics.sketches import as_words, blank_sketch, strings_in, with_strings
from covey.errors import CoveyError
from covey.ir.trees import Array
from covey.language import Value
from covey.runs.checkpoint import RoundRecord
from covey.tabular import spec, summary
from covey.tabular.cells import HELD_OUT, MISSING, UNLABELLED, USED
from covey.tabular.readings import WORD, Survey
from covey.tabular.schema import (
    MOST_FOUND,
    Column,
    Schema,
    case_in_doubt,
    cased_among,
    codes_in_doubt,
    in_order,
    text_key,
)
from covey.tabular.spec import Stats

_FINE = 4096  # steps
METRIC = "statistics"
_MOST_TEXTS = 8192  # in all columns and at all sites together


def with_events(schema: Schema, wish: spec.SurvivalEntry) -> Schema:
    """`schema` with the event column's `positive` values among its listed categories."""
    column, positive = schema.columns[wish.event], spec.texts(wish.positive)
    if not positive:
        low, high = column.range or (0, 1)
        if column.kind != "number" or (schema.clip and (low < 0 or high > 1)):
            raise CoveyError(_which_event(wish.event))
        return schema
    if len(_places(wish, column.categories or [])) < len(positive):
        listed = [*(column.categories or ()), *positive]
        spellings = {text_key(text, cased_among(listed)): text for text in listed}
        column = Column("category", list(spellings.values()), missing=column.missing)
    return replace(schema, columns=schema.columns | {wish.event: column})


def _places(wish: spec.SurvivalEntry, categories: list[str]) -> list[int]:
    """The positions of the `positive` values among `categories`."""
    cased = cased_among(categories)
    keys = {text_key(text, cased) for text in spec.texts(wish.positive)}
    return [i for i, text in enumerate(categories) if text_key(text, cased) in keys]


def _which_event(column: str) -> str:
    return (
        f"`{column}` has values other than 0 and 1. In `survival`, say which value is the event, "
        'as positive = 2 or positive = "yes".'
    )


class Curve:
    """A survey's survival curve: its part of the program, and the summary of its result."""

    def __init__(self, wish: spec.SurvivalEntry, reading: Survey) -> None:
        self._wish, self._reading, self._steps = wish, reading, wish.steps

    def statistic(
        self, pool: Pool, values: Callable[[Any], Array], codes: Callable[[Any], Array]
    ) -> Value:
        """`values` and `codes` give a batch's numbers and listed categories."""
        numbers, event = list(self._reading.schema.of_kind("number")), self._wish.event

        def times(batch: Any) -> Array:
            return values(batch)[:, numbers.index(self._wish.time)]

        def of(batch: Any) -> tuple[Array, Array]:
            if event in numbers:
                return times(batch), values(batch)[:, numbers.index(event)]
            listed = self._reading.listed
            code = codes(batch)[:, list(listed).index(event)]
            is_event = jnp.isin(code, np.array(_places(self._wish, listed[event])))
            return times(batch), jnp.where(jnp.isnan(code), np.nan, is_event)

        if not pool.noise:  # with which times are clipped to their range
            advice = "Correct them, or list their values under `missing`."
            negative = analytics.count(pool, lambda batch: times(batch) < 0)
            pool.require_none(negative, f"some rows have a `{self._wish.time}` below 0. {advice}")
        parts = 1 if pool.noise else -(-_FINE // self._steps)  # since noise adds up over steps
        return survival_curve(pool, of, self._times(parts), _which_event(event))

    def summary(self, found: dict[str, Any], events: Any) -> summary.Survival:
        """`events` has the statistics of the event's column."""
        if isinstance(events, summary.Categories) and not events.hidden:
            counts = list(events.categories.values())
            if not any(counts[i] for i in _places(self._wish, list(events.categories))):
                what = f"no row's `{self._wish.event}` is {spec.texts(self._wish.positive)}"
                raise CoveyError(f"{what}. In `survival`, give the event's value as `positive`.")
        parts = (len(found["survival"]) - 1) // self._steps
        starts = np.r_[0, 1 : len(found["survival"]) : parts]
        fields = {name: found[name][::parts] for name in ("survival", "error", "at_risk")}
        fields |= {n: np.add.reduceat(found[n], starts).tolist() for n in ("events", "censored")}
        return summary.Survival(self._times(1), hidden=round(found["hidden"]), **fields)

    def _times(self, parts: int) -> list[float]:
        every = self._wish.every
        return [float(f"{step * every / parts:.12g}") for step in range(self._steps * parts + 1)]


@dataclass(frozen=True)
class Surveyor:
    """Builds a survey's program, and summarises its result.

    With no `requested` from [stats], it finds only what a model's preparation needs.
    """

    reading: Survey
    requested: Stats | None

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
        shares = self.requested.quantiles if self.requested else []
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
        if self.requested and (wish := self.requested.survival):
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
        if self.requested is None:
            return found
        shares, bins = self.requested.quantiles, self.requested.bins
        if pool.noise and (shares or self.requested.correlations):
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
        if self.requested.correlations:
            found["correlations"] = analytics.correlations(pool, _values)
        if wish := self.requested.survival:
            found["survival"] = Curve(wish, self.reading).statistic(pool, _values, _codes)
        return found

    def _texts(self, pool: Pool) -> Value:
        """Count the unlisted categories in a sketch, from the tally rows that sites append."""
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
    """A count as a whole number of at least 0, since noise makes it fractional or negative."""
    return max(round(count), 0)
