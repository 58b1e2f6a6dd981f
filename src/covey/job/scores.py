"""Choosing the built-in score that suits a model and its labels."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.data import Clients
from covey.data.columns import inputs_and_labels
from covey.errors import mistake
from covey.ir import trees
from covey.ir.trees import Array
from covey.models import trials
from covey.models.model import Model, split_batch
from covey.types import Struct, Tensor, Type
from covey.types.analysis import tensors

_IGNORED = -100  # PyTorch's mark for a row with no label


@dataclass(frozen=True)
class Score:
    """A built-in score. `totals(outputs, y)` gives sums that add up over batches and parties."""

    name: str
    totals: Callable[[Array, Array], tuple[Array, ...]]


def choose_score(model: Model, outputs: Type, labels: Any) -> Score | None:
    """Chooses accuracy, R² or neither, to suit the labels. In a dict, `logits` is scored."""
    if isinstance(outputs, Struct) and "logits" in outputs.names:
        inner = replace(model, losses=lambda logits, y: model.losses({"logits": logits}, y))
        score = choose_score(inner, outputs.parts[outputs.names.index("logits")], labels)
        if score is None:
            return None
        return replace(score, totals=lambda outputs, y: score.totals(outputs["logits"], y))
    if not isinstance(outputs, Tensor) or not isinstance(labels, np.ndarray):
        return None
    output_shape, label_shape = _beyond_rows(outputs.shape), _beyond_rows(labels.shape)
    values = np.unique(labels).astype(float)
    # Classes lie along the last axis, or along the second as PyTorch's losses have them.
    axes = [-1] * (output_shape[:-1] == label_shape) + [1] * (output_shape[1:] == label_shape)
    if output_shape and axes and (values == values // 1).all():
        axis = _class_axis(model, outputs, labels) if label_shape and axes[1:] else axes[0]
        may_be_shifted = bool(label_shape) or 0 not in values
        is_undefined = may_be_shifted and _prefers_other_classes(model, outputs, labels, axis)

        def totals(outputs: Array, y: Array) -> tuple[Array, Array]:
            counts = jnp.zeros(y.shape, bool) if is_undefined else y >= 0
            guesses = outputs.reshape(-1, *output_shape).argmax(axis).reshape(y.shape)
            return (counts & (guesses == y)).sum(), counts.sum()

        return Score("accuracy", totals)
    if output_shape != label_shape:
        return None
    if label_shape and np.isin(values, (0, 1)).all():
        one_hot = (labels.sum(-1) == 1).all()
        return _accuracy(lambda outputs, y: outputs.argmax(-1) == y.argmax(-1)) if one_hot else None
    if not label_shape and (np.isin(values, (0, 1)).all() or np.isin(values, (-1, 1)).all()):
        middle = 0.5 * (-1 not in values and _takes_probabilities(model, outputs, labels))
        return _accuracy(lambda outputs, y: (outputs.reshape(y.shape) > middle) == (y == 1))
    return _r2(labels.mean(0, dtype=float))


def refuse_negative_classes(model: Model, clients: Clients) -> None:
    """Refuses negative labels that the loss would wrap round, as JAX reads -1 as the last class."""
    labels = labels_of(clients)
    if not isinstance(labels, np.ndarray) or labels.dtype.kind != "i" or model.trainer:
        return
    if (label := labels.max(initial=_IGNORED, where=labels < 0)) == _IGNORED:
        return
    with trials.on(clients):
        outputs = model.output_type(trials.concrete(clients.row))
    shape = _two_of(outputs) if isinstance(outputs, Tensor) else ()
    if None not in shape and len(shape) == labels.ndim + 1 and shape[-1] > max(1, -label - 1):
        assert isinstance(outputs, Tensor)
        guesses = np.random.default_rng(0).random(shape).astype(outputs.numpy)
        y = np.full((2, *labels.shape[1:]), label, labels.dtype)
        losses = [_loss_of(model, guesses, each) for each in (y, y + shape[-1])]
        if np.isfinite(losses[0]) and losses[0] == losses[1]:
            raise mistake(
                f"some labels are {label}, which this loss takes for the class {label + shape[-1]}",
                "Number the classes from 0, as with np.unique(y, return_inverse=True)[1].",
            )


def labels_of(clients: Clients) -> Any:
    pair = inputs_and_labels(trees.unflatten(clients.row, clients.table.columns))
    return pair and pair[1]


def logits_in(outputs: Any) -> Any:
    return outputs.get("logits") if isinstance(outputs, dict) else outputs


def require_classes(outputs: Type, labels: Any) -> None:
    scores = logits_in(trees.unflatten(outputs, tensors(outputs)))
    if isinstance(scores, Tensor) and isinstance(labels, np.ndarray):
        output_shape, label_shape = _beyond_rows(scores.shape), _beyond_rows(labels.shape)
        if output_shape == label_shape and len(label_shape) < 2:
            if np.isin(labels, (0, 1)).all() or np.isin(labels, (-1, 1)).all():
                return
        elif len(output_shape) == 1 and not label_shape and (labels == labels // 1).all():
            return
    raise mistake(
        "the AUC needs a class for each row, or labels of 0 and 1 with an output for each",
        'For any other, give your own as metrics={"auc": function}.',
    )


def has_ragged_labels(row: Type) -> bool:
    labels = split_batch(trees.unflatten(row, tensors(row)))[1]
    return any(type.fixed_shape is None for type in jax.tree.leaves(labels))


def _beyond_rows(shape: Any) -> list[Any]:
    return [size for size in shape[1:] if size != 1]


def _two_of(batch: Tensor) -> tuple[Any, ...]:
    return 2, *(batch.shape or ())[1:]


def _accuracy(is_right: Callable[[Array, Array], Array]) -> Score:
    def totals(outputs: Array, y: Array) -> tuple[Array, Array]:
        right = is_right(outputs, y)
        return right.sum(), jnp.asarray(right.size)

    return Score("accuracy", totals)


def _r2(center: Array) -> Score:
    """The R² score. Labels are centered on `center`, so that their variance loses no digits."""

    def totals(outputs: Array, y: Array) -> tuple[Array, ...]:
        y = y.astype(np.float64)
        error = jnp.square(outputs.reshape(y.shape) - y).sum()
        return error, jnp.square(y - center).sum(), (y - center).sum(0), jnp.asarray(y.shape[0])

    return Score("r2", totals)


def _takes_probabilities(model: Model, outputs: Tensor, labels: Any) -> bool:
    """Whether the loss takes probabilities, not logits: it is then near 0 if outputs equal y."""
    near = np.array([1e-6, 1 - 1e-6], outputs.numpy).reshape(_two_of(outputs))
    y = np.array([0, 1], labels.dtype).reshape(2, *labels.shape[1:])
    return _loss_of(model, near, y) < 1e-3


def _loss_of(model: Model, outputs: Array, y: Array) -> float:
    """The mean loss, or infinity if the loss needs other outputs or refuses these labels."""
    try:
        return float(np.mean(model.losses(outputs, y)))
    except (AttributeError, KeyError, IndexError):
        return np.inf


def _class_axis(model: Model, outputs: Tensor, labels: Any) -> int:
    """The axis of classes, found from the loss when a sequence is as long as there are classes."""
    y = np.ones((2, *labels.shape[1:]), labels.dtype)  # class 0 is often ignored
    last = np.full(_two_of(outputs), 0.1, outputs.numpy)
    last[..., 1] = 0.9
    losses = [_loss_of(model, guess, y) for guess in (last, last.swapaxes(1, -1).copy())]
    return -1 if losses[0] <= losses[1] else 1


def _prefers_other_classes(model: Model, outputs: Tensor, labels: Any, axis: int) -> bool:
    """Whether the loss shifts its labels, as to the next token or to count classes from 1."""
    classes, shape = _beyond_rows(outputs.shape)[min(axis, 0)], (2, *labels.shape[1:])
    y = 1 + np.arange(np.prod(shape)).reshape(2, *_beyond_rows(shape)) % (classes - 1)

    def loss_of(guesses: Array) -> float:
        scores = np.moveaxis(guesses[..., None] % classes == np.arange(classes), -1, axis)
        scores = np.where(scores, *np.array([0.9, 0.1], outputs.numpy)).reshape(_two_of(outputs))
        return _loss_of(model, scores, y.reshape(shape).astype(labels.dtype))

    own, *others = (loss_of(y + shift) for shift in (0, 1, -1))
    return min(others) < own - 0.01 * abs(own)
