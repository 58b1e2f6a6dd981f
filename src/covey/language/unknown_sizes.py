"""Two changes to how JAX treats an unknown size, in force while a user's function is traced.

Both reach into JAX's private code, which is one reason for the pin on its version.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.lax import lax
from jax.extend.core import InconclusiveDimensionOperation

from covey.errors import is_users


@contextmanager
def refusing_equal_sizes() -> Iterator[None]:
    """Make `size == 10` an error in the user's code. For an unknown size, JAX just says False."""
    size_class: Any = type(jax.export.symbolic_shape("n")[0])
    original = size_class.__eq__

    def equal(size: Any, other: Any) -> Any:
        answer = original(size, other)
        possible = isinstance(other, size_class) or (isinstance(other, int) and other > 0)
        if not answer and possible and is_users(sys._getframe(1)):
            raise InconclusiveDimensionOperation(f"cannot tell whether {size} == {other}")
        return answer

    size_class.__eq__ = equal
    try:
        yield
    finally:
        size_class.__eq__ = original


@contextmanager
def counting_unknown_sizes() -> Iterator[None]:
    """Let `pmean` work over a batch of unknown size, as Equinox's BatchNorm needs it to."""
    module: Any = lax
    original = module._const

    def constant(example: Any, value: Any) -> Any:
        if jax.export.is_symbolic_dim(value):
            return jnp.asarray(value).astype(jnp.result_type(example))
        return original(example, value)

    module._const = constant
    try:
        yield
    finally:
        module._const = original
