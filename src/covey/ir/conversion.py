"""Making a Python value into an array of a given type, without changing what it means."""

from typing import Any

import numpy as np

from covey.errors import CoveyError, warn
from covey.ir import trees
from covey.ir.precision import needs_64_bits
from covey.ir.trees import Array
from covey.types import Tensor
from covey.types.kinds import COMPLEX, FLOATS, INTEGERS, subject


def to_array(value: Any, type: Tensor, path: str = "") -> Array:
    """`value` as a NumPy array of `type`, refused if that would change what it means."""
    try:
        given = np.asarray(value)
    except ValueError:
        raise CoveyError(f"{subject(path)} is ragged, where {type} is expected.") from None
    if given.dtype == object:
        raise CoveyError(f"{subject(path)} is {value!r:.60}, where {type} is expected.")
    found = trees.tensor_type(given, path)
    if not type.accepts(Tensor(type.dtype, found.shape)) or (
        given.size and found.dtype not in _convertible_to(type.dtype)
    ):
        raise CoveyError(f"{subject(path)} is {found}, where {type} is expected.")
    with np.errstate(over="ignore", invalid="ignore"):
        array = given.astype(type.numpy, copy=False)
        if found.dtype == type.dtype or not given.size:
            return array
        if type.dtype in INTEGERS | {"bool"}:
            lost = array != given
        else:
            lost = np.isfinite(given) & ~np.isfinite(array)
        if lost.any():
            raise CoveyError(f"{subject(path)} holds {given[lost][0]}, which {type.dtype} cannot.")
        is_meant = hasattr(value, "dtype") or needs_64_bits(given.astype(complex))
        if is_meant and not np.array_equal(array.astype(given.dtype), given, equal_nan=True):
            warn(
                f"{subject(path)} is {found.dtype} and was rounded to {type.dtype}. "
                f"Declare it as {found.dtype}, or convert it with .astype."
            )
    return array


def _convertible_to(dtype: str) -> frozenset[str]:
    if dtype == "str":
        return frozenset({"str"})
    return INTEGERS | FLOATS | {"bool"} | (COMPLEX if dtype in COMPLEX else frozenset())
