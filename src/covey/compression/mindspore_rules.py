"""The arithmetic of MindSpore Federated's codec, which its functions and its step share."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.compression.bits import Array
from covey.errors import mistake, share_of, whole_number

EPSILON = np.float32(1e-10)
_MODULUS, _MULTIPLIER = 2**31 - 1, 48271


def count_kept(rate: float, n: int) -> int:
    if whole_number("n", n, least=0) > _MODULUS:
        raise mistake(f"MindSpore's mask covers at most {_MODULUS:,} values, not {n:,}")
    if (count := int(np.float32(n) * np.float32(share_of("rate", rate)))) > n:
        raise mistake(
            f"at rate {rate}, MindSpore's float32 count would keep {count:,} of {n:,} values",
            "Use a lower rate.",
        )
    return count


@functools.partial(jax.jit, static_argnums=(1, 2))
def shuffled(seed: Array, count: int, n: int) -> Array:
    """`count` ones among `n` places, from an int32 seed. It needs JAX's 64-bit mode."""

    def advance(state: Array) -> Array:
        return lax.rem(state * np.int32(_MULTIPLIER), np.int32(_MODULUS))

    # Given a constant, XLA would multiply by its reciprocal, which rounds differently.
    divisor = lax.optimization_barrier(jnp.asarray(2 * _MODULUS, "float64"))

    def prepared(i: Array, state: Array, mask: Array) -> tuple[Array, ...]:
        """Reading a turn ahead lets XLA write in place. Otherwise it copies the mask each turn."""
        state = advance(state)
        j = i + ((state.astype("float64") / divisor + 0.5) * (n - i)).astype(i.dtype)
        return state, j, mask[i], mask[j], mask

    def swap(i: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
        state, j, at_i, at_j, mask = carry
        mask = lax.dynamic_update_index_in_dim(mask, at_j, i, 0)
        return prepared(i + 1, state, lax.dynamic_update_index_in_dim(mask, at_i, j, 0))

    mask = jnp.arange(n) < count
    if n < 2:
        return mask
    first = prepared(jnp.zeros((), "int64"), seed + np.int32(_MODULUS), mask)
    return lax.fori_loop(0, n - 1, swap, first)[-1]  # the last would swap with itself


def step_of(low: Array, high: Array, bits: int, epsilon: Any = EPSILON) -> Array:
    return ((high - low) / np.float32(2**bits - 1) + epsilon).astype(np.float32)


def codes_of(values: Array, low: Array, step: Array, bits: int, ties_up: bool = True) -> Array:
    """Signed codes, for NumPy or JAX arrays. A tie goes up, or else away from zero."""
    exact = (values - low) / step - np.float32(2 ** (bits - 1))
    below = exact.__array_namespace__().floor(exact)
    half = below + np.float32(0.5)
    return (below + ((exact > half) | ((exact == half) & (ties_up | (half > 0))))).astype(np.int8)


def values_of(codes: Array, low: Array, step: Array, bits: int) -> Array:
    return (codes.astype(np.float32) + np.float32(2 ** (bits - 1))) * step + low
