"""Convolutions as a CPU runs them quickly.

XLA's CPU convolution is slow for few channels, and slower still inside a compiled loop, where
it leaves the layouts of gradient convolutions as they come.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.ir.products import VECTOR
from covey.ir.trees import Array

_MAX_BANDED_WORK = 10_000  # products for each pixel, above which the band's zeros cost too much


def convolution(x: Array, kernel: Array, **params: Any) -> Array:
    """The convolution with channels last, as a matrix product where that is quicker."""
    (n, c, *spatial), (o, i, *window), (out_n, out_c, *out_spatial) = params["dimension_numbers"]
    x, kernel = x.transpose(n, *spatial, c), kernel.transpose(*window, i, o)
    middle = tuple(range(1, x.ndim - 1))
    channels_last = (0, x.ndim - 1, *middle)
    layout = lax.ConvDimensionNumbers(
        channels_last, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), channels_last
    )
    result = _banded(x, kernel, params)
    if result is None:
        result = _paired(x, kernel, params | {"dimension_numbers": layout})
    return result.transpose(np.argsort([out_n, *out_spatial, out_c]))


def _paired(x: Array, kernel: Array, params: dict[str, Any]) -> Array:
    """The convolution, two neighbouring pixels at a time if one has too few output channels."""
    bind = lax.conv_general_dilated_p.bind
    width, columns, o = x.shape[-2], kernel.shape[-3], kernel.shape[-1]
    plain = x.ndim == 4 and all(isinstance(size, int) for size in (width, *kernel.shape))
    steps = (params[name][-1] for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    if not plain or {*steps, params["feature_group_count"], params["batch_group_count"]} != {1}:
        return bind(x, kernel, **params)
    out_columns = width + sum(params["padding"][1]) - columns + 1
    if o > VECTOR or out_columns % 2 or out_columns < 2 or columns == 1:
        return bind(x, kernel, **params)
    shifted = [jnp.pad(kernel, [(0, 0), (i, 1 - i), (0, 0), (0, 0)]) for i in range(2)]
    strides = params["window_strides"][0], 2
    pairs = bind(x, jnp.concatenate(shifted, -1), **params | {"window_strides": strides})
    return pairs.reshape(*pairs.shape[:2], out_columns, o)


def _banded(x: Array, kernel: Array, params: dict[str, Any]) -> Array | None:
    """A 2-D convolution as one matrix product over whole image rows, or None if it is unsuited.

    The kernel is spread along the width into a banded matrix. Where the kernel is larger than the
    output, as in the gradient of weights, the product comes first and its bands are added up.
    """
    plain = params["feature_group_count"] == params["batch_group_count"] == 1
    if x.ndim != 4 or not plain or params["preferred_element_type"] not in (None, x.dtype):
        return None
    (n, height, width, c), (rows, columns, _, o) = x.shape, kernel.shape
    sizes = (height, width, rows, columns, o)
    if x.dtype not in (np.float32, np.float64) or not all(isinstance(s, int) and s for s in sizes):
        return None
    (top, bottom), (left, right) = params["padding"]
    stride, gap, spread = params["window_strides"], params["rhs_dilation"], params["lhs_dilation"]
    out_rows = ((height - 1) * spread[0] + top + bottom - (rows - 1) * gap[0]) // stride[0] + 1
    out_columns = ((width - 1) * spread[1] + left + right - (columns - 1) * gap[1]) // stride[1] + 1
    small_kernel = isinstance(c, int) and (not isinstance(n, int) or rows <= out_rows)
    channels = c if small_kernel else n
    if not isinstance(channels, int) or min(out_rows, out_columns, channels) < 1:
        return None
    work = (rows if small_kernel else out_rows) * width * channels * o
    if work > _MAX_BANDED_WORK or min(columns, out_columns) == 1:
        return None

    tap, column, out_column = np.ogrid[:columns, :width, :out_columns]
    meets = (column * spread[1] + left == tap * gap[1] + out_column * stride[1]).astype(x.dtype)
    x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), (top, bottom, spread[0] - 1), (0, 0, 0), (0, 0, 0)])
    if small_kernel:
        band = jnp.einsum("kwv,hkco->hwcvo", meets, kernel).reshape(rows * width * c, -1)
        product = _strips(x, rows, gap[0], out_rows, stride[0]) @ band
        return product.reshape(n, out_rows, out_columns, o)
    strips = _strips(x.transpose(3, 1, 2, 0), out_rows, stride[0], rows, gap[0])
    flat = kernel.transpose(2, 0, 1, 3).reshape(c * rows, columns * o)
    product = lax.optimization_barrier(strips.T) @ flat
    return jnp.einsum("kwv,hwnko->nhvo", meets, product.reshape(out_rows, width, n, columns, o))


def _strips(images: Array, depth: int, gap: int, count: int, step: int) -> Array:
    """A matrix whose rows are `count` strips of each image, each `depth` image rows deep."""
    n, height, width, channels = images.shape
    images = images.reshape(n, height, width * channels)
    span = (count - 1) * step + 1
    shifted = [lax.slice_in_dim(images, i * gap, i * gap + span, step, 1) for i in range(depth)]
    return jnp.concatenate(shifted, axis=-1).reshape(n * count, depth * width * channels)
