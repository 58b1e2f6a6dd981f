"""Compiling code so that it gives the same bits each time that it runs."""

from collections.abc import Callable
from typing import Any

import jax

# Otherwise a GPU adds in whatever order its threads finish, and picks its kernels by timing them.
OPTIONS: dict[str, Any] = {"xla_gpu_deterministic_ops": True}


def jit(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """Like `jax.jit`, for a function that no other traced function calls."""
    return jax.jit(function, compiler_options=OPTIONS, **settings)
