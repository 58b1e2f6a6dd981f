"""When JAX computes in 64 bits. Left to itself, it narrows 64-bit values without a word."""

from contextlib import AbstractContextManager
from typing import Any

import jax

from covey.types import Tensor

WIDE = frozenset({"int64", "uint64", "float64", "complex128"})
WHY_64_BITS = (
    "Local code that is given any 64-bit value, such as int64 labels, makes new floats float64."
)


def is_wide(*trees: Any) -> bool:
    """Whether any array or tensor type in `trees` has 64-bit elements."""
    return any(str(getattr(leaf, "dtype", "")) in WIDE for leaf in jax.tree.leaves(trees))


def precision_of(*trees: Any) -> AbstractContextManager[Any]:
    """A context in which JAX's defaults are 64 bits wide only if something in `trees` is."""
    return jax.enable_x64(is_wide(*trees))  # type: ignore[no-any-return]


def full_precision() -> AbstractContextManager[Any]:
    """The context for running bodies, whose dtypes are already settled, so that none narrows."""
    return jax.enable_x64(True)  # type: ignore[no-any-return]


def summed_in(type: Tensor) -> Tensor:
    """The type to add floats up in: half precision would soon stop growing."""
    return Tensor("float32", type.shape) if type.dtype in ("float16", "bfloat16") else type
