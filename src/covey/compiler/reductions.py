"""Sums, means, minima and maxima, written as `aggregate` with their checks around it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.ir import intrinsics as op
from covey.ir import reasons
from covey.ir.intrinsics import Intrinsic
from covey.ir.trees import Array
from covey.language import Value, totals
from covey.language.aggregation import aggregate_as
from covey.language.local import guard
from covey.types import Tensor
from covey.types.analysis import tensors
from covey.types.kinds import INTEGERS


def _sum(values: Value) -> Value:
    types = tensors(values.type)
    _require_finite(values, op.SUM)
    finish = functools.partial(totals.finish, types=types)
    result, fits = aggregate_as(
        "sum", values, totals.zeros(types), totals.add, totals.merge, finish
    )
    cv.require(fits, reasons.overflow(op.SUM))
    return result


def _mean(values: Value, weight: Value | None = None) -> Value:
    types = tensors(values.type)

    def accumulate(total: Any, given: Any) -> Any:
        (sums, mass), (arrays, weight) = total, given
        weight = weight[0] if weight else None
        return totals.add(sums, arrays, weight), mass + (1 if weight is None else weight)

    def report(total: Any) -> Any:
        sums, mass = total
        return totals.finish([x / mass.astype(x.dtype) for x in sums], types), mass > 0

    def is_weight(weight: Array) -> Array:
        return jnp.isfinite(weight) & (weight >= 0)

    _require_finite(values, op.MEAN, weight)
    if weight is not None:
        guard(cv.map(is_weight, weight[0]), reasons.BAD_WEIGHT, values)
    zero = totals.zeros(types), np.float64(0)
    (result, fits), weighed = aggregate_as(
        "mean", (values, weight), zero, accumulate, totals.merge, report
    )
    cv.require(weighed, reasons.NO_WEIGHT)
    cv.require(fits, reasons.overflow(op.MEAN))
    return result


def _extreme(intrinsic: Intrinsic, values: Value) -> Value:
    least = intrinsic is op.MIN
    pick = jnp.minimum if least else jnp.maximum

    def neutral(type: Tensor) -> Array:
        if type.dtype in INTEGERS:
            limit: Any = np.iinfo(type.numpy).max if least else np.iinfo(type.numpy).min
        else:
            limit = np.inf if least else -np.inf
        return np.full(type.fixed_shape or (), limit, type.numpy)

    def merge(first: Any, second: Any) -> Any:
        return list(map(pick, first[0], second[0])), first[1] | second[1]

    def accumulate(total: Any, arrays: Any) -> Any:
        return merge(total, (arrays, True))

    def has_no_nan(arrays: Sequence[Array]) -> Array:
        return ~jnp.array([jnp.isnan(x).any() for x in arrays]).any()

    types = tensors(values.type)
    if not all(type.dtype in INTEGERS for type in types):
        guard(cv.map(has_no_nan, values), reasons.not_a_number(intrinsic), values)
    zero = list(map(neutral, types)), False
    result, anyone = aggregate_as(intrinsic.name, values, zero, accumulate, merge, lambda x: x)
    cv.require(anyone, reasons.no_clients(intrinsic))
    return result


def _require_finite(values: Value, intrinsic: Intrinsic, weight: Value | None = None) -> None:
    if not all(type.dtype in INTEGERS for type in tensors(values.type)):
        finite = cv.map(totals.all_finite, values)
        guard(finite, reasons.not_finite(intrinsic), (values, weight), spoils_total=True)


def screen_secure_sum(values: Value, bounds: tuple[int, ...], **_: Any) -> tuple[()]:
    """The check that a client makes before it takes part in a secure sum."""

    def in_range(arrays: Sequence[Array]) -> Array:
        limits = [min(b, np.iinfo(x.dtype).max) for x, b in zip(arrays, bounds, strict=True)]
        within = [(x >= 0) & (x <= x.dtype.type(b)) for x, b in zip(arrays, limits, strict=True)]
        return jnp.array([flags.all() for flags in within]).all()

    cv.require(cv.map(in_range, values), reasons.OUT_OF_BOUNDS)
    return ()


REDUCTIONS: dict[Intrinsic, Callable[..., Value]] = {
    op.SUM: _sum,
    op.MEAN: _mean,
    op.MIN: functools.partial(_extreme, op.MIN),
    op.MAX: functools.partial(_extreme, op.MAX),
}
