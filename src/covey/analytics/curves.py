"""Kaplan-Meier curves and the area under the ROC curve, from counts along an ordered grid."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.analytics.counts import MAX_BINS, bins_of, cell_zeros, counted, limits_of
from covey.analytics.pools import Pool, at_most, length_of, pool_of, zeros
from covey.analytics.suppression import is_small, shown_times
from covey.errors import mistake
from covey.ir.trees import Array
from covey.language import Value

Pair = Callable[[Any], tuple[Array, Array]] | None


def kaplan_meier(rows: Any, of: Pair = None, *, times: Any) -> Value:
    """Estimate a Kaplan-Meier survival curve on a grid of times, in one exchange.

    The curve is exact if `times` has every time that occurs, and too high if the grid is coarse.
    Rows with NaN are left out.

    A time is shown only if the events and the censored rows since the last time shown, and those
    still to come, each number 0 or at least `min_cell`. The curve is NaN at other times, and so are
    the counts of the intervals beside them.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects a tuple `(time, event)` from a batch of rows. The default is the
            batch itself. An event is a bool, 0 or 1, and any other value skips the round.
        times: The increasing times at which to estimate, at most 2^20 of them.

    Returns:
        At the server, for each time: `survival`, Greenwood's standard `error`, the `events` and
        `censored` rows since the time before, and the rows `at_risk` at the start of that interval.
        `hidden` is 0 if no time is suppressed, and otherwise counts the rows in no interval shown.

    Examples:
        One of four has the event at time 1, one is censored at 2, and one of two has it at 3.

        >>> @cv.federated("{<float32,bool>*}@CLIENTS")
        ... def curve(rows):
        ...     return cv.analytics.kaplan_meier(rows, times=[1, 2, 3])
        >>> found = curve([[(1, True), (2, False)], [(3, True), (5, False)]])
        >>> found["survival"].round(3).tolist()
        [0.75, 0.75, 0.375]
    """
    reason = "some events are neither 0 nor 1. Say which value is the event, as in `status == 2`."
    return survival_curve(pool_of(rows), of, times, reason)


def survival_curve(pool: Pool, of: Pair, times: Any, reason: str) -> Value:
    """Compute `kaplan_meier`. `reason` is the message for events that are neither 0 nor 1."""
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

    def finish(counts: Array, lacks_rows: Array, least: Array) -> Any:
        at_risk = jnp.maximum(counts.sum(0)[::-1].cumsum()[::-1], 0)[:-1]
        censored, events = counts[:, :-1]
        hazard = jnp.where(at_risk > 0, events / at_risk, 0)
        # Noisy counts may be negative. Let those errors cancel before making the curve monotone.
        survival = jnp.minimum.accumulate(jnp.cumprod(1 - hazard.clip(-1, 1)).clip(0, 1))
        doubt = jnp.where(at_risk > events, hazard / (at_risk - events), 0).cumsum()  # Greenwood's
        curve = {"survival": survival, "error": survival * jnp.sqrt(jnp.maximum(doubt, 0))}
        is_out = ~shown_times(counts, least) | lacks_rows
        follows_gap = jnp.append(is_small(counts.sum(), least) | lacks_rows, is_out[:-1])
        intervals = {"at_risk": at_risk, "events": events, "censored": censored}
        listed = jnp.where(is_out | follows_gap, 0, events + censored).sum()
        hidden = (counts.sum() - listed) * is_out.any()
        return (
            {name: pool.unless(is_out, x) for name, x in curve.items()}
            | {name: pool.unless(is_out | follows_gap, x) for name, x in intervals.items()}
            | {"hidden": pool.unless(is_small(hidden, least) | lacks_rows, hidden)}
        )

    own, odd = pool.totals(add, (cell_zeros(2, len(times) + 1), zeros()), reach=1)
    pool.require_none(pool.sum(odd if pool.noise else cv.map(jnp.minimum, odd, 1)), reason)
    return cv.map(finish, *pool.sum_unless(_has_small_cell, own), pool.pooled_least)


def auc(rows: Any, of: Pair = None, *, range: Any = (0, 1), bins: int = 1024) -> Value:
    """Compute the area under the ROC curve from histograms of the scores, in one exchange.

    Scores in one bin count as tied, and rows with NaN are left out.

    The result is NaN if fewer than `min_cell` rows are positive, or negative.

    Args:
        rows: The clients' rows: the argument that `algorithm` passes to its function, or a
            `{T*}@CLIENTS` in a federated function.
        of: Local code that selects a tuple `(score, is_positive)` from a batch of rows. The default
            is the batch itself.
        range: The lowest and highest score. A score outside it counts in the nearest bin.
        bins: The number of bins, at most 2^20.

    Examples:
        Three of the four pairs of a positive and a negative row are in the right order.

        >>> @cv.federated("{<float32,bool>*}@CLIENTS")
        ... def area(rows):
        ...     return cv.analytics.auc(rows)
        >>> float(area([[(0.1, False), (0.4, True)], [(0.6, False), (0.9, True)]]))
        0.75
    """
    pool, (low, high) = pool_of(rows), limits_of(range, ())
    pool.shape_of(of, parts=2)

    def add(total: Array, batch: Any, is_real: Array) -> Array:
        scores, labels = of(batch) if of else batch
        return with_scores(total, (scores - low) / (high - low), labels, is_real)

    def finish(counts: Array, lacks_rows: Array, least: Array) -> Array:
        return pool.unless(lacks_rows | is_small(counts.sum(1), least).any(), area(counts))

    own = pool.totals(add, cell_zeros(2, bins_of("bins", bins)), reach=1)
    return cv.map(finish, *pool.sum_unless(_has_small_cell, own), pool.pooled_least)


def _has_small_cell(counts: Array, least: Array) -> Array:
    return is_small(counts, least).any()


def with_scores(counts: Array, scores: Array, labels: Array, is_counted: Array) -> Array:
    """Add scores from 0 to 1 to the histograms of the negative and the positive rows."""
    cells = jnp.clip(scores * counts.shape[1], 0, counts.shape[1] - 1).astype(np.int32)
    return by_outcome(counts, cells, labels, is_counted & ~jnp.isnan(scores))


def shown(counts: Array, least: Array) -> Array:
    """Merge each outcome's small cells. If either is rare, hide both: one alone would mislead."""
    running, step = counts.cumsum(-1), jnp.maximum(least, 1).astype(counts.dtype)
    total = running[..., -1:]
    last = (total // step - 1) * step  # the last level before the jump to `total`
    rounded = jnp.minimum((running + step // 2) // step * step, last)
    stepped = jnp.where(2 * running >= last + total, total, rounded) * (total >= step)
    merged = jnp.diff(jnp.where(least > 1, stepped, running), prepend=0)
    return merged * neither_is_rare(counts, least)


def neither_is_rare(counts: Array, least: Array) -> Array:
    totals = counts.sum(1)
    return ((totals == 0) | (totals >= least)).all()


def by_outcome(counts: Array, cells: Array, outcome: Array, is_counted: Array) -> Array:
    sides = jnp.stack([outcome <= 0, outcome > 0], 1)  # NaN is on neither side
    return counted(counts, cells[:, None], sides & is_counted[:, None])


def area(counts: Array) -> Array:
    negatives, positives = counts.astype(np.float64)
    pairs = negatives.sum() * positives.sum()
    return jnp.clip((positives * (negatives.cumsum() - negatives / 2)).sum() / pairs, 0, 1)
