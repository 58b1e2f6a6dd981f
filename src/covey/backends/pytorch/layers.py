"""PyTorch's operators for convolution, pooling, normalisation, embedding and dropout, in JAX.

Where an operator has further results, such as indices or saved statistics that only PyTorch's own
backward pass reads, they are left out.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.backends.pytorch import Unconvertible
from covey.ir.trees import Array


class Draws:
    """The random numbers of one forward pass."""

    def __init__(self, key: Array) -> None:
        self._keys = (jax.random.fold_in(key, number) for number in itertools.count())

    def bernoulli(self, chance: Any, shape: Any) -> Array:
        return jax.random.bernoulli(next(self._keys), jnp.asarray(chance, np.float32), shape)

    def uniform(self, shape: Any, dtype: Any) -> Array:
        return jax.random.uniform(next(self._keys), shape, dtype)

    def normal(self, shape: Any, dtype: Any) -> Array:
        return jax.random.normal(next(self._keys), shape, dtype)


def dropped(draws: Draws, x: Array, share: float) -> Array:
    return jnp.where(draws.bernoulli(1 - share, x.shape), x / (1 - share or 1), 0)


def spoiled(x: Array, is_wrong: Array) -> Array:
    """`x` with NaN in its value and gradient where `is_wrong`, in place of PyTorch's exception.

    An integer becomes its dtype's maximum, so that using it as an index spoils that result too.
    """
    if not jnp.issubdtype(x.dtype, np.inexact):
        return x if x.dtype == bool else jnp.where(is_wrong, np.iinfo(x.dtype).max, x)
    return x * jnp.where(is_wrong, np.nan, 1).astype(x.dtype)


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    rows = x.reshape(-1, x.shape[-1]) @ weight.T
    return _affine(rows, None, bias).reshape(*x.shape[:-1], *weight.shape[:-1])


def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Array:
    x, rank = channels_last(x), x.ndim - 2
    layout = (0, rank + 1, *range(1, rank + 1))
    axes = lax.ConvDimensionNumbers(layout, tuple(range(x.ndim)), layout)
    stride, padding, dilation = (_each(rank, sizes) for sizes in (stride, padding, dilation))
    if transposed:
        inputs, outputs, *window = weight.shape
        weight = weight.reshape(groups, inputs // groups, outputs, *window).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(groups * outputs, -1, *window), range(2, x.ndim))
        edges = [d * (k - 1) - p for d, k, p in zip(dilation, window, padding, strict=True)]
        pads = [(e, e + more) for e, more in zip(edges, _each(rank, output_padding), strict=True)]
        y = lax.conv_general_dilated(x, weight, [1] * rank, pads, stride, dilation, axes, groups)
    else:
        pads = [(p, p) for p in padding]
        y = lax.conv_general_dilated(x, weight, stride, pads, None, dilation, axes, groups)
    return channels_first(_affine(y, None, bias))


def max_pool(
    x: Array, size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[Array]:
    if set(_each(2, dilation)) != {1}:
        raise Unconvertible("max pooling with a dilation")  # which JAX cannot differentiate
    if x.ndim == 3:  # with no channels, moving an axis would change which of two equals is first
        return (max_pool(x[:, None], size, stride, padding, dilation, ceil)[0][:, 0],)
    windows = [(w[0], *w[2:], w[1]) for w in _windows(x, size, stride, padding, ceil)]
    return (channels_first(lax.reduce_window(channels_last(x), -np.inf, lax.max, *windows)),)


def average_pool(
    x: Array,
    size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil: bool = False,
    count_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    window, strides, pads = _windows(x, size, stride, padding, ceil)
    sums = lax.reduce_window(x, 0.0, lax.add, window, strides, pads)
    if divisor:
        return sums / divisor
    counts = []
    for axis in (-2, -1):
        edge = pads[axis][0]
        starts = np.arange(sums.shape[axis]) * strides[axis] - edge
        low, high = -edge * count_padding, x.shape[axis] + edge * count_padding
        counts.append(np.minimum(starts + window[axis], high) - np.maximum(starts, low))
    return sums / np.outer(*counts).astype(x.dtype)


def adaptive_average_pool(x: Array, size: Any) -> Array:
    def averaging(length: int, cells: int) -> Array:
        cell, position = np.ogrid[:cells, :length]
        inside = (position >= cell * length // cells) & (
            position < -(-(cell + 1) * length // cells)
        )
        return (inside / inside.sum(1, keepdims=True)).astype(x.dtype)

    rows, columns = map(averaging, x.shape[-2:], size)
    return jnp.einsum("...hw,ih,jw->...ij", x, rows, columns)


def batch_norm_training(
    x: Array,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Any, ...]:
    """A batch with one value a channel, which PyTorch refuses, leaves the variance as it is."""
    if not training:
        return *batch_norm(x, weight, bias, mean, var, momentum, eps), None, None, mean, var
    x = channels_last(x)
    count = jnp.asarray(math.prod(x.shape[:-1])).astype(x.dtype)
    y, batch_mean, batch_var = _standardised_batch(x, eps)
    y = channels_first(_affine(y, weight, bias))
    if mean is None:
        return (y,)
    unbiased = jnp.where(count > 1, batch_var * count / jnp.maximum(count - 1, 1), var)
    moved = (old + momentum * (new - old) for old, new in ((mean, batch_mean), (var, unbiased)))
    return y, None, None, *map(lax.stop_gradient, moved)


def batch_norm_without_statistics(x: Array, weight: Any, bias: Any, *settings: Any) -> Any:
    return batch_norm_training(x, weight, bias, None, None, *settings)


def batch_norm(
    x: Array, weight: Any, bias: Any, mean: Array, var: Array, momentum: float, eps: float
) -> tuple[Array]:
    y = (channels_last(x) - mean) * lax.rsqrt(var + eps)
    return (channels_first(_affine(y, weight, bias)),)


def layer_norm(x: Array, shape: Any, weight: Any, bias: Any, eps: float) -> tuple[Array]:
    return (_affine(_standardised(x, len(shape), eps), weight, bias),)


def group_norm(
    x: Array, weight: Any, bias: Any, rows: Any, channels: int, area: int, groups: int, eps: float
) -> tuple[Array]:
    def group_mean(x: Array) -> Array:
        means = x.mean(range(1, x.ndim - 1)).reshape(rows, groups, -1).mean(2)
        return jnp.expand_dims(means.repeat(channels // groups, 1), range(1, x.ndim - 1))

    x = channels_last(x)
    centred = x - group_mean(x)
    y = centred * lax.rsqrt(group_mean(centred * centred) + eps)
    return (channels_first(_affine(y, weight, bias)),)


def embedding(
    table: Array, ids: Array, padding: int = -1, by_frequency: bool = False, sparse: bool = False
) -> Array:
    """An id out of range, for which PyTorch raises, gives NaN."""
    if by_frequency:
        raise Unconvertible("an embedding with scale_grad_by_freq")
    rows = table.at[ids].get(mode="fill", wrap_negative_indices=False)
    if padding < 0:
        return rows
    return jnp.where((ids == padding)[..., None], lax.stop_gradient(rows), rows)


def _windows(x: Array, size: Any, stride: Any, padding: Any, ceil: bool) -> tuple[Any, Any, Any]:
    """The window, strides and padding of 2-D pooling, for every axis of `x`."""
    size, stride, padding = _each(2, size), _each(2, stride or size), _each(2, padding)
    pads = []
    for length, k, s, p in zip(x.shape[-2:], size, stride, padding, strict=True):
        steps = (length + 2 * p - k + (s - 1) * ceil) // s
        steps -= steps * s >= length + p  # a window must start inside the image
        pads.append((p, max(steps * s + k - length - p, 0)))
    leading = x.ndim - 2
    return (1,) * leading + size, (1,) * leading + stride, [(0, 0)] * leading + pads


def _each(rank: int, sizes: Any) -> tuple[int, ...]:
    return tuple(np.broadcast_to(sizes, rank).tolist())


def channels_last(x: Array) -> Array:
    """Move the channels last, where XLA is fast. XLA cancels a move and its inverse."""
    return jnp.moveaxis(x, 1, -1)


def channels_first(x: Array) -> Array:
    return jnp.moveaxis(x, -1, 1)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _standardised_batch(x: Array, eps: float) -> tuple[Array, Array, Array]:
    """Standardise each channel. The custom derivative takes fewer passes over `x` than JAX's."""
    mean = _by_channel(x)
    var = _by_channel(jnp.square(x - mean))
    return (x - mean) * lax.rsqrt(var + eps), mean, var


@_standardised_batch.defjvp
def _standardised_batch_jvp(eps: float, primals: Any, tangents: Any) -> Any:
    y, mean, var = _standardised_batch(primals[0], eps)
    change = tangents[0] * lax.rsqrt(var + eps)
    change = change - _by_channel(change) - y * _by_channel(change * y)
    return (y, mean, var), (change, jnp.zeros_like(mean), jnp.zeros_like(var))


def _by_channel(x: Array) -> Array:
    return x.mean(range(x.ndim - 1))


def _standardised(x: Array, axes: int, eps: float) -> Array:
    last = tuple(range(-axes, 0))
    return (x - x.mean(last, keepdims=True)) * lax.rsqrt(x.var(last, keepdims=True) + eps)


def _affine(x: Array, weight: Array | None, bias: Array | None) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias
