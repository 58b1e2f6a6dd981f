"""PyTorch's core operators in JAX, by name, or by name and overload where those differ.

Each takes PyTorch's arguments, and has PyTorch's gradient, also at a kink and where it saturates.
An operator that is not here runs in PyTorch itself, so add one only with a test that shows this.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from covey.backends.pytorch import Unconvertible, layers, recurrent
from covey.backends.pytorch.layers import Draws, spoiled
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


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, dim: Any = None, keepdim: bool = False, **options: Any) -> Array:
        everything = dim is None or dim == [] or x.ndim == 0
        axis = None if everything else dim if isinstance(dim, int) else tuple(dim)
        return function(x, axis=axis, keepdims=keepdim, **options)

    return reduce


def _extreme(position: Callable[..., Array]) -> Callable[..., Any]:
    def along(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
        index = position(x, axis=dim, keepdims=True)
        found = jnp.take_along_axis(x, index, dim), index
        return found if keepdim else (found[0].squeeze(dim), index.squeeze(dim))

    return along


def _variance(x: Array, dim: Any = None, correction: Any = None, keepdim: bool = False) -> Array:
    return _reduction(jnp.var)(x, dim, keepdim, ddof=1 if correction is None else correction)


def _deviation(x: Array, dim: Any = None, **options: Any) -> Array:
    return _root(_variance(x, dim, **options), 2)


def _root(x: Array, order: float) -> Array:
    """The `order`th root of `x`, with gradient 0 at 0, as in PyTorch's norms and deviations."""
    return jnp.where(x == 0, 0, jnp.where(x == 0, 1, x) ** (1 / order))


def _norm(x: Array, order: float = 2, dim: Any = None, keepdim: bool = False) -> Array:
    if not 0 < order < np.inf:
        raise Unconvertible(f"a norm of order {order}")
    size = jnp.where(x == 0, 1, x * jnp.sign(x))
    return _root(_reduction(jnp.sum)(jnp.where(x == 0, 0, size**order), dim, keepdim), order)


def _cosine_similarity(x: Array, y: Array, dim: int = 1, eps: float = 1e-8) -> Array:
    """Like PyTorch, this clamps each norm to at least `eps` without affecting the gradient."""

    def unit(x: Array) -> Array:
        norm = _norm(x, 2, dim, keepdim=True)
        return x / (norm + lax.stop_gradient(jnp.maximum(eps - norm, 0)))

    return jnp.multiply(*map(unit, jnp.broadcast_arrays(x, y))).sum(dim)


def _divide(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    if rounding_mode and jnp.issubdtype(dtype := jnp.result_type(x, y), np.integer):
        return lax.div(*(part.astype(dtype) for part in jnp.broadcast_arrays(x, y)))
    return jnp.trunc(jnp.divide(x, y)) if rounding_mode else jnp.divide(x, y)


def _power(x: Any, y: Any) -> Array:
    is_both = isinstance(x, jax.Array) and isinstance(y, jax.Array)
    return jnp.power(jnp.where((x == 0) & (y == 0), 1, x) if is_both else x, y)


def _clamp(x: Array, min: Any = None, max: Any = None) -> Array:
    x = x if min is None else jnp.where(x < min, min, x)
    return x if max is None else jnp.where(x > max, max, x)


def _relu(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    below = alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale)
    return scale * jnp.where(x > 0, x, below)


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _safe_softmax(x: Array, dim: int) -> Array:
    """A row that is all masked gives zeros."""
    masked = (x == -np.inf).all(dim, keepdims=True)
    return jnp.where(masked, 0, jax.nn.softmax(jnp.where(masked, 0, x), dim))


def _along(x: Array, dim: int, index: Any) -> tuple[Any, ...]:
    return *[slice(None)] * (dim % x.ndim), index


def _span(start: Any = None, end: Any = None, step: int = 1) -> slice:
    to_the_end = isinstance(end, int) and end >= 2**62
    return slice(start or None, None if to_the_end else end, None if step == 1 else step)


def _expand(x: Array, sizes: Any) -> Array:
    own = (1,) * (len(sizes) - x.ndim) + x.shape
    return jnp.broadcast_to(x, [a if b == -1 else b for a, b in zip(own, sizes, strict=True)])


def _squeeze(x: Array, dim: Any = None) -> Array:
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    return x.squeeze([axis for axis in axes if x.ndim and x.shape[axis] == 1])


def _split(x: Array, sizes: Any, dim: int = 0) -> list[Array]:
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return [lax.slice_in_dim(x, start, end, axis=dim) for start, end in edges]


def _pad(x: Array, pad: Any, value: float = 0) -> Array:
    pairs = [(pad[i], pad[i + 1], 0) for i in range(0, len(pad), 2)][::-1]
    return lax.pad(x, x.dtype.type(value), [(0, 0, 0)] * (x.ndim - len(pairs)) + pairs)


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    limits = [x.shape[i] if i == dim % x.ndim else size for i, size in enumerate(index.shape)]
    found = jnp.take_along_axis(lax.slice(x, [0] * x.ndim, limits), index, dim, mode="clip")
    return layers.spoiled(found, (index < 0) | (index >= x.shape[dim]))


def _index(x: Array, indices: Any) -> Array:
    at = tuple(slice(None) if i is None else i for i in indices)
    is_inside = jnp.ones(x.shape, bool).at[at].get(mode="fill", fill_value=False)
    return layers.spoiled(x.at[at].get(mode="clip"), ~is_inside)


def _add_product(bias: Array, a: Array, b: Array, beta: float = 1, alpha: float = 1) -> Array:
    return _times(beta, bias) + _times(alpha, a @ b)


def _times(factor: Any, x: Array) -> Array:
    return x if factor == 1 else factor * x


def _same(x: Array) -> Array:
    return x


def _dropout(draws: Draws, x: Array, p: float, train: bool | None) -> tuple[Array]:
    if train is False:
        return (x,)
    return (layers.dropped(draws, x, p),)


_SAME_IN_JAX = (
    "ceil cos exp expm1 floor isinf isnan log log10 log1p log2 logical_and logical_not logical_or "
    "bitwise_and bitwise_not bitwise_or maximum minimum remainder round sign sin sqrt tanh where"
)

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(jnp, name) for name in _SAME_IN_JAX.split()},
    **dict.fromkeys(("alias", "clone", "_to_copy"), _same),
    "stop_gradient": lax.stop_gradient,
    # Elementwise
    "abs": lambda x: x * jnp.sign(x),
    "neg": jnp.negative,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / jnp.sqrt(x),
    "erf": lax.erf,
    "add": lambda x, y, alpha=1: jnp.add(x, _times(alpha, y)),
    "sub": lambda x, y, alpha=1: jnp.subtract(x, _times(alpha, y)),
    "mul": jnp.multiply,
    "div": _divide,
    "pow": _power,
    "eq": jnp.equal,
    "ne": jnp.not_equal,
    "lt": jnp.less,
    "le": jnp.less_equal,
    "gt": jnp.greater,
    "ge": jnp.greater_equal,
    "clamp": _clamp,
    # Activations
    "relu": _relu,
    "sigmoid": jax.nn.sigmoid,
    "elu": _elu,
    "celu": lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha),
    "hardsigmoid": lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, 1, (x + 3) / 6)),
    "gelu": lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh"),
    "leaky_relu": lambda x, slope=0.01: jnp.where(x > 0, x, slope * x),
    "hardtanh": lambda x, low=-1, high=1: jnp.where(x <= low, low, jnp.where(x >= high, high, x)),
    "softplus": _softplus,
    "log_sigmoid_forward": lambda x: (jax.nn.log_sigmoid(x),),
    "mish": lambda x: x * jnp.tanh(jax.nn.softplus(x)),
    "hardswish": lambda x: jnp.where(x <= -3, 0, jnp.where(x >= 3, x, x * (x + 3) / 6)),
    "_safe_softmax": _safe_softmax,
    "_softmax": lambda x, dim, _: jax.nn.softmax(x, dim),
    "_log_softmax": lambda x, dim, _: jax.nn.log_softmax(x, dim),
    # Reductions
    "sum": _reduction(jnp.sum),
    "mean": _reduction(jnp.mean),
    "amax": _reduction(jnp.max),
    "amin": _reduction(jnp.min),
    "max.default": jnp.max,
    "min.default": jnp.min,
    "max.dim": _extreme(jnp.argmax),
    "min.dim": _extreme(jnp.argmin),
    "argmax": _reduction(jnp.argmax),
    "argmin": _reduction(jnp.argmin),
    "any": _reduction(jnp.any),
    "var.correction": _variance,
    "std.correction": _deviation,
    "linalg_vector_norm": _norm,
    "cosine_similarity": _cosine_similarity,
    "cumsum": jnp.cumsum,
    # Shapes and indexing
    "sym_size": lambda x, dim: x.shape[dim],
    "view.default": jnp.reshape,
    "permute": jnp.transpose,
    "expand": _expand,
    "squeeze": _squeeze,
    "unsqueeze": jnp.expand_dims,
    "repeat": jnp.tile,
    "flip": jnp.flip,
    "cat": lambda parts, dim=0: jnp.concatenate([x for x in parts if x.shape != (0,)], dim),
    "split_with_sizes": _split,
    "constant_pad_nd": _pad,
    "copy": lambda x, source, _=False: jnp.broadcast_to(source, x.shape),
    "select": lambda x, dim, index: x[_along(x, dim, index)],
    "slice": lambda x, dim=0, *span: x[_along(x, dim, _span(*span))],
    "select_scatter": lambda x, y, dim, index: x.at[_along(x, dim, index)].set(y),
    "slice_scatter": lambda x, y, dim=0, *span: x.at[_along(x, dim, _span(*span))].set(y),
    "index_select": lambda x, dim, index: _index(x, [*[None] * (dim % x.ndim), index.reshape(-1)]),
    "index.Tensor": _index,
    "gather": _gather,
    # New tensors
    "arange": jnp.arange,
    "empty": jnp.zeros,
    "full": jnp.full,
    "full_like": lambda x, value: jnp.full(x.shape, value),
    "scalar_tensor": jnp.asarray,
    # Layers
    "mm": jnp.matmul,
    "bmm": jnp.matmul,
    "addmm": _add_product,
    "linear": layers.linear,
    "embedding": layers.embedding,
    "convolution": layers.convolution,
    "max_pool2d_with_indices": layers.max_pool,
    "avg_pool2d": layers.average_pool,
    "_adaptive_avg_pool2d": layers.adaptive_average_pool,
    "_native_batch_norm_legit_functional": layers.batch_norm_training,
    "_native_batch_norm_legit_no_training": layers.batch_norm,
    "_native_batch_norm_legit.no_stats": layers.batch_norm_without_statistics,
    "native_layer_norm": layers.layer_norm,
    "native_group_norm": layers.group_norm,
    # Losses
    "binary_cross_entropy": binary_cross_entropy,
    "binary_cross_entropy_with_logits": binary_cross_entropy_with_logits,
    "nll_loss_forward": negative_log_likelihood,
    "nll_loss2d_forward": negative_log_likelihood,
    "xlogy": xlogy,
}

# These operators take a `Draws` as their first argument.
RANDOM: dict[str, Callable[..., Any]] = {
    "native_dropout": _dropout,
    "bernoulli": lambda draws, x, p=None: draws.bernoulli(x if p is None else p, x.shape),
    "rand": lambda draws, shape: draws.uniform(shape, np.float32),
    "randn": lambda draws, shape: draws.normal(shape, np.float32),
    "rand_like": lambda draws, x: draws.uniform(x.shape, x.dtype),
    "randn_like": lambda draws, x: draws.normal(x.shape, x.dtype),
    "lstm.input": functools.partial(recurrent.recurrent, recurrent.lstm_cell),
    "gru.input": functools.partial(recurrent.recurrent, recurrent.gru_cell),
    "rnn_tanh.input": functools.partial(recurrent.recurrent, recurrent.plain_cell(jnp.tanh)),
    "rnn_relu.input": functools.partial(recurrent.recurrent, recurrent.plain_cell(_relu)),
}
