"""Models that train themselves, in a Python function of the user's own."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from covey.data.foreign import opened
from covey.errors import mistake
from covey.models.forms import Trainer, WeightLayout
from covey.models.model import Model
from covey.models.names import by_name
from covey.models.predictions import PythonScoring


def from_python(
    weights: Any,
    train: Callable[..., Any],
    *,
    metrics: Iterable[str] = ("loss",),
    buffers: Iterable[str] = (),
    predict: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
    weight_by: str | None = None,
    frozen: Any = None,
) -> Model:
    """A model from its first weights and `train(weights, data) -> (weights, metrics)`.

    The weights are arrays or tensors in dicts, lists and tuples, such as a `state_dict`. `train`
    gets a copy of them and all of a client's rows, and also `seed`, `round` and `correct` if it
    names them. `metrics` lists the names of the numbers that it reports. `buffers` names weights
    that no server optimizer may step; integers and PyTorch's running statistics are such already.
    To be scored on test data, the model needs `predict(weights, x)` and `loss(outputs, y)`.

    `weight_by` names a metric, such as a count of tokens, to weigh a client by in place of rows.
    `frozen` are weights that `train` uses and that never travel. Every site must have the same.
    """
    if not callable(train) or (predict is None) != (loss is None):
        raise mistake(
            "from_python takes weights, then train(weights, data)",
            "For test data, give it both predict= and loss=.",
        )
    form = WeightLayout(weights, buffers)
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    if not isinstance(weight_by, str | None):
        raise mistake('`weight_by` must name a number that `train` reports, as "tokens"')
    reported = tuple(name for name in names if name != weight_by)
    trainer = Trainer(train, form, reported, weight_by, "" if frozen is None else _digest(frozen))
    scoring = PythonScoring(form, predict, loss)
    return Model(
        form.params,
        form.buffers,
        scoring,
        scoring.losses,
        form.arranged,
        form.outward,
        trainer=trainer,
    )


def _digest(frozen: Any) -> str:
    """One array at a time, so that a model on a GPU is never copied whole."""
    digest, arrays = hashlib.sha256(), by_name(frozen)
    for name in sorted(arrays):
        array = np.asarray(opened(arrays[name]))
        if array.dtype.kind in "OSU":  # objects, bytes or text
            raise mistake("`frozen` must be arrays or tensors, such as a part of a state_dict()")
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]
