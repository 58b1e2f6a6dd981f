"""The type that a Python argument stands for, when a program declares none."""

from typing import Any

import numpy as np

from covey.data import Clients
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.precision import needs_64_bits
from covey.types import CLIENTS, SERVER, Federated, Tensor, Type
from covey.types.analysis import leaves, with_leaves


def infer_type(argument: Any, name: str) -> Federated:
    """A list is at the clients, with `?` where their sizes differ. All else is at the server."""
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
    """A list of Python numbers is one array, 32 bits wide unless they need more."""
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
