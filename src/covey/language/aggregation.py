"""Operations that combine the clients' values into one at the server."""

from collections.abc import Callable
from typing import Any

from covey.errors import CoveyError, mistake, whole_number
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.checker import MAX_BOUND, MAX_MODULUS, batch_of, in_int64, is_weight
from covey.ir.intrinsics import Intrinsic
from covey.language import context, local
from covey.language.body_tracing import name_of
from covey.language.functions import make_body, make_step
from covey.language.operands import common_placement, constant_body
from covey.language.python_bodies import DeclaredFunction
from covey.language.values import Value, member_of, vars_of
from covey.types import CLIENTS, SERVER, Federated, Struct, Tensor, Type, contains_only


def sum(values: Any) -> Value:
    """Add up the clients' values, elementwise. A total that overflows is an error."""
    return _reduction(op.SUM, _at_clients(values, op.SUM, "sum"))


def mean(values: Any, weight: Value | None = None) -> Value:
    """Average the clients' values, elementwise, each with its weight if there is one."""
    values, weight = checked_mean(values, weight)
    return _reduction(op.MEAN, values) if weight is None else _reduction(op.MEAN, values, weight)


def checked_mean(values: Any, weight: Value | None) -> tuple[Value, Value | None]:
    """The operands of a mean, each as one value."""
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
    """The least of the clients' values, elementwise."""
    return _reduction(op.MIN, _at_clients(values, op.MIN, "take the minimum of"))


def max(values: Any) -> Value:
    """The greatest of the clients' values, elementwise."""
    return _reduction(op.MAX, _at_clients(values, op.MAX, "take the maximum of"))


def secure_sum(values: Any, *, bound: Any = None, modulus: Any = None, threshold: int = 0) -> Value:
    """Add up integers from 0 to `bound` as int64, or integers below `modulus` modulo it.

    Either limit is one number, or one for each array in `values`. Real sites mask them, so that
    the server learns only the total. With fewer than `threshold` clients, there is no result.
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
    return Value(type, context.emit(op.SECURE_SUM, [vars_of(values)], type, [], **settings))


def upload(values: Any) -> Value:
    """Send each client's value up now. What is computed from the result runs at the server.

    That may be `map` and `require`, once for each client, and ends in an aggregation.
    """
    values = _at_clients(values, op.UPLOAD, "upload")
    type = Federated(member_of(values), CLIENTS)
    return Value(type, context.emit(op.UPLOAD, [vars_of(values)], type))


def collect(values: Any) -> Value:
    """All the clients' values, stacked along a new first axis. The server holds them at once."""
    values = _at_clients(values, op.COLLECT, "collect")
    type = Federated(batch_of(member_of(values)), SERVER)
    return Value(type, context.emit(op.COLLECT, [vars_of(values)], type))


def aggregate(
    values: Any,
    zero: Any,
    accumulate: Callable[[Any, Any], Any],
    merge: Callable[[Any, Any], Any],
    report: Callable[[Any], Any] = lambda total: total,
) -> Value:
    """Combine the clients' values in your own way.

    Groups of clients each start from the constant `zero` and `accumulate(total, value)`. Groups
    are joined by `merge(total, total)`, and the result is `report(total)`. The grouping is the
    runtime's choice, so `zero` must be neutral and `merge` associative and commutative.
    """
    return aggregate_as("aggregate", values, zero, accumulate, merge, report)


def aggregate_as(label: str, values: Any, zero: Any, *functions: Callable[..., Any]) -> Value:
    """`aggregate`, to be shown to people as `label`."""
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
    return Value(type, context.emit(op.AGGREGATE, [vars_of(values)], type, bodies, label=label))


def _reduction(intrinsic: Intrinsic, values: Value, *weight: Value) -> Value:
    type = Federated(member_of(values), SERVER)
    operands = [vars_of(value) for value in (values, *weight)]
    return Value(type, context.emit(intrinsic, operands, type) if operands[0] else ())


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
