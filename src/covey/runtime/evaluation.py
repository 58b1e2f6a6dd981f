"""Scoring a model on test data that the server holds."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey import types
from covey.compiler import compile_program
from covey.data.columns import read_columns
from covey.data.table import Table
from covey.errors import mistake
from covey.ir import trees
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.language import Value
from covey.language.tracing import trace
from covey.models.model import Model, rows_in
from covey.runtime.stages import StageRunner, Values
from covey.types import SERVER, Federated, Type

_BATCH = 500


@dataclass(frozen=True)
class _Score:
    name: str
    total: Callable[[Array, Array], Array]  # of a batch, from its outputs and labels
    finish: Callable[[float], float]  # from the total per row


class Evaluation:
    """Gives `test_loss`, and `test_accuracy` or `test_r2` where outputs and labels allow one."""

    def __init__(self, model: Model, state: Type, test: Any) -> None:
        row, columns = read_columns(test, "the test data")
        if not len(columns[0]):
            raise mistake("the test data has no rows", "Leave test= out to train without it.")
        self.rows = Table.joining([columns]).rows(0)
        self._model = model
        self._score: _Score | None = None
        self._data = trees.unflatten(row, self.rows.columns)
        parameters = [Federated(type, SERVER) for type in (state, types.Sequence(row))]
        self._plan = compile_program(trace(self._totals, parameters))
        self._runner = StageRunner(self._plan.opening)

    def __call__(self, state: list[Array], seed: Seeds) -> dict[str, float]:
        program = self._plan.program
        values: Values = dict(zip(program.inputs, [*state, self.rows], strict=True))
        values |= self._runner(values, seed)
        loss, score = (float(values[var]) / len(self.rows) for var in program.outputs)
        scores = {self._score.name: self._score.finish(score)} if self._score else {}
        return {"test_loss": loss} | scores

    def _totals(self, state: Value, rows: Value) -> Value:
        def step(totals: Any, batch: Any, state: Any, key: Array) -> Any:
            buffers = state.get("buffers", self._model.buffers)
            loss, outputs, _ = self._model.forward(state["params"], buffers, batch, key, False)
            self._score = _choose_score(self._model, outputs, self._data[1])
            score = self._score.total(outputs, batch[1]) if self._score else 0
            return totals[0] + loss * rows_in(batch), totals[1] + score

        zero = np.float64(0)
        return cv.reduce(step, (zero, zero), cv.batches(rows, _BATCH), state, cv.key(SERVER))


def _choose_score(model: Model, outputs: Any, labels: Any) -> _Score | None:
    """The score that suits the shape of the outputs and the values of the labels."""
    if not isinstance(outputs, jax.Array) or not isinstance(labels, np.ndarray):
        return None
    output_shape, label_shape = (
        [size for size in array.shape[1:] if size != 1] for array in (outputs, labels)
    )
    values = np.unique(labels).astype(float)
    if output_shape and output_shape[:-1] == label_shape and (values == values // 1).all():
        return _accuracy(lambda outputs, y: outputs.argmax(-1).reshape(y.shape) == y)
    if output_shape != label_shape:
        return None
    if label_shape and np.isin(values, (0, 1)).all() and (labels.sum(-1) == 1).all():
        return _accuracy(lambda outputs, y: outputs.argmax(-1) == y.argmax(-1))
    for low in (0, -1):
        if not label_shape and np.isin(values, (low, 1)).all():
            return _accuracy(functools.partial(_prefers_label, model, both=low + 1))
    variance = float(labels.var(0, dtype=float).sum())
    return _Score(
        "test_r2",
        lambda outputs, y: jnp.square(outputs.reshape(y.shape).astype(float) - y).sum(),
        lambda error: 1 - error / variance if variance else float("nan"),
    )


def _accuracy(is_right: Callable[[Array, Array], Array]) -> _Score:
    def total(outputs: Array, y: Array) -> Array:
        return is_right(outputs, y).reshape(y.shape[0], -1).mean(1, dtype=float).sum()

    return _Score("test_accuracy", total, float)


def _prefers_label(model: Model, outputs: Array, y: Array, both: int) -> Array:
    """Whether the true one of two classes has the lower loss, from logits or probabilities."""

    @jax.vmap
    def loss(output: Array, label: Array) -> Array:
        return jnp.mean(model.losses(output[None], label[None]))

    right, wrong = loss(outputs, y), loss(outputs, (both - y.astype(int)).astype(y.dtype))
    return (right < wrong) | ((right == wrong) & (y.reshape(-1) != 1))
