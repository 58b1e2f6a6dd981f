"""Kaplan-Meier curves and the area under the ROC curve, from counts along an ordered grid."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.analytics.counts import MAX_BINS, bins_of, cell_zeros, counted, limits_of, merged
from covey.analytics.pools import Pool, at_most, length_of, pool_of, zeros
from covey.errors import mistake
from covey.ir.trees import Array
from covey.language import Value

Pair = Callable[[Any], tuple[Array, Array]] | None


def kaplan_meier(rows: Any, of: Pair = None, *, times: Any) -> Value:
    """From pairs of a time and whether an event ended it: `survival` and its `error` at `times`.

    `events` and `censored` count up to each time from the one before, and `at_risk` at its start.
    The curve lacks any rows that are `hidden`. An event is a bool, or 0 or 1.
    """
    reason = "some events are neither 0 nor 1. Say which value is the event, as in `status == 2`."
    return survival_curve(pool_of(rows), of, times, reason)


def survival_curve(pool: Pool, of: Pair, times: Any, reason: str) -> Value:
    """`reason` is given if some events are neither 0 nor 1."""
    at_most("the number of `times`", length_of(times), MAX_BINS)
    times = np.asarray(times)
    is_grid = times.dtype.kind in "fiu" and times.ndim == 1 and len(times)
    if not is_grid or not np.isfinite(times).all() or (times[1:] <= times[:-1]).any():
        raise mistake("`times` must be a list of rising numbers")
    pool.shape_of(of, parts=2)

    def add(total: Any, batch: Any, is_real: Array) -> Any:
        time, event = of(batch) if of else batch
        grid = times.astype(time.dtype if time.dtype.kind == "f" else float)
        is_real &= ~jnp.isnan(time) & ~jnp.isnan(event)
        is_odd = is_real & (event != 0) & (event != 1)
        counts = by_outcome(total[0], jnp.searchsorted(grid, time), event, is_real & ~is_odd)
        return counts, total[1] + is_odd.sum()

    def hide(total: Any, least: Array) -> Any:
        (counts, odd), sent = total, shown(total[0], least)
        hidden = (counts.sum() - sent.sum()) * (least > 1)
        return sent, hidden, odd if pool.noise else jnp.minimum(odd, 1)

    def finish(counts: Array, hidden: Array) -> Any:
        at_risk = jnp.maximum(counts.sum(0)[::-1].cumsum()[::-1], 0)[:-1]
        censored, events = counts[:, :-1]
        hazard = jnp.where(at_risk > 0, events / at_risk, 0)
        # Noise may make any count negative, which must cancel before the curve is made to fall.
        survival = jnp.minimum.accumulate(jnp.cumprod(1 - hazard.clip(-1, 1)).clip(0, 1))
        doubt = jnp.where(at_risk > events, hazard / (at_risk - events), 0).cumsum()  # Greenwood's
        curve = {"survival": survival, "error": survival * jnp.sqrt(jnp.maximum(doubt, 0))}
        return curve | {
            "at_risk": at_risk,
            "events": events,
            "censored": censored,
            "hidden": hidden,
        }

    own = pool.totals(add, (cell_zeros(2, len(times) + 1), zeros()), reach=1)
    counts, hidden, odd = pool.sum(pool.hiding(hide, own))
    pool.require_none(odd, reason)
    return cv.map(finish, counts, hidden)


def auc(rows: Any, of: Pair = None, *, range: Any = (0, 1), bins: int = 1024) -> Value:
    """From pairs of a score and whether the row is positive. Scores in one bin count as tied."""
    pool, (low, high) = pool_of(rows), limits_of(range, ())
    pool.shape_of(of, parts=2)

    def add(total: Array, batch: Any, is_real: Array) -> Array:
        scores, labels = of(batch) if of else batch
        return with_scores(total, (scores - low) / (high - low), labels, is_real)

    own = pool.totals(add, cell_zeros(2, bins_of("bins", bins)), reach=1)
    return cv.map(area, pool.sum(pool.hiding(shown, own)))


def with_scores(counts: Array, scores: Array, labels: Array, is_counted: Array) -> Array:
    """The negatives' and the positives' histograms, with these scores from 0 to 1 added."""
    cells = jnp.clip(scores * counts.shape[1], 0, counts.shape[1] - 1).astype(np.int32)
    return by_outcome(counts, cells, labels, is_counted & ~jnp.isnan(scores))


def shown(counts: Array, least: Array) -> Array:
    """Both outcomes' merged cells, or neither's if one is rare: one alone would mislead."""
    return merged(counts, least) * neither_is_rare(counts, least)


def neither_is_rare(counts: Array, least: Array) -> Array:
    totals = counts.sum(1)
    return ((totals == 0) | (totals >= least)).all()


def by_outcome(counts: Array, cells: Array, outcome: Array, is_counted: Array) -> Array:
    sides = jnp.stack([outcome <= 0, outcome > 0], 1)  # of which NaN is on neither
    return counted(counts, cells[:, None], sides & is_counted[:, None])


def area(counts: Array) -> Array:
    negatives, positives = counts.astype(np.float64)
    pairs = negatives.sum() * positives.sum()
    return jnp.clip((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs, 0, 1)
