"""The score that suits a model's outputs and the labels: accuracy, R², or none."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.data import Clients
from covey.errors import warn
from covey.ir import trees
from covey.ir.trees import Array
from covey.models import Model
from covey.types import Tensor, Type


@dataclass(frozen=True)
class Score:
    name: str
    total: Callable[[Array, Array], Array]  # of a batch, from its outputs and labels
    finish: Callable[[float], float]  # from the total of all batches


def choose_score(model: Model, outputs: Type, labels: Any) -> Score | None:
    if not isinstance(outputs, Tensor) or not isinstance(labels, np.ndarray):
        return None
    output_shape, label_shape = _beyond_rows(outputs.shape), _beyond_rows(labels.shape)
    values = np.unique(labels).astype(float)
    if output_shape and output_shape[:-1] == label_shape and (values == values // 1).all():
        counted = (labels >= 0).sum() if label_shape else len(labels)  # the rest is padding
        return _accuracy(lambda outputs, y: outputs.argmax(-1).reshape(y.shape) == y, counted)
    if output_shape != label_shape:
        return None
    if label_shape and np.isin(values, (0, 1)).all():
        if not (labels.sum(-1) == 1).all():
            return None
        return _accuracy(
            lambda outputs, y: outputs.argmax(-1) == y.argmax(-1), labels.sum(dtype=int)
        )
    for low in (0, -1):
        if not label_shape and np.isin(values, (low, 1)).all():
            return _accuracy(functools.partial(_prefers_label, model, both=low + 1), len(labels))
    spread = float(labels.var(0, dtype=float).sum()) * len(labels)
    return Score(
        "test_r2",
        lambda outputs, y: jnp.square(outputs.reshape(y.shape).astype(float) - y).sum(),
        lambda error: 1 - error / spread if spread else float("nan"),
    )


def warn_of_negative_classes(model: Model, clients: Clients) -> None:
    """JAX reads class -1 as the last class, so labels of -1 and 1 train quietly and wrongly."""
    data = trees.unflatten(clients.row, clients.table.columns)
    labels = data[1] if isinstance(data, tuple) and len(data) == 2 else None
    if not isinstance(labels, np.ndarray) or labels.dtype.kind != "i" or labels.ndim > 1:
        return
    if labels.min(initial=0) < 0:
        outputs = model.output_type(clients.row)
        if isinstance(outputs, Tensor) and _beyond_rows(outputs.shape):
            warn(f"some labels are {labels.min()}, but classes are numbered from 0")


def _beyond_rows(shape: Any) -> list[Any]:
    return [size for size in shape[1:] if size != 1]


def _accuracy(is_right: Callable[[Array, Array], Array], labels: int) -> Score:
    return Score(
        "test_accuracy",
        lambda outputs, y: is_right(outputs, y).sum(dtype=float),
        lambda right: right / int(labels) if labels else float("nan"),
    )


def _prefers_label(model: Model, outputs: Array, y: Array, both: int) -> Array:
    """Whether the true one of two classes has the lower loss, from logits or probabilities."""

    @jax.vmap
    def loss(output: Array, label: Array) -> Array:
        return jnp.mean(model.losses(output[None], label[None]))

    right, wrong = loss(outputs, y), loss(outputs, (both - y.astype(int)).astype(y.dtype))
    return (right < wrong) | ((right == wrong) & (y.reshape(-1) != 1))
