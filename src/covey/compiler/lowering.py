"""Replace sums, means, minima and maxima by `aggregate`, with their checks around it."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir import outcome
from covey.ir.intrinsics import Intrinsic
from covey.ir.program import Builder, Equation, Program, Var
from covey.ir.trees import Array
from covey.language import Value, totals
from covey.language.aggregation import aggregate_as
from covey.language.local import guard
from covey.language.tracing import trace
from covey.types import Federated, Struct, Tensor
from covey.types.analysis import tensors
from covey.types.kinds import INTEGERS

# Takes a value for each group of an equation's operands, and returns its results.
Replacement = Callable[..., Any]


def _sum(values: Value) -> Value:
    types = tensors(values.type)
    _require_finite(values, op.SUM)
    finish = functools.partial(totals.finish, types=types)
    result, fits = aggregate_as(
        "sum", values, totals.zeros(types), totals.add, totals.merge, finish
    )
    cv.require(fits, outcome.overflow(op.SUM))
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
        guard(cv.map(is_weight, weight[0]), outcome.BAD_WEIGHT, values)
    zero = totals.zeros(types), np.float64(0)
    (result, fits), weighed = aggregate_as(
        "mean", (values, weight), zero, accumulate, totals.merge, report
    )
    cv.require(weighed, outcome.NO_WEIGHT)
    cv.require(fits, outcome.overflow(op.MEAN))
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
        guard(cv.map(has_no_nan, values), outcome.not_a_number(intrinsic), values)
    zero = list(map(neutral, types)), False
    result, anyone = aggregate_as(intrinsic.name, values, zero, accumulate, merge, lambda x: x)
    cv.require(anyone, outcome.no_clients(intrinsic))
    return result


def _require_finite(values: Value, intrinsic: Intrinsic, weight: Value | None = None) -> None:
    if not all(type.dtype in INTEGERS for type in tensors(values.type)):
        finite = cv.map(totals.all_finite, values)
        guard(finite, outcome.not_finite(intrinsic), (values, weight), spoils_total=True)


def screen_secure_sum(values: Value, bounds: tuple[int, ...], **_: Any) -> tuple[()]:
    """The check that a client makes before it takes part in a secure sum."""

    def in_range(arrays: Sequence[Array]) -> Array:
        limits = [min(b, np.iinfo(x.dtype).max) for x, b in zip(arrays, bounds, strict=True)]
        within = [(x >= 0) & (x <= x.dtype.type(b)) for x, b in zip(arrays, limits, strict=True)]
        return jnp.array([flags.all() for flags in within]).all()

    cv.require(cv.map(in_range, values), outcome.OUT_OF_BOUNDS)
    return ()


REDUCTIONS: dict[Intrinsic, Callable[..., Value]] = {
    op.SUM: _sum,
    op.MEAN: _mean,
    op.MIN: functools.partial(_extreme, op.MIN),
    op.MAX: functools.partial(_extreme, op.MAX),
}

RUNTIME = frozenset(op.INTRINSICS.values()) - REDUCTIONS.keys()


def lower(
    program: Program,
    supported: Collection[Intrinsic] = RUNTIME,
    replacements: Mapping[Intrinsic, Replacement] = REDUCTIONS,
) -> Program:
    """`program` with only `supported` intrinsics, or an error that lists each line with another.

    A replacement may use intrinsics that are replaced in turn. A secure sum is never replaced. It
    only gains a range check, unless it adds noisy shares, about which a failed check would leak.
    """
    if op.SECURE_SUM in replacements:
        raise mistake("a secure sum cannot be replaced, since that would drop its guarantee")
    draws = [e.settings["draw"] for e in program.equations if e.is_random]
    builder = Builder(first_draw=max(draws, default=-1) + 1)
    traced: dict[Any, Program] = {}
    refused = []
    shares = {e.results[0] for e in program.equations if e.intrinsic is op.NOISY_SHARE}

    def expand(equation: Equation, body: Replacement, left: Mapping[Intrinsic, Any]) -> list[Var]:
        groups = tuple(_zipped(group) for group in equation.operands)
        identity = (equation.intrinsic, groups, *equation.settings.items())
        if identity not in traced:
            inner = trace(lambda *values: body(*values, **equation.settings), groups)
            traced[identity] = lower(inner, supported, left)
        return list(builder.inline(traced[identity], equation.reads, equation.source))

    renamed: dict[Var, Var] = {}
    for original in program.equations:
        equation = original.reading(renamed)
        intrinsic = equation.intrinsic
        others = {i: body for i, body in replacements.items() if i is not intrinsic}
        if intrinsic in supported:
            if intrinsic is op.SECURE_SUM and not shares.issuperset(original.reads):
                expand(equation, screen_secure_sum, others)
            builder.equations.append(equation)
        elif intrinsic in replacements:
            results = expand(equation, replacements[intrinsic], others)
            old, new = (Struct.of(v.type for v in group) for group in (equation.results, results))
            if reason := old.refusal(new):
                what = f"the replacement for cv.{intrinsic} has the wrong type"
                raise mistake(what, reason, at=equation.source)
            renamed.update(zip(equation.results, results, strict=True))
        else:
            refused.append(f"{equation.source}: cv.{intrinsic}")
    if refused:
        raise mistake(f"this back end cannot run all of `{program.name}`", *refused, at="")
    outputs = tuple(renamed.get(var, var) for var in program.outputs)
    return replace(program, equations=tuple(builder.equations), outputs=outputs)


def _zipped(group: tuple[Var, ...]) -> Federated:
    return Federated(Struct.of(var.type.member for var in group), group[0].type.placement)
