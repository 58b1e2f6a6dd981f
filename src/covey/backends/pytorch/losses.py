"""PyTorch's losses in JAX, where PyTorch has a gradient of its own for them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.backends.pytorch.layers import spoiled
from covey.ir.trees import Array

_NONE, _MEAN = 0, 1  # of PyTorch's reductions. The third is the sum.


def negative_log_likelihood(
    x: Array, target: Array, weight: Array | None, reduction: int, ignored: int
) -> tuple[Array]:
    """A mean over no labels is NaN, with the gradient 0."""
    axis, target = min(1, x.ndim - 1), target.astype(np.int64)
    counts, classes = target != ignored, x.shape[axis]
    picked = jnp.take_along_axis(x, jnp.expand_dims(target, axis), axis, mode="clip").squeeze(axis)
    weights = counts * (1 if weight is None else jnp.take(weight, target, mode="clip"))
    weights = spoiled(weights.astype(x.dtype), counts & ((target < 0) | (target >= classes)))
    losses = -jnp.where(counts, picked * weights, 0)
    if reduction != _MEAN:
        return (_reduced(losses, reduction),)
    total = weights.sum()
    return (jnp.where(total == 0, np.nan, losses.sum() / jnp.where(total == 0, 1, total)),)


def binary_cross_entropy(x: Array, y: Array, weight: Any = None, reduction: int = _MEAN) -> Array:
    losses = spoiled(_of_probabilities(x, y), (x < 0) | (x > 1) | (y < 0) | (y > 1))
    return _reduced(losses if weight is None else losses * weight, reduction)


@jax.custom_jvp
def _of_probabilities(x: Array, y: Array) -> Array:
    return (y - 1) * jnp.maximum(jnp.log1p(-x), -100) - y * jnp.maximum(jnp.log(x), -100)


_of_probabilities.defjvps(
    lambda change, _, x, y: change * ((x - y) / jnp.maximum((1 - x) * x, 1e-12)),
    lambda change, _, x, y: change * (jnp.log1p(-x) - jnp.log(x)),
)


def binary_cross_entropy_with_logits(
    x: Array, y: Array, weight: Any = None, pos_weight: Any = None, reduction: int = _MEAN
) -> Array:
    positive = y if pos_weight is None else y * pos_weight
    losses = positive * jax.nn.softplus(-x) + (1 - y) * jax.nn.softplus(x)
    return _reduced(losses if weight is None else losses * weight, reduction)


def xlogy(x: Array, y: Array) -> Array:
    """x log y, which is 0 wherever x is."""
    return x * jnp.log(jnp.where((x == 0) & (y <= 0), 1, y))


def _reduced(losses: Array, reduction: int) -> Array:
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()
