"""Scoring a model through a `predict` and a `loss` in plain Python."""

import threading
from typing import Any

import jax
import numpy as np

from covey.errors import mistake
from covey.ir import callbacks, trees
from covey.ir.trees import Array
from covey.language.body_tracing import name_of
from covey.models.forms import Form, as_numpy
from covey.models.model import rows_in
from covey.models.trials import Outputs, row_types


class Predictions:
    """A model's `run`, from the user's `predict` and `loss`, which are called one at a time."""

    def __init__(self, form: Form, predict: Any, loss: Any) -> None:
        self._form, self._predict, self._loss = form, predict, loss
        self._outputs: dict[Any, Outputs] = {}
        self._lock = threading.Lock()

    def losses(self, outputs: Any, y: Any) -> Array:
        return as_numpy(self._loss(*jax.tree.map(self._form.outward, (outputs, y))))

    def __call__(
        self, params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool
    ) -> tuple[Array, Any, Any]:
        if self._predict is None:
            raise mistake("this model cannot be scored", "Give from_python predict= and loss=.")
        if (identity := row_types(x)) not in self._outputs:
            first = self._form.params, self._form.buffers
            self._outputs[identity] = Outputs(lambda x: self._predicted(*first, x), x)
        outputs, (shell, arrays) = self._outputs[identity], trees.split((params, buffers, x, y))

        def score(arrays: list[Array], write: callbacks.Write) -> None:
            *given, labels = trees.unflatten(shell, arrays)
            with self._lock:
                predicted = self._predicted(*given)
                write([np.mean(self.losses(predicted, labels)), *trees.split(predicted)[1]])

        shapes = [jax.ShapeDtypeStruct((), np.float32), *outputs.shapes(rows_in(y))]
        loss, *results = callbacks.Call(f"`{name_of(self._predict)}`", "", score).bind(
            shapes, *arrays
        )
        return loss, trees.unflatten(outputs.type, results), buffers

    def _predicted(self, params: Any, buffers: Any, x: Any) -> Any:
        weights = self._form.weights(params, buffers)
        return trees.mapped(as_numpy, self._predict(weights, trees.mapped(self._form.outward, x)))
