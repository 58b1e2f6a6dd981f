"""The variables that a user's function closes over."""

import contextlib
import inspect
from types import CellType, FunctionType
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.ir import trees
from covey.ir.precision import is_wide


def frozen(function: Any) -> Any:
    """`function` with the variables that it names as they are now, for when it runs again later."""
    if not inspect.isfunction(function):
        return function
    cells = list(function.__closure__ or ())
    for position, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            cells[position] = CellType(cell.cell_contents)
    scope = dict(function.__globals__)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def names_large_integers(function: Any) -> bool:
    """Whether `function` names NumPy integers that JAX would wrap round in 32-bit mode."""
    try:
        names = inspect.getclosurevars(function)
        _, values = trees.split([*names.nonlocals.values(), *names.globals.values()])
    except (TypeError, ValueError, CoveyError):  # no plain function, or no plain values
        return False
    return any(
        isinstance(x, np.ndarray | np.integer)
        and x.dtype.kind in "iu"
        and is_wide(x)
        and bool((x != x.astype(np.int32)).any())
        for x in values
    )
