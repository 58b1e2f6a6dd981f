"""A table's Kaplan-Meier curve, which is computed in finer steps than it is shown in."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from msgspec.structs import replace

from covey import analytics
from covey.analytics.curves import survival_curve
from covey.analytics.pools import Pool
from covey.errors import CoveyError
from covey.ir.trees import Array
from covey.language import Value
from covey.studies import spec
from covey.tables import summary
from covey.tables.readings import Survey
from covey.tables.schema import Column, Schema, cased_among, text_key

_FINE = 4096  # steps


def with_events(schema: Schema, wish: spec.SurvivalEntry) -> Schema:
    """Values that are `positive` become listed categories, unless the job has listed them all."""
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
    """Of those that are `positive`."""
    cased = cased_among(categories)
    keys = {text_key(text, cased) for text in spec.texts(wish.positive)}
    return [i for i, text in enumerate(categories) if text_key(text, cased) in keys]


def _which_event(column: str) -> str:
    return (
        f"`{column}` has values other than 0 and 1. In `survival`, say which value is the event, "
        'as positive = 2 or positive = "yes".'
    )


class Curve:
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
