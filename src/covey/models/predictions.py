"""Scoring a model through a `predict` and a `loss` in plain Python."""

import functools
import threading
from typing import Any

import jax
import numpy as np

from covey.backends.jax import callbacks
from covey.data.labels import rows_in
from covey.errors import mistake
from covey.ir import trees
from covey.ir.trees import Array
from covey.language.body_tracing import name_of
from covey.models import trials
from covey.models.forms import WeightLayout, as_numpy
from covey.models.model import BatchResult, grows_with_rows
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
