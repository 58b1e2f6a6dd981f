"""Checking Python data against a program's types on the way in, and shaping its results."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from covey import types
from covey.data import Clients
from covey.data.table import Table
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.precision import needs_64_bits
from covey.ir.program import Program
from covey.ir.trees import to_array
from covey.language.tracing import placed_parts
from covey.types import CLIENTS, SERVER, Federated, Struct, Tensor, Type
from covey.types.analysis import leaves, tensors, with_leaves
from covey.types.kinds import subject


def infer_type(argument: Any, name: str) -> Federated:
    """An argument's type: a list is at the clients, with `?` where sizes differ, else at SERVER."""
    if isinstance(argument, Clients):
        return argument.type
    try:
        if not isinstance(argument, list):
            return Federated(_member_type(argument), SERVER)
        if not argument:
            raise CoveyError("It has no clients.")
        members = list(map(_member_type, argument))
        by_path = [dict(leaves(member)) for member in members]
        if any(fields.keys() != by_path[0].keys() for fields in by_path):
            raise CoveyError("The clients' values differ in their fields.")
        common = [_common([fields[path] for fields in by_path]) for path in by_path[0]]
        return Federated(with_leaves(members[0], common), CLIENTS)
    except CoveyError as error:
        advice = 'Declare the types, as in @cv.federated("{float32[?]}@CLIENTS").'
        raise mistake(f"cannot tell the type of `{name}`", str(error), advice) from None


def _member_type(value: Any) -> Type:
    return trees.type_of(_lists_as_arrays(value))


def _lists_as_arrays(value: Any) -> Any:
    """Replaces each list of Python numbers with an empty array of its shape and dtype."""
    if type(value) is dict:
        return {key: _lists_as_arrays(part) for key, part in value.items()}
    if type(value) is tuple:
        return tuple(map(_lists_as_arrays, value))
    items = trees.split(value)[1] if isinstance(value, list) else None
    if items is None or not all(type(item) in (bool, int, float, str) for item in items):
        return value
    try:
        shape = np.shape(value)
    except ValueError:
        raise CoveyError("It holds a list whose items differ in shape.") from None
    dtypes = [trees.tensor_type(item) for item in items] or [Tensor("bool")]
    common = _common(dtypes)
    is_wide = common.dtype == "float32" and needs_64_bits(np.array(items, np.float64))
    return np.empty(shape, np.float64 if is_wide else common.numpy)


def _common(types: Any) -> Tensor:
    shapes = [type.shape for type in types]
    if len(set(map(len, shapes))) > 1:
        raise CoveyError("The clients' arrays differ in their number of dimensions.")
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    dtypes = {type.dtype for type in types}
    numbers = dtypes - {"bool"} or dtypes
    if numbers == {"int32", "float32"}:  # as in [1, 2.5]
        return Tensor("float32", tuple(shape))
    return Tensor(
        "str" if "str" in dtypes else np.result_type(*(Tensor(d).numpy for d in numbers)).name,
        tuple(shape),
    )


def read_arguments(
    program: Program, args: Sequence[Any], clients: int | None
) -> tuple[list[Any], list[str]]:
    """A value for each input (a list, for one at the clients), and the clients' names."""
    parts = []
    for (name, type), arg in zip(program.parameters.fields, args, strict=True):
        what = f"`{program.name}` takes {type} as `{name}`"
        try:
            parts += [(what, *part) for part in placed_parts(arg, type)]
        except CoveyError as error:
            raise mistake(what, str(error)) from None
    names = _names(program, [(w, value) for w, value, type, _ in parts if _varies(type)], clients)
    inputs = []
    for what, value, type, path in parts:
        try:
            inputs += _read(value, type, path, names)
        except CoveyError as error:
            raise mistake(what, str(error)) from None
    return inputs, names


def shape_result(type: Type, outputs: Iterable[Any], counted: Sequence[bool]) -> Any:
    """The Python value of `type`. At the clients that is a list, with None for one left out."""
    remaining = iter(outputs)

    def build(part: Type) -> Any:
        if isinstance(part, Struct):
            return trees.assemble(part, list(map(build, part.parts)))
        member = part.member if isinstance(part, Federated) else part
        values = [next(remaining) for _ in leaves(member)]
        if not isinstance(part, Federated) or part.placement is not CLIENTS:
            return _member(member, values)
        return [
            _member(member, [value[i] for value in values]) if counts else None
            for i, counts in enumerate(counted)
        ]

    return build(type)


def _member(type: Type, values: Sequence[Any]) -> Any:
    def plain(leaf: Type, value: Any) -> Any:
        if isinstance(leaf, types.Sequence):
            return [_member(leaf.element, element) for element in value]
        return np.array(value)[()]

    return trees.unflatten(type, map(plain, (leaf for _, leaf in leaves(type)), values))


def _varies(type: Type) -> bool:
    return isinstance(type, Federated) and not type.all_equal


def _names(program: Program, given: list[tuple[str, Any]], clients: int | None) -> list[str]:
    """The clients' names, from the arguments that differ between clients."""
    names = None
    for what, value in given:
        if isinstance(value, Mapping | str | bytes) or not hasattr(value, "__len__"):
            advice = "Give a list with an item for each client."
            raise mistake(what, f"It is given a {type(value).__name__}.", advice)
        if getattr(value, "ndim", None) == 0:
            raise mistake(what, "It is given one number.", "Give a list with one for each client.")
        if clients is not None and len(value) != clients:
            raise mistake(what, f"It is given {len(value)} clients, but there are {clients}.")
        clients = len(value)
        names = list(value.names) if isinstance(value, Clients) else names
    if clients is None and any(e.placement is CLIENTS for e in program.equations):
        raise mistake(
            f"no argument of `{program.name}` says how many clients there are",
            f"Call it as {program.name}.using(clients=3)(...).",
        )
    return names or list(map(str, range(clients or 0)))


def _read(value: Any, type: Type, path: str, names: list[str]) -> list[Any]:
    if not isinstance(type, Federated):
        return [parties[0] for parties in _read_members([value], type, path, [""])]
    if type.all_equal:
        once = _read(value, type.member, path, names)
        return [[leaf] * len(names) for leaf in once] if type.placement is CLIENTS else once
    if isinstance(value, Clients) and str(value.type) == str(type):
        return [value.rows_of(range(len(value)))]
    return _read_members(list(value), type.member, path, [f"At client {n}: " for n in names])


def _read_members(members: list[Any], type: Type, path: str, labels: list[str]) -> list[list[Any]]:
    """For each leaf of `type`, its value at each party."""
    by_party = []
    for member, label in zip(members, labels, strict=True):
        try:
            by_party.append([_read_leaf(*part) for part in trees.flatten(member, type, path)])
        except CoveyError as error:
            raise CoveyError(f"{label}{error}") from None
    by_leaf = [[party[i] for party in by_party] for i in range(len(leaves(type)))]
    for values in by_leaf:
        if values and isinstance(values[0], tuple):  # columns
            table = Table.joining(values)
            values[:] = map(table.rows, range(len(values)))
    return by_leaf


def _read_leaf(value: Any, type: Type, path: str) -> Any:
    """Reads a tensor as an array, and a sequence as a tuple of columns or, if ragged, a list."""
    if isinstance(type, Tensor):
        return to_array(value, type, path)
    (element,) = type.parts
    shapes = [tensor.fixed_shape for tensor in tensors(element)]
    stackable = bool(shapes) and None not in shapes
    if stackable and not (isinstance(value, list) and isinstance(element, Struct)):
        return _read_columns(trees.flatten(value, element, path))
    if isinstance(value, Mapping | str) or not isinstance(value, Iterable):
        raise CoveyError(f"{subject(path)} is not a list, where {type} is expected.")
    elements = [_read_element(item, element, path) for item in value]
    if not stackable:
        return elements
    columns = [[item[i] for item in elements] for i in range(len(shapes))]
    return _read_columns((c, t, path) for c, t in zip(columns, tensors(element), strict=True))


def _read_element(item: Any, type: Type, path: str) -> tuple[Any, ...]:
    arrays = [_read_leaf(*part) for part in trees.flatten(item, type, path)]
    open_ended = zip(arrays, tensors(type), strict=True)
    if len({len(x) for x, tensor in open_ended if (tensor.shape or ())[:1] == (None,)}) > 1:
        raise CoveyError("The arrays of one element differ in length, so they are no batch.")
    return tuple(arrays)


def _read_columns(parts: Iterable[tuple[Any, Type, str]]) -> tuple[Any, ...]:
    columns = []
    for value, row, path in parts:
        (tensor,) = tensors(row)
        shape = tensor.fixed_shape or ()
        empty = isinstance(value, list) and not value
        given = np.empty((0, *shape), tensor.numpy) if empty else value
        columns.append(to_array(given, Tensor(tensor.dtype, (None, *shape)), path))
    if len({len(column) for column in columns}) > 1:
        raise CoveyError(f"Its columns differ in length: {[len(column) for column in columns]}.")
    return tuple(columns)
