"""Local code that is not traced: any Python function with declared types."""

import functools
from collections.abc import Callable
from typing import Any

from covey import types
from covey.backends.python import PythonBody
from covey.errors import mistake
from covey.ir.bodies import DeclaredBody
from covey.language.body_tracing import name_of
from covey.types import Struct, Tensor, Type, contains_only, parse


class DeclaredFunction:
    """Local code with declared types. Called directly, it is just `function`."""

    def __init__(self, function: Callable[..., Any], body: DeclaredBody) -> None:
        functools.update_wrapper(self, function)
        self._function, self.body = function, body

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)


def python(
    *parameters: str | Type, returns: str | Type
) -> Callable[[Callable[..., Any]], DeclaredFunction]:
    """Declare a function for `map`, `reduce` or `sequence_map` that runs as plain Python.

    It gets NumPy copies of its arguments, and a sequence as a list. Its result is checked.
    """
    takes, gives = [as_type(parameter) for parameter in parameters], as_type(returns)
    if not contains_only(Struct.of(takes), Struct, Tensor, types.Sequence) or not contains_only(
        gives, Struct, Tensor
    ):
        raise mistake(
            "a Python body takes tensors, structs and sequences, and returns tensors and structs",
            'It runs at one party, so write "float32" where a program has "{float32}@CLIENTS".',
        )
    return lambda function: DeclaredFunction(
        function, PythonBody(name_of(function), Struct.of(takes), gives, function)
    )


def as_type(type: str | Type) -> Type:
    return type if isinstance(type, Type) else parse(type)
