"""The `Step` base class, and the layout of an update as the flat vector that steps work on."""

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
from covey.describing.calls import instance_in_words, recorded_call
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
    """The position of each array of `values` in one flat vector: float32, or float64 if any is."""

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
        """Return `vector`, or refuse it if the step `maker` gave it the wrong type or placement."""
        found = vector.type if isinstance(vector, Value) else type(vector).__name__
        if isinstance(found, str) or not Federated(self.vector, at).accepts(found):
            what = f"{type(maker).__name__} must give an update of {Federated(self.vector, at)}"
            raise mistake(f"{what}, not {found}")
        return cv.zip(vector)


def join(tree: Any, dtype: Any) -> Array:
    """Concatenate the arrays of `tree` into one vector, in local code."""
    return jnp.concatenate([x.ravel().astype(dtype) for x in trees.split(tree)[1]])


def part(vector: Array, type: Type) -> Any:
    """Split a vector made by `join` back into a value of `type`, in local code."""
    parts = tensors(type)
    ends = np.cumsum([math.prod(tensor.fixed_shape or ()) for tensor in parts])
    pieces = zip(jnp.split(vector, ends[:-1]), parts, strict=True)
    return trees.unflatten(type, (x.reshape(t.shape).astype(t.numpy) for x, t in pieces))


def step_name(part: object) -> str:
    """Return a step's name for messages. A built-in step is named after its function."""
    kind = type(part)
    is_ours = kind.__module__.startswith("covey.")
    return re.sub("(?<=.)(?=[A-Z])", "_", kind.__name__).lower() if is_ours else kind.__name__


def step_in_words(part: object) -> str:
    """Return a step as the call that made it."""
    return recorded_call(part) or instance_in_words(part, step_name(part))


class Step(abc.ABC):
    """The base class for a step of a chain that transforms each client's update.

    A step is written in the federated language, where an update is a `{float32[n]}@CLIENTS`. The
    server keeps no upload beyond its exchange, so a step cannot apply this round's mean to this
    round's updates. It can remember the mean for the next round, or a `Combiner` can collect all
    the updates.

    Attributes:
        state: The initial value of what the server remembers for the step, or `None`. A step with a
            state runs only in a job.

    Examples:
        >>> class Clamp(cv.aggregators.Step):
        ...     def apply(self, update, weight, state):
        ...         return cv.map(lambda vector: vector.clip(-1, 1), update), None, {}
        >>> aggregator = cv.aggregators.chain(Clamp())
        >>> aggregate = cv.federated("{float32[2]}@CLIENTS")(lambda updates: aggregator(updates))
        >>> aggregate([[0.5, -7.0]]).tolist()
        [0.5, -1.0]
    """

    state: Any = None

    @abc.abstractmethod
    def apply(
        self, update: Value, weight: Value, state: Any
    ) -> tuple[Value, Any, dict[str, Value]]:
        """Transform the updates of one round.

        Args:
            update: Each client's vector.
            weight: Each client's weight.
            state: The step's state at the server, or `None` if it has none.

        Returns:
            The new update at the clients, and the next state and a dict of metrics at the server.
        """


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
