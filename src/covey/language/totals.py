"""Running totals that keep half-precision digits and detect integer overflow.

The functions take flat lists of arrays, and are for use in local code.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.ir.precision import summed_in
from covey.ir.trees import Array
from covey.types import Tensor
from covey.types.kinds import INTEGERS


def zeros(types: Sequence[Tensor]) -> list[Any]:
    """A zero total for each type. An integer total is paired with a float one, to show overflow."""

    def blank(type: Tensor, dtype: Any) -> Array:
        return np.broadcast_to(np.zeros((), dtype), type.fixed_shape or ())

    return [
        (blank(t, t.numpy), blank(t, float))
        if t.dtype in INTEGERS
        else blank(t, summed_in(t).numpy)
        for t in types
    ]


def add(totals: list[Any], arrays: Sequence[Array], weight: Array | None = None) -> list[Any]:
    def plus(total: Array, array: Array) -> Array:
        term = array.astype(total.dtype)
        return total + (term if weight is None else term * weight.astype(total.dtype))

    return [
        jax.tree.map(plus, total, jax.tree.broadcast(array, total))
        for total, array in zip(totals, arrays, strict=True)
    ]


def merge(first: Any, second: Any) -> Any:
    return jax.tree.map(jnp.add, first, second)


def finish(totals: list[Any], types: Sequence[Tensor]) -> tuple[list[Array], Array]:
    """The totals in their own types, and whether none of them overflowed."""
    results, fits = [], []
    for total, type in zip(totals, types, strict=True):
        if type.dtype in INTEGERS:
            total, estimate = total
            fits.append(jnp.all(abs(estimate - total) < 2.0 ** (8 * type.numpy.itemsize - 1)))
        results.append(total.astype(type.numpy))
    return results, jnp.all(jnp.array([*fits, all_finite(results)]))


def all_finite(arrays: Sequence[Array]) -> Array:
    """Whether no entry is NaN or infinite. XLA adds floats far faster than it combines flags."""
    zeros = [(x * 0).sum() for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jnp.asarray(sum(zeros) == 0)
