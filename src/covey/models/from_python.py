"""Models that train themselves, in a Python function of the user's own."""

import functools
import hashlib
import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from covey.backends.jax import callbacks
from covey.data.columns import opened, rows_in
from covey.errors import mistake
from covey.ir import trees
from covey.ir.trees import Array
from covey.language.body_tracing import name_of
from covey.models import trials
from covey.models.forms import Trainer, WeightLayout, as_numpy, by_name
from covey.models.model import BatchResult, Model, grows_with_rows
from covey.models.trials import Outputs, row_types


class PythonScoring:
    """A model's `run`, from the user's `predict` and `loss`, which are called one at a time."""

    def __init__(self, form: WeightLayout, predict: Any, loss: Any) -> None:
        self._form, self._predict, self._loss = form, predict, loss
        self._outputs: dict[Any, tuple[Outputs, bool]] = {}
        self._lock = threading.Lock()

    def losses(self, outputs: Any, y: Any) -> Array:
        return as_numpy(self._loss(*jax.tree.map(self._form.outward, (outputs, y))))

    def __call__(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> BatchResult:
        if self._predict is None:
            raise mistake("this model cannot be scored", "Give from_python predict= and loss=.")
        if (identity := row_types(x)) not in self._outputs:
            self._outputs[identity] = self._tried(x, y)
        outputs, is_sum = self._outputs[identity]
        shell, arrays = trees.split((params, buffers, x, y))

        def score(arrays: list[Array], write: callbacks.Write) -> None:
            *given, labels = trees.unflatten(shell, arrays)
            with self._lock:
                predicted = self._predicted(*given)
                write([np.mean(self.losses(predicted, labels)), *trees.split(predicted)[1]])

        shapes = [jax.ShapeDtypeStruct((), np.float32), *outputs.shapes(rows_in(y))]
        code = {"predict": self._predict, "loss": self._loss}
        call = callbacks.Call(f"`{name_of(self._predict)}`", "", score, code)
        loss, *results = call.bind(shapes, *arrays)
        return BatchResult(loss, trees.unflatten(outputs.type, results), buffers, is_sum)

    def _tried(self, x: Any, y: Any) -> tuple[Outputs, bool]:
        """The shapes of the outputs, and whether the loss is a sum over the rows."""
        predicted = functools.partial(self._predicted, self._form.params, self._form.buffers)

        def loss_of(copies: int) -> Array:
            inputs, labels = trials.repeated(trials.batch((x, y), 4), copies)
            with jax.core.eval_context():
                return self.losses(predicted(inputs), labels)

        return Outputs(predicted, x), grows_with_rows(loss_of)

    def _predicted(self, params: Any, buffers: Any, x: Any) -> Any:
        weights = self._form.weights(params, buffers)
        return trees.mapped(as_numpy, self._predict(weights, trees.mapped(self._form.outward, x)))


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
