"""Fitting a user's function to the values that an operation will give it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.bodies import Body
from covey.ir.conversion import to_array
from covey.ir.precision import WHY_64_BITS, is_wide
from covey.ir.program import Group
from covey.language.body_tracing import name_of, trace_body
from covey.language.closures import frozen
from covey.language.constants import Constants
from covey.language.operands import conform, gather
from covey.language.python_bodies import DeclaredFunction
from covey.language.values import Value, member_of, vars_of
from covey.types import Placement, Struct, Tensor, Type
from covey.types.analysis import tensors

_OPERAND = object()


def make_body(
    function: Callable[..., Any],
    leading: Sequence[Type],
    args: Sequence[Any],
    placement: Placement | None,
    *,
    like: Type | None = None,
    batch: int | None = None,
) -> tuple[Body, Type, Group]:
    """The body for `function(*leading, *args)`, its result's type, and the variables in `args`.

    Constants among `args` reach a traced function as they are.
    """
    if isinstance(function, DeclaredFunction):
        return _declared(function, leading, args, placement)
    shell, found = trees.split(tuple(args))
    operands = gather(tuple(leaf for leaf in found if isinstance(leaf, Value)), placement)
    template = [_OPERAND if isinstance(leaf, Value) else leaf for leaf in found]
    as_it_is_now = frozen(function)

    def with_constants(*given: Any) -> Any:
        rest = iter(given[len(leading) :])
        filled = [next(rest) if leaf is _OPERAND else leaf for leaf in template]
        return as_it_is_now(*given[: len(leading)], *trees.unflatten(shell, filled))

    body, result = trace_body(
        with_constants,
        [*leading, *member_of(operands).parts],
        name_of(function),
        like=like,
        batch=batch,
        wide=is_wide(template),
        constants=Constants(function, template),
    )
    return body, result, vars_of(operands)


def make_step(
    step: Callable[..., Any],
    initial: Any,
    element: Type,
    args: Sequence[Any],
    placement: Placement | None,
    batch: int | None = None,
) -> tuple[Body, Any, Type, Group]:
    """The body for `state = step(state, element, *args)`, the first state, its type, and `args`.

    A Python number in `initial` takes the dtype and the shape that `step` gives it.
    """

    def fit(initial: Any) -> tuple[Body, Type, Type, Group]:
        state = _type_of(initial)
        body, result, operands = make_body(
            step, [state, element], args, placement, like=state, batch=batch
        )
        return body, state, result, operands

    if isinstance(step, DeclaredFunction) and step.body.parameters.parts:
        initial = _adapted(initial, step.body.parameters.parts[0])
    body, state, result, operands = fit(initial)
    if not state.accepts(result):
        initial = _adapted(initial, result)
        body, state, result, operands = fit(initial)
    if reason := state.refusal(result):
        raise mistake(
            f"`{name_of(step)}` must return a state of the type that it was given",
            reason,
            WHY_64_BITS * ("float64" in reason),
            "Start from a value of the type that it returns, or convert that with .astype.",
        )
    return body, initial, state, operands


def _type_of(tree: Any) -> Type:
    try:
        return trees.describe(
            tree,
            lambda x, path: member_of(x) if isinstance(x, Value) else trees.tensor_type(x, path),
        )[0]
    except CoveyError as error:
        raise mistake("cannot start from this value", str(error)) from None


def _adapted(initial: Any, result: Type) -> Any:
    """`initial` with its Python numbers made into the tensors that `result` has in their place."""
    if len(tensors(_type_of(initial))) != len(tensors(result)):
        return initial
    shell, found = trees.split(initial)
    wanted, adapted = iter(tensors(result)), []
    for leaf in found:
        parts = [next(wanted) for _ in tensors(_type_of(leaf))]
        if type(leaf) in (int, float) and parts[0].fixed_shape is not None:
            number = to_array(leaf, Tensor(parts[0].dtype))
            leaf = np.broadcast_to(number, parts[0].fixed_shape)
        adapted.append(leaf)
    return trees.unflatten(shell, adapted)


def _declared(
    function: DeclaredFunction,
    leading: Sequence[Type],
    args: Sequence[Any],
    placement: Placement | None,
) -> tuple[Body, Type, Group]:
    body = function.body
    declared = body.parameters.parts
    what = f"`{body.name}` is declared to take {', '.join(map(str, declared)) or 'nothing'}"
    if len(declared) != len(leading) + len(args):
        raise mistake(what, f"It is given {len(leading) + len(args)} arguments.")
    for wanted, given in zip(declared, leading, strict=False):
        if reason := wanted.refusal(given):
            raise mistake(what, reason)
    operands = conform(tuple(args), Struct.of(declared[len(leading) :]), placement, what)
    return body, body.result, vars_of(operands)
