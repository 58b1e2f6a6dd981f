"""Local code that runs as plain Python. It travels only as a name, and an owner installs it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from covey import types
from covey.backends.jax.compat import as_set_globally
from covey.errors import CoveyError
from covey.ir import trees
from covey.ir.bodies import DeclaredBody, Saved
from covey.ir.trees import Array, to_array
from covey.types import Struct, Type, parse


class _Named(Saved, tag="python", frozen=True):
    """A Python body as saved. `name` ends in `#` and the body's digest, if it has one."""

    name: str
    parameters: str
    result: str


@dataclass(frozen=True, eq=False)
class PythonBody(DeclaredBody):
    """A body that calls any Python function on copies of its inputs, and checks the result's type.

    `frozen` is a hash of data that stays with the function, such as a base model.
    """

    saved_as = _Named
    function: Callable[..., Any]
    frozen: str = ""

    def __call__(self, *values: Any) -> Sequence[Array]:
        copies = [_copy(value, type) for value, type in zip(values, self.takes, strict=True)]
        with as_set_globally(jax.enable_x64):  # as the user has it
            result = self.function(*trees.unflatten(self.parameters, copies))
        parts = zip(trees.flatten(result, self.result, "result"), self.gives, strict=True)
        return [np.array(to_array(part, type, path)) for (part, _, path), type in parts]

    def saved(self) -> Saved:
        name = f"{self.name}#{self.frozen}" if self.frozen else self.name
        return _Named(name, str(self.parameters), str(self.result))

    @classmethod
    def load(cls, saved: _Named, name: str, jax_version: str) -> "PythonBody":
        name, _, frozen = saved.name.partition("#")

        def absent(*args: Any) -> None:
            raise CoveyError(f"the Python body `{name}` was stored only by name")

        if not isinstance(parameters := parse(saved.parameters), Struct):
            raise CoveyError(f"{parameters} stands where a struct type is expected.")
        return cls(name, parameters, parse(saved.result), absent, frozen)

    def forbidden(self) -> set[str]:
        return set()  # no code of its own travels

    @property
    def digest(self) -> str:
        return self.frozen

    @property
    def python_code(self) -> Mapping[str, Any]:
        return {self.name: self.function}

    def in_words(self, how: str = "") -> str:
        return f"the Python function {self.name}{how}"


def _copy(value: Any, type: Type) -> Any:
    if isinstance(type, types.Sequence):
        return [trees.unflatten(type.element, _copies(element)) for element in value]
    return _copies([value])[0]


def _copies(arrays: Iterable[Array]) -> list[Any]:
    return [np.array(array)[()] for array in arrays]
