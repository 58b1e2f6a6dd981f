"""Choosing JAX's precision. By default it silently narrows 64-bit values, and a GPU's products."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax
import ml_dtypes
import numpy as np

from covey.types import Tensor

WIDE = frozenset({"int64", "uint64", "float64", "complex128"})
WHY_64_BITS = (
    "Local code that is given any 64-bit value, such as int64 labels, makes new floats float64."
)


def is_wide(*trees: Any) -> bool:
    """Whether any array or tensor type in `trees` has 64-bit elements."""
    return any(str(getattr(leaf, "dtype", "")) in WIDE for leaf in jax.tree.leaves(trees))


def needs_64_bits(values: Any) -> bool:
    """Whether narrowing these numbers to 32 bits would change their meaning, not just round them.

    That is so for an integer out of range, and for a float that would move by 0.005 (as a timestamp
    would) or by a thousandth of the values' range. A round number such as 1e30 only states a
    magnitude, so the 0.005 does not apply to it.
    """
    array = np.asarray(values)
    if array.dtype.name not in WIDE or not array.size:
        return False
    if array.dtype.kind == "c":
        return needs_64_bits(array.real) or needs_64_bits(array.imag)
    if array.dtype.kind != "f":
        limits = np.iinfo(f"{array.dtype.kind}4")
        return bool(array.min() < limits.min or array.max() > limits.max)
    with np.errstate(over="ignore"):
        finite = array[np.isfinite(array)]
        errors = abs(finite.astype(np.float32) - finite)
        if not (largest := errors.max(initial=0)):
            return False
        size, spread = abs(finite).max(), np.ptp(finite)
        is_constant = spread <= 1e-14 * size  # but for float64's own rounding
        if np.isinf(largest) or largest > 1e-3 * (size if is_constant else spread):
            return True
    return any(float(f"{x:.6g}") != x for x in np.unique(finite[errors >= 0.005]))


def epsilon_of(array: Any) -> float:
    """The gap between 1 and the next float of this array's dtype."""
    return float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]


def precision_of(*trees: Any) -> AbstractContextManager[Any]:
    """A context in which JAX's defaults are 64 bits wide only if something in `trees` is."""
    return jax.enable_x64(is_wide(*trees))  # type: ignore[no-any-return]


def full_precision() -> AbstractContextManager[Any]:
    """The context for running bodies, whose dtypes are already settled, so that none narrows."""
    return jax.enable_x64(True)  # type: ignore[no-any-return]


@contextmanager
def as_local_code(wide: bool) -> Iterator[None]:
    """The context for tracing a body, in 64-bit mode if it is `wide`.

    A GPU would round the factors of a `float32` product to 11 bits. That happens only if the user
    has asked JAX for it. The choice is part of the traced code, so it also holds at a site.
    """
    products = jax.config.jax_default_matmul_precision or "highest"  # type: ignore[attr-defined]
    with jax.enable_x64(wide), jax.default_matmul_precision(products):
        yield


def summed_in(type: Tensor) -> Tensor:
    """The type to accumulate `type` in. A total in half precision would soon stop growing."""
    return Tensor("float32", type.shape) if type.dtype in ("float16", "bfloat16") else type
