"""Operations that move values: down to the clients, and up to the server, with or without noise."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from covey.errors import CoveyError, mistake, whole_number
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.checker import MAX_BOUND, MAX_MODULUS, batch_of, in_int64, is_weight, slices_of
from covey.ir.intrinsics import Intrinsic
from covey.ir.trees import Array
from covey.language import local
from covey.language.body_tracing import DeclaredFunction, name_of
from covey.language.operands import (
    apply_locally,
    common_placement,
    constant_body,
    gather,
    make_body,
    make_step,
)
from covey.language.values import Value, current_builder, emit, member_of, placement_of, vars_of
from covey.privacy.noise import LEAST_SHARE, share_grid
from covey.types import CLIENTS, SERVER, Federated, Struct, Tensor, Type, contains_only
from covey.types.analysis import leaves


def broadcast(value: Any) -> Value:
    """Send a value from the server to every client."""
    sent = _at_server(value, "broadcast")
    type = Federated(member_of(sent), CLIENTS, all_equal=True)
    return Value(type, emit(op.BROADCAST, [vars_of(sent)], type))


def select(table: Any, keys: Value, *, private: bool = False) -> Value:
    """Give each client `table[keys]`: its own rows of every array in the server's table.

    The keys go up in one exchange, and only those rows come down in the next. With `private`, the
    server learns no key, because it sends the whole table. A bad key leaves its client out.
    """
    table, keys = _at_server(table, "select from"), local.zip(keys)
    wanted, rows = member_of(keys), _rows(member_of(table))
    vector = isinstance(wanted, Tensor) and Tensor("int32", (None,)).accepts(wanted)
    if not isinstance(wanted, Tensor) or not vector or placement_of(keys) is not CLIENTS:
        raise mistake(f"cv.select takes keys of type {{int32[?]}}@CLIENTS, not {keys.type}")
    in_range = local.map(lambda k: jnp.all((k >= 0) & (k < rows)), keys)
    local.require(in_range, f"it gave cv.select a key outside 0 to {rows - 1}")
    if private:
        return local.map(_look_up, broadcast(table), keys)
    type = Federated(slices_of(member_of(table), wanted), CLIENTS)
    return Value(type, emit(op.SELECT, [vars_of(table), vars_of(keys)], type))


def _look_up(table: Any, keys: Any) -> Any:
    return jax.tree.map(lambda array: array[keys], table)


def _rows(table: Type) -> int:
    lengths = {t.shape[0] if isinstance(t, Tensor) and t.shape else None for _, t in leaves(table)}
    if len(lengths) != 1 or (rows := lengths.pop()) is None:
        raise mistake(
            f"cannot select from {table}", "A table's arrays all have one known number of rows."
        )
    return rows


def _at_server(value: Any, verb: str) -> Value:
    if common_placement(value, verb) is CLIENTS:
        raise mistake(
            f"cannot {verb} {local.zip(value).type}",
            "It is at the clients already, and only the server sends to them.",
            "Use it as it is, or bring it to the server first with cv.sum or cv.mean.",
        )
    return gather(value, SERVER)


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
    return Value(type, emit(op.SECURE_SUM, [vars_of(values)], type, [], **settings))


def upload(values: Any) -> Value:
    """Send each client's value up now. What is computed from the result runs at the server.

    That may be `map` and `require`, once for each client, and ends in an aggregation.
    """
    values = _at_clients(values, op.UPLOAD, "upload")
    type = Federated(member_of(values), CLIENTS)
    return Value(type, emit(op.UPLOAD, [vars_of(values)], type))


def collect(values: Any) -> Value:
    """All the clients' values, stacked along a new first axis. The server holds them at once."""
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


def noisy_sum(vector: Value, bound: float, multiplier: float, bands: int) -> Value:
    """The sum of the clipped vectors, to which the server adds noise."""
    type = Federated(member_of(vector), SERVER)
    total = emit(op.CLIPPED_SUM, [vars_of(vector)], type, bound=bound)
    settings = {"deviation": bound * multiplier, "bands": bands, "draw": _draw()}
    return Value(type, emit(op.NOISE, [total], type, [], **settings))


def noisy_secure_sum(vector: Value, bound: float, multiplier: float, threshold: int) -> Value:
    """The same, with the noise in shares, of which `threshold` make the whole."""
    each, member = multiplier / math.sqrt(threshold), member_of(vector)
    if each < LEAST_SHARE:
        raise mistake("shares of noise need a `noise_multiplier` above 0")
    settings: Any = {"bound": bound, "multiplier": each, "draw": _draw()}
    share = apply_locally(op.NOISY_SHARE, [vars_of(vector)], in_int64(member), CLIENTS, **settings)
    steps, zero = share_grid(each)
    assert isinstance(member, Tensor)

    def decode(codes: Array, count: Array) -> Array:
        return ((codes - count * zero) * (bound / steps)).astype(member.numpy)

    count = secure_sum(local.value(1, CLIENTS), bound=1, threshold=threshold)
    return local.map(decode, secure_sum(share, bound=2 * zero, threshold=threshold), count)


def noisy_steps(
    of_row: Callable[..., Any],
    step: Callable[..., Any],
    initial: Value,
    rows: Value,
    args: Any,
    **settings: Any,
) -> Value:
    """`step(state, sum, size, args)` repeated, on sums of `of_row(state, row, args, key)`."""
    if settings["steps"] >= 2**31:
        what = (
            f"a round may have fewer than 2**31 noisy steps, and this has {settings['steps']:.3g}"
        )
        raise mistake(what, "An epoch is 1 / `sample_rate` steps. Raise that, or set `steps`.")
    args, state = gather(args, CLIENTS), member_of(initial)
    (row,), given = member_of(rows).parts, member_of(args)

    key, size = Tensor("uint32", (2,)), Tensor("float32")
    first, summed, _ = make_body(of_row, [state, row, given, key], (), CLIENTS)
    second, _, _ = make_body(step, [state, summed, size, given], (), CLIENTS, like=state)
    if not (first.is_portable and second.is_portable):
        raise mistake(
            "privacy for each row needs a model in JAX, or one that covey converts",
            first.why_not_portable and f"covey {first.why_not_portable}.",
            "For a model that runs in Python, protect whole clients with cv.aggregators.gaussian.",
        )
    groups, bodies = map(vars_of, (initial, rows, args)), [first, second]
    return apply_locally(op.NOISY_STEPS, groups, state, CLIENTS, bodies, draw=_draw(), **settings)


def _draw() -> int:
    return next(current_builder().draws)
