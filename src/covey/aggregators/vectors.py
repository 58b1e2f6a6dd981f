"""Nested arrays as the one vector that steps work on."""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.errors import mistake
from covey.ir import trees
from covey.ir.precision import is_wide
from covey.ir.trees import Array
from covey.language import Value
from covey.language.values import member_of
from covey.types import (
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
