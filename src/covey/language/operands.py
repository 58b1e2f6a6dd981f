"""Turning what users pass (values, constants, and nestings of them) into one placed value."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey.errors import CoveyError, mistake
from covey.ir import intrinsics as op
from covey.ir import trees
from covey.ir.bodies import Body
from covey.ir.conversion import to_array
from covey.ir.intrinsics import Intrinsic
from covey.ir.precision import WHY_64_BITS, is_wide
from covey.ir.program import Group
from covey.language import context
from covey.language.body_tracing import trace_body
from covey.language.values import Value, member_of, placement_of, vars_of
from covey.types import CLIENTS, SERVER, Federated, Placement, Struct, Tensor, Type
from covey.types.analysis import with_leaves
from covey.types.kinds import subject


def common_placement(tree: Any, verb: str) -> Placement | None:
    """The one placement of the values in `tree`, or None if none is placed."""
    context.builder()
    found = {placement_of(x): x.type for x in trees.split(tree)[1] if isinstance(x, Value)}
    if SERVER in found and CLIENTS in found:
        raise mistake(
            f"cannot {verb} {found[CLIENTS]} together with {found[SERVER]}",
            "The first is at the clients and the second at the server, so no party holds both.",
            "Send the server's value down with cv.broadcast, or bring the clients' up with cv.sum "
            "or cv.mean.",
        )
    return SERVER if SERVER in found else CLIENTS if CLIENTS in found else None


def gather(tree: Any, placement: Placement | None) -> Value:
    """The values and constants in `tree`, which are at `placement` or unplaced, as one value."""
    shell, found = trees.split(tree)
    if not any(isinstance(leaf, Value) for leaf in found):
        return _constant(tree, placement)
    parts = [
        _moved(x, placement) if isinstance(x, Value) else _constant(x, placement) for x in found
    ]
    vars = tuple(var for part in parts for var in vars_of(part))
    member = with_leaves(shell, map(member_of, parts))
    all_equal = all(isinstance(p.type, Federated) and p.type.all_equal for p in parts)
    return Value(member if placement is None else Federated(member, placement, all_equal), vars)


def conform(tree: Any, type: Type, placement: Placement | None, what: str) -> Value:
    """`tree` as a value of `type` at `placement`, its fields matched by name or by position."""
    try:
        parts = []
        for part, leaf, path in trees.flatten(_unzipped(tree), type):
            if not isinstance(part, Value):
                if not isinstance(leaf, Tensor):
                    raise CoveyError(f"{subject(path)} is a constant, where {leaf} is expected.")
                part = to_array(part, leaf, path)
            elif reason := leaf.refusal(member_of(part), path):
                raise CoveyError(reason)
            parts.append(part)
    except CoveyError as error:
        raise mistake(what, str(error), WHY_64_BITS * ("is float64" in str(error))) from None
    whole = gather(parts, placement)
    return Value(type if placement is None else whole.type.with_parts([type]), vars_of(whole))


def apply_locally(
    intrinsic: Intrinsic,
    operands: Iterable[Group],
    member: Type,
    placement: Placement | None,
    bodies: Iterable[Body] = (),
    all_equal: bool = False,
    **settings: Any,
) -> Value:
    """Add an equation at `placement`. The server computes unplaced values, and holds them."""
    type = Federated(member, placement or SERVER, all_equal)
    vars = context.emit(intrinsic, operands, type, bodies, **settings)
    return Value(member if placement is None else type, vars)


def constant_body(constant: Any) -> tuple[Body, Type]:
    """A body of no arguments that returns `constant`, and its type."""
    try:
        type, parts = trees.describe(constant, trees.tensor_type)
        arrays = [to_array(part, trees.tensor_type(part)).copy() for part in parts]
    except CoveyError as error:
        raise mistake("cannot use this as a constant", str(error)) from None

    def compact(array: Any) -> Any:
        """One value throughout, as a total starts from, takes no room in the plan."""
        if array.size < 2:
            return array
        bits = array.reshape(-1).view(np.uint8)
        is_even = np.array_equal(bits[array.itemsize :], bits[: -array.itemsize])
        return jnp.full(array.shape, array.flat[0], array.dtype) if is_even else array

    body, _ = trace_body(lambda: list(map(compact, arrays)), [], "constant", wide=is_wide(arrays))
    return body, type


def _constant(constant: Any, placement: Placement | None) -> Value:
    if not trees.split(constant)[1]:
        empty, _ = trees.split(constant)
        return Value(empty if placement is None else Federated(empty, placement, True), ())
    body, type = constant_body(constant)
    return apply_locally(op.MAP, [()], type, placement, [body], all_equal=True)


def _moved(value: Value, placement: Placement | None) -> Value:
    if placement is None or placement_of(value) is not None:
        return value
    type, vars = Federated(value.type, placement, all_equal=True), vars_of(value)
    return Value(type, vars if placement is SERVER else context.emit(op.BROADCAST, [vars], type))


def _unzipped(tree: Any) -> Any:
    """`tree` with every value that holds a struct opened into Python containers."""

    def unzip(leaf: Any) -> Any:
        member = member_of(leaf) if isinstance(leaf, Value) else None
        if not isinstance(member, Struct):
            return leaf
        return trees.assemble(Struct(member.fields), list(map(unzip, leaf._unzip())))

    return trees.mapped(unzip, tree)
