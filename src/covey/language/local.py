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
    """Runs a function where its arguments are: at each client, or at the server.

    Type: `<(T -> U),{T}@CLIENTS> -> {U}@CLIENTS`, and likewise at the server.

    JAX traces the function, unless it is declared with `cv.python`. Sizes written `?` are symbolic,
    so Python cannot branch on them: compare one as `jnp.asarray(x.shape[0]) == 1`. If the function
    traces only when some sizes are equal, as in `x @ y`, they must be equal at run time too. For an
    empty array, the function is traced again.

    Args:
        function: The local code, from arrays to arrays, or to tuples and dicts of them.
        *args: Values at one placement and constants, nested in any tuples, lists and dicts. At
            least one must be a value. Constants reach `function` unchanged.

    Examples:
        >>> @cv.federated("{int32[?]}@CLIENTS")
        ... def scaled_totals(readings):
        ...     return cv.map(lambda x, scale: scale * x.sum(), readings, 10)
        >>> print(*scaled_totals([[1, 2, 3], [4]]))
        60 40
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
    """Runs a function of no arguments at each client, or at the server.

    Type: `( -> T) -> T@SERVER`, and likewise at the clients.

    Args:
        function: The local code, as for `cv.map`.
        placement: `cv.SERVER` or `cv.CLIENTS`.

    Examples:
        >>> import jax.numpy as jnp
        >>> @cv.federated()
        ... def first_weights():
        ...     return cv.eval(lambda: jnp.zeros(3), cv.SERVER)
        >>> first_weights().tolist()
        [0.0, 0.0, 0.0]
    """
    return _map_at(function, (), _checked(placement))


def value(constant: Any, placement: Placement) -> Value:
    """Places a constant at the server, or at every client.

    Type: `T -> T@SERVER`, or `T -> T@CLIENTS`.

    A constant is part of the program's code, so it is not sent in each round.

    Args:
        constant: A number, an array, a value with no placement, or a tuple, list or dict of those.
        placement: `cv.SERVER` or `cv.CLIENTS`.

    Examples:
        >>> @cv.federated()
        ... def count_clients():
        ...     return cv.sum(cv.value(1, cv.CLIENTS))
        >>> print(count_clients.using(clients=3)())
        3
    """
    if common_placement(constant, "place") is not None:
        raise mistake(
            "cv.value takes a constant or an unplaced value, but this one already has a placement",
            "To move it, use cv.broadcast, or an aggregation such as cv.sum.",
        )
    return gather(constant, _checked(placement))


def zip(values: Any) -> Value:
    """Joins several values at one placement into a single value that holds a struct.

    Type: `<{T}@CLIENTS,{U}@CLIENTS> -> {<T,U>}@CLIENTS`, and likewise at the server.

    Every operation zips its own arguments, so this is seldom needed. To unzip a value, index or
    unpack it.

    Args:
        values: A tuple, list or dict of values and constants.

    Examples:
        >>> @cv.federated("{int32}@CLIENTS", "{float32}@CLIENTS")
        ... def joined(rows, loss):
        ...     return cv.zip({"rows": rows, "loss": loss})
        >>> joined.type.result
        {<rows=int32,loss=float32>}@CLIENTS
    """
    return gather(values, common_placement(values, "zip"))


def key(placement: Placement) -> Value:
    """Makes a JAX random key that differs for each use, party, round and seed.

    Type: `-> {uint32[2]}@CLIENTS`, or `-> uint32[2]@SERVER`.

    The key is a hash of the seed, the round, the client's position in the population and the place
    in the program. So it repeats exactly, and is no secret from anyone who knows the seed. Calling
    a program directly repeats its keys until `.using(seed=...)` changes the seed, whereas each call
    from another program draws new ones.

    Traced code that draws from NumPy's or Python's generators is refused, because every client
    would get the same draw. A generator that the code creates itself is not detected, and gives a
    constant.

    Args:
        placement: `cv.SERVER` or `cv.CLIENTS`.

    Examples:
        >>> import jax
        >>> @cv.federated()
        ... def draw():
        ...     return cv.map(jax.random.uniform, cv.key(cv.CLIENTS))
        >>> first, second = draw.using(clients=2)()
        >>> print(first == second, draw.using(clients=2)() == [first, second])
        False True
    """
    draw = next(current_builder().draws)
    return apply_locally(op.KEY, [], Tensor("uint32", (2,)), _checked(placement), draw=draw)


def require(condition: Value, reason: str) -> None:
    """Leaves out each client where a condition is false. At the server, it voids the run.

    Type: `{bool}@CLIENTS -> <>`, and likewise at the server.

    A client that is *left out* counts in no aggregation of this exchange or of later ones, though
    it still counts in earlier ones. Its results are `None`, and its state does not advance. A
    direct call warns about it, and a job records the reason in its history.

    When a run of a program is *void*, a direct call raises `cv.CoveyError`. A job skips the round,
    and neither the server's state nor any client's advances.

    Args:
        condition: One boolean at each client, or at the server.
        reason: The text to report where the condition is false.

    Examples:
        >>> import warnings
        >>> @cv.federated("{int32}@CLIENTS")
        ... def total(counts):
        ...     cv.require(counts >= 0, "its count is negative")
        ...     return cv.sum(counts)
        >>> with warnings.catch_warnings(action="ignore", category=cv.CoveyWarning):
        ...     print(total([1, -50, 2]))
        3
    """
    condition = zip(condition)
    if member_of(condition) != Tensor("bool") or not isinstance(reason, str):
        raise mistake(
            f"cv.require takes one bool and a reason, not {condition.type} and {reason!r}",
            "Reduce an array of conditions with cv.map(jnp.all, conditions).",
        )
    guard(condition, reason, ())


def guard(condition: Value, reason: str, guarded: Any, spoils_total: bool = False) -> None:
    """Like `require`, but checked in the exchange in which the value `guarded` is computed."""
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
