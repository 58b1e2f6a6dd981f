"""Operations that stay at one placement: running local code, constants, keys and conditions."""

from collections.abc import Callable, Sequence
from typing import Any

from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.language.body_tracing import name_of
from covey.language.operands import apply_locally, common_placement, gather, make_body
from covey.language.values import Value, current_builder, member_of, placement_of, vars_of
from covey.types import Federated, Placement, Struct, Tensor


def map(function: Callable[..., Any], *args: Any) -> Value:
    """Run `function` wherever `args` are: at each client, or at the server.

    An argument is a value, a constant, or any nesting of those in tuples, lists and dicts.
    """
    name_of(function)
    placement = common_placement(args, "compute on")
    if not any(isinstance(leaf, Value) for leaf in trees.split(args)[1]):
        raise mistake(
            "cv.map was given no federated value, so it cannot tell where to run",
            "Pass it an argument of the program, or use cv.eval(function, placement).",
        )
    return _map_at(function, args, placement)


def eval(function: Callable[[], Any], placement: Placement) -> Value:
    """Run a function of no arguments at each client, or at the server."""
    return _map_at(function, (), _checked(placement))


def value(constant: Any, placement: Placement) -> Value:
    """Place a constant or an unplaced value. A constant is part of the plan, and is not sent."""
    if common_placement(constant, "place") is not None:
        raise mistake(
            "cv.value takes a constant or an unplaced value, but this one already has a placement",
            "To move it, use cv.broadcast, or an aggregation such as cv.sum.",
        )
    return gather(constant, _checked(placement))


def zip(values: Any) -> Value:
    """One value from a tuple, list or dict of values at one placement. Operations do this too."""
    return gather(values, common_placement(values, "zip"))


def key(placement: Placement) -> Value:
    """A new JAX random key, different for each call, each party and each round."""
    draw = next(current_builder().draws)
    return apply_locally(op.KEY, [], Tensor("uint32", (2,)), _checked(placement), draw=draw)


def require(condition: Value, reason: str) -> None:
    """Leave out each client where `condition` is false. At the server, void the whole run."""
    condition = zip(condition)
    if member_of(condition) != Tensor("bool") or not isinstance(reason, str):
        raise mistake(
            f"cv.require takes one bool and a reason, not {condition.type} and {reason!r}",
            "Reduce an array of conditions with cv.map(jnp.all, conditions).",
        )
    guard(condition, reason, ())


def guard(condition: Value, reason: str, guarded: Any, spoils_total: bool = False) -> None:
    """`require`, in the exchange in which `guarded` is ready."""
    at = placement_of(condition)
    groups = [vars_of(condition), vars_of(gather(guarded, at))]
    apply_locally(op.REQUIRE, groups, Struct(), at, reason=reason, spoils_total=spoils_total)


def _map_at(function: Callable[..., Any], args: Sequence[Any], at: Placement | None) -> Value:
    body, result, operands = make_body(function, [], args, at)
    same = body.is_pure and all(var.type.all_equal for var in operands)
    return apply_locally(op.MAP, [operands], result, at, [body], all_equal=same)


def _checked(placement: Any) -> Placement:
    return Federated(Struct(), placement).placement


Value._map = staticmethod(map)  # which arithmetic on values calls
