"""The kind of step that changes each update by itself, and the vector that steps work on."""

import abc
import functools
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.errors import mistake
from covey.ir import trees
from covey.ir.precision import is_wide
from covey.ir.trees import Array
from covey.language import Value
from covey.language.values import member_of
from covey.types import (
    CLIENTS,
    SERVER,
    Federated,
    Placement,
    Tensor,
    Type,
    is_structure_of_floats,
    is_sum_compatible,
)
from covey.types.analysis import tensors

MAX_SIZE = 2**31 - 1


class Layout:
    """Where each array of `values` lies in a vector of float32, or of float64 if any is that."""

    def __init__(self, values: Value) -> None:
        self._type = member_of(values)
        if not (is_structure_of_floats(self._type) and is_sum_compatible(self._type)):
            raise mistake(
                f"an aggregator's steps take real floats of known shapes, not {values.type}",
                "Convert them with cv.map, or combine the others with cv.sum or cv.max.",
            )
        self._tensors = tensors(self._type)
        self.sizes = tuple(math.prod(tensor.fixed_shape or ()) for tensor in self._tensors)
        self.size = sum(self.sizes)
        self.vector = Tensor("float64" if is_wide(self._tensors) else "float32", (self.size,))
        if self.size > MAX_SIZE:
            what = f"an aggregator's steps take at most {MAX_SIZE:,} numbers, not {self.size:,}"
            raise mistake(what, "Freeze some weights, or aggregate them in several parts.")

    def joined(self, values: Value) -> Value:
        return cv.map(functools.partial(join, dtype=self.vector.numpy), values)

    def parted(self, vector: Value) -> Value:
        return cv.map(functools.partial(part, type=self._type), vector)

    def checked(self, vector: Any, maker: object, at: Placement) -> Value:
        """`vector`, unless a user's step has made something else of it."""
        found = vector.type if isinstance(vector, Value) else type(vector).__name__
        if isinstance(found, str) or not Federated(self.vector, at).accepts(found):
            what = f"{type(maker).__name__} must give an update of {Federated(self.vector, at)}"
            raise mistake(f"{what}, not {found}")
        return cv.zip(vector)


def join(tree: Any, dtype: Any) -> Array:
    """In local code, the arrays of `tree` end to end."""
    return jnp.concatenate([x.ravel().astype(dtype) for x in trees.split(tree)[1]])


def part(vector: Array, type: Type) -> Any:
    """In local code, the value of `type` that was joined into `vector`."""
    parts = tensors(type)
    ends = np.cumsum([math.prod(tensor.fixed_shape or ()) for tensor in parts])
    pieces = zip(jnp.split(vector, ends[:-1]), parts, strict=True)
    return trees.unflatten(type, (x.reshape(t.shape).astype(t.numpy) for x, t in pieces))


def step_name(part: object) -> str:
    """What messages call a step: for a built-in one, the function that made it."""
    kind = type(part)
    is_ours = kind.__module__.startswith("covey.")
    return re.sub("(?<=.)(?=[A-Z])", "_", kind.__name__).lower() if is_ours else kind.__name__


class Step(abc.ABC):
    """Changes each client's update, in the federated language.

    `state` is what the server remembers for it before the first round, or None.
    """

    state: Any = None

    @abc.abstractmethod
    def apply(
        self, update: Value, weight: Value, state: Any
    ) -> tuple[Value, Any, dict[str, Value]]:
        """The new update, the next state and metrics. An update is a vector for each client."""


def through(
    steps: Iterable[Step], update: Value, weight: Value, layout: Layout, reports: bool = True
) -> Value:
    for step in steps:
        name, state, keep = type(step).__name__, None, None
        if step.state is not None:
            state, keep = memory.recall(name, step.state, SERVER)
        result = step.apply(update, weight, state)
        if not (isinstance(result, tuple) and len(result) == 3 and isinstance(result[2], Mapping)):
            raise mistake(
                f"{name}.apply must return (update, state, metrics)", "Metrics may be {}."
            )
        update = layout.checked(result[0], step, CLIENTS)
        memory.report(result[2] if reports else {})
        if keep:
            keep(result[1])
        elif result[1] is not None:
            what = f"{name}.apply returns a state, but the step has none to start from"
            raise mistake(what, "Set the class's `state` to the first one, or return None.")
    return update
