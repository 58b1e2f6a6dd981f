"""Operations that combine the clients' values into one at the server."""

from collections.abc import Callable
from typing import Any

from covey.errors import CoveyError, mistake, whole_number
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.checker import MAX_BOUND, MAX_MODULUS, batch_of, in_int64, is_weight
from covey.ir.intrinsics import Intrinsic
from covey.language import local
from covey.language.body_tracing import DeclaredFunction, name_of
from covey.language.operands import (
    common_placement,
    constant_body,
    make_body,
    make_step,
)
from covey.language.values import Value, emit, member_of, vars_of
from covey.types import CLIENTS, SERVER, Federated, Struct, Tensor, Type, contains_only


def sum(values: Any) -> Value:
    """Adds up the clients' values, elementwise.

    Type: `{T}@CLIENTS -> T@SERVER`.

    Half-precision values are added in `float32`. A client with a NaN or an infinity is left out,
    and a total that overflows voids the run. `cv.require` explains both terms.

    Args:
        values: Numbers at the clients, in tensors of known shape or a struct of those.

    Examples:
        >>> @cv.federated("{int32[2]}@CLIENTS")
        ... def total(counts):
        ...     return cv.sum(counts)
        >>> total([[1, 2], [10, 20]]).tolist()
        [11, 22]
    """
    return _reduction(op.SUM, _at_clients(values, op.SUM, "sum"))


def mean(values: Any, weight: Value | None = None) -> Value:
    """Averages the clients' values, elementwise.

    Type: `{T}@CLIENTS -> T@SERVER`, or `<{T}@CLIENTS,{W}@CLIENTS> -> T@SERVER` with a weight.

    Half-precision values are added in `float32`. A client with a NaN, an infinity or a negative
    weight is left out, and a total weight of zero voids the run. `cv.require` explains both terms.

    Args:
        values: Floats at the clients, in tensors of known shape or a struct of those.
        weight: One number at each client, such as its count of rows. By default, clients count
            equally.

    Examples:
        >>> @cv.federated("{float32}@CLIENTS", "{int32}@CLIENTS")
        ... def pooled(means, rows):
        ...     return cv.mean(means, weight=rows)
        >>> print(pooled([1.0, 5.0], [3, 1]))
        2.0
    """
    values, weight = checked_mean(values, weight)
    return _reduction(op.MEAN, values) if weight is None else _reduction(op.MEAN, values, weight)


def checked_mean(values: Any, weight: Value | None) -> tuple[Value, Value | None]:
    """Checks the operands of a mean, and returns each as a single value."""
    values = _at_clients(values, op.MEAN, "average")
    if weight is None:
        return values, None
    at_clients = common_placement(weight, "weigh by") is CLIENTS
    weight = local.zip(weight)
    if not at_clients or not is_weight(member_of(weight)):
        raise mistake(
            f"cannot weigh a mean by {weight.type}",
            "A weight is one number at each client, such as its count of rows: {int32}@CLIENTS.",
            "Compute that with cv.map, or leave `weight` out.",
        )
    return values, weight


def min(values: Any) -> Value:
    """Takes the minimum of the clients' values, elementwise.

    Type: `{T}@CLIENTS -> T@SERVER`.

    A client with a NaN is left out, and the run is void if no client remains. `cv.require` explains
    both terms.

    Args:
        values: Real numbers at the clients, in tensors of known shape or a struct of those.

    Examples:
        >>> @cv.federated("{int32[2]}@CLIENTS")
        ... def lowest(readings):
        ...     return cv.min(readings)
        >>> lowest([[1, 8], [4, 2]]).tolist()
        [1, 2]
    """
    return _reduction(op.MIN, _at_clients(values, op.MIN, "take the minimum of"))


def max(values: Any) -> Value:
    """Takes the maximum of the clients' values, elementwise.

    Type: `{T}@CLIENTS -> T@SERVER`.

    A client with a NaN is left out, and the run is void if no client remains. `cv.require` explains
    both terms.

    Args:
        values: Real numbers at the clients, in tensors of known shape or a struct of those.

    Examples:
        >>> @cv.federated("{int32[2]}@CLIENTS")
        ... def highest(readings):
        ...     return cv.max(readings)
        >>> highest([[1, 8], [4, 2]]).tolist()
        [4, 8]
    """
    return _reduction(op.MAX, _at_clients(values, op.MAX, "take the maximum of"))


def secure_sum(values: Any, *, bound: Any = None, modulus: Any = None, threshold: int = 0) -> Value:
    """Adds up the clients' integers with secure aggregation (Bonawitz et al. 2017).

    Type: `{T}@CLIENTS -> U@SERVER`, where `U` is `T` in `int64`.

    Real sites mask their values, so that the server receives only the total in the clear. The
    compiler never turns this into a plain sum. A simulation checks the range and adds without
    masks, unless `cv.simulate` is given `masking=True`. A client with a value out of range is left
    out.

    Give either `bound` or `modulus`, as one number or as one for each array in `values`.

    Args:
        values: Integers at the clients, in tensors of known shape or a struct of those.
        bound: Values lie from 0 to `bound` inclusive, and the sum is exact. At most 2^40.
        modulus: Values lie from 0 to `modulus - 1`, and are added modulo it. At most 2^62.
        threshold: The fewest clients with which the sum has a result.

    Examples:
        >>> @cv.federated("{int32}@CLIENTS")
        ... def totals(counts):
        ...     return cv.secure_sum(counts, bound=9), cv.secure_sum(counts, modulus=10)
        >>> print(*totals([7, 8, 9]))
        24 4
    """
    values = _at_clients(values, op.SECURE_SUM, "securely sum")
    modular = modulus is not None
    if modular == (bound is not None):
        raise mistake("cv.secure_sum takes either bound= or modulus=")
    name, given, most = (
        ("modulus", modulus, MAX_MODULUS) if modular else ("bound", bound, MAX_BOUND)
    )
    limits = [given] * len(vars_of(values))
    if trees.open_node(given) is not None:
        try:
            limits = [limit for limit, _, _ in trees.flatten(given, member_of(values))]
        except CoveyError as error:
            raise mistake(f"`{name}` does not match {values.type}", str(error)) from None
    limits = [whole_number(name, limit, least=1 + modular) for limit in limits]
    if any(limit > most for limit in limits):
        raise mistake(f"`{name}` may be at most 2**{most.bit_length() - 1}")
    type = Federated(in_int64(member_of(values)), SERVER)
    bounds = tuple(limit - modular for limit in limits)
    settings = {"bounds": bounds, "modular": modular}
    settings["threshold"] = whole_number("threshold", threshold, least=0)
    return Value(type, emit(op.SECURE_SUM, [vars_of(values)], type, [], **settings))


def upload(values: Any) -> Value:
    """Sends each client's value to the server, which goes on to process it client by client.

    Type: `{T}@CLIENTS -> {T}@CLIENTS`.

    Use this to choose what travels, for example to decode a compressed update at the server.
    Whatever `cv.map` and `cv.require` compute from the result runs at the server, once for each
    client, and must end in an aggregation of the same exchange. Any other client value that they
    read is sent too, unless it depends only on constants and broadcasts. A `cv.python` function
    cannot take the result.

    Args:
        values: The value at the clients to send.

    Examples:
        >>> @cv.federated("{int8}@CLIENTS")
        ... def total(codes):
        ...     sent = cv.upload(codes)  # one byte from each client
        ...     return cv.sum(cv.map(lambda code: code.astype("float32") / 4, sent))
        >>> print(total([1, 2, 3]))
        1.5
    """
    values = _at_clients(values, op.UPLOAD, "upload")
    type = Federated(member_of(values), CLIENTS)
    return Value(type, emit(op.UPLOAD, [vars_of(values)], type))


def collect(values: Any) -> Value:
    """Brings all the clients' values to the server, stacked in the cohort's order.

    Type: `{T}@CLIENTS -> U@SERVER`, where `U` is `T` with a new first axis of unknown size.

    The server sees every client's value, and holds them all in memory at once. The run is void if
    no client remains.

    Args:
        values: Numbers at the clients, in tensors of known shape or a struct of those.

    Examples:
        >>> @cv.federated("{int32[2]}@CLIENTS")
        ... def stacked(pairs):
        ...     return cv.collect(pairs)
        >>> stacked([[1, 2], [3, 4], [5, 6]]).tolist()
        [[1, 2], [3, 4], [5, 6]]
    """
    values = _at_clients(values, op.COLLECT, "collect")
    type = Federated(batch_of(member_of(values)), SERVER)
    return Value(type, emit(op.COLLECT, [vars_of(values)], type))


def aggregate(
    values: Any,
    zero: Any,
    accumulate: Callable[[Any, Any], Any],
    merge: Callable[[Any, Any], Any],
    report: Callable[[Any], Any] = lambda total: total,
) -> Value:
    """Combines the clients' values with an aggregation of your own.

    Type: `<{T}@CLIENTS,A,(<A,T> -> A),(<A,A> -> A),(A -> R)> -> R@SERVER`.

    The runtime divides the clients into groups as it likes, accumulates each group from `zero`, and
    merges the groups' totals. JAX must be able to trace all three functions. Unlike `cv.sum`, this
    does not check for NaN or overflow.

    Args:
        values: The value at the clients.
        zero: The constant that each group starts from. Merging it must change nothing.
        accumulate: `accumulate(total, value)` adds one client's value to a total.
        merge: `merge(total, total)` joins two totals. It must be associative and commutative.
        report: `report(total)` gives the result. By default, the result is the total itself.

    Examples:
        >>> @cv.federated("{int32}@CLIENTS")
        ... def product(factors):
        ...     return cv.aggregate(factors, 1, lambda total, x: total * x, lambda a, b: a * b)
        >>> print(product([2, 3, 4]))
        24
    """
    return aggregate_as("aggregate", values, zero, accumulate, merge, report)


def aggregate_as(label: str, values: Any, zero: Any, *functions: Callable[..., Any]) -> Value:
    """Like `aggregate`, but shown as `label` in plans and messages."""
    values = _at_clients(values, op.AGGREGATE, "aggregate")
    if any(isinstance(leaf, Value) for leaf in trees.split(zero)[1]) or any(
        isinstance(function, DeclaredFunction) for function in functions
    ):
        raise mistake(
            "cv.aggregate takes a constant zero, and functions that JAX can trace",
            "Apply other values and Python bodies with cv.map, before or after it.",
        )
    accumulate, merge, report = functions
    accumulate_body, zero, total, _ = make_step(accumulate, zero, member_of(values), (), SERVER)
    merge_body, merged, _ = make_body(merge, [total, total], (), SERVER, like=total)
    if reason := total.refusal(merged):
        raise mistake(f"`{name_of(merge)}` must return a total of the type it was given", reason)
    report_body, result, _ = make_body(report, [total], (), SERVER)
    bodies = [constant_body(zero)[0], accumulate_body, merge_body, report_body]
    type = Federated(result, SERVER)
    return Value(type, emit(op.AGGREGATE, [vars_of(values)], type, bodies, label=label))


def _reduction(intrinsic: Intrinsic, values: Value, *weight: Value) -> Value:
    type = Federated(member_of(values), SERVER)
    operands = [vars_of(value) for value in (values, *weight)]
    return Value(type, emit(intrinsic, operands, type) if operands[0] else ())


def _at_clients(values: Any, intrinsic: Intrinsic, verb: str) -> Value:
    placement = common_placement(values, verb)
    zipped = local.zip(values)
    what = f"cannot {verb} {zipped.type}"
    if placement is not CLIENTS:
        raise mistake(
            what,
            f"cv.{intrinsic} takes one value from each client, and this is not at the clients.",
            "For the entries of one array, use local code, such as cv.map(jnp.sum, value).",
        )
    for reason in (*(d.refusal(zipped.type) for d in intrinsic.demands), _streams(zipped.type)):
        if reason:
            raise mistake(what, reason)
    return zipped


def _streams(type: Type) -> str | None:
    if contains_only(type, Federated, Struct, Tensor):
        return None
    return "It holds a sequence.\nReduce that to tensors first, with cv.reduce."
