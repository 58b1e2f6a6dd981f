"""Scoring a model on test data that the server holds."""

from typing import Any

import numpy as np

from covey import language as cv
from covey import types
from covey.compiler import compile_program
from covey.data import Clients
from covey.data.columns import Columns, read_columns
from covey.data.table import Table
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.language import Value
from covey.language.tracing import trace
from covey.models.model import Model, rows_in
from covey.runtime.scores import choose_score
from covey.runtime.stages import StageRunner, Values
from covey.types import SERVER, Federated, Tensor, Type
from covey.types.analysis import tensors, with_leaves

_BATCH = 500


class Evaluation:
    """Gives `test_loss`, and `test_accuracy` or `test_r2` where outputs and labels allow one."""

    def __init__(self, model: Model, state: Type, clients: Clients, test: Any) -> None:
        columns = _read_test(test, clients)
        self.rows = Table.joining([columns.arrays]).rows(0)
        self._model = model
        outputs = model.output_type(columns.row)
        self._score = choose_score(model, outputs, trees.unflatten(columns.row, columns.arrays)[1])
        self.names = ["test_loss", self._score.name] if self._score else ["test_loss"]
        parameters = [Federated(type, SERVER) for type in (state, types.Sequence(columns.row))]
        self.plan = compile_program(trace(self._totals, parameters))
        self._runner = StageRunner(self.plan.opening)

    def __call__(self, state: list[Array], seed: Seeds) -> dict[str, float]:
        program = self.plan.program
        values: Values = dict(zip(program.inputs, [*state, self.rows], strict=True))
        values |= self._runner(values, seed)
        loss, score = (float(values[var]) for var in program.outputs)
        scores = {self._score.name: self._score.finish(score)} if self._score else {}
        return {"test_loss": loss / len(self.rows)} | scores

    def _totals(self, state: Value, rows: Value) -> Value:
        def step(totals: Any, batch: Any, state: Any, key: Array) -> Any:
            buffers = state.get("buffers", self._model.buffers)
            loss, outputs, _ = self._model.forward(state["params"], buffers, batch, key, False)
            score = self._score.total(outputs, batch[1]) if self._score else 0
            return totals[0] + loss * rows_in(batch), totals[1] + score

        zero = np.float64(0)
        return cv.reduce(step, (zero, zero), cv.batches(rows, _BATCH), state, cv.key(SERVER))


def _read_test(test: Any, clients: Clients) -> Columns:
    """The test rows, whose fields and shapes must be those of the clients' rows."""
    if isinstance(test, Clients):
        raise mistake("test data stays at the server", "Give it as (x, y), not split into clients.")
    columns = read_columns(test, "the test data")
    if not len(columns):
        raise mistake("the test data has no rows", "Leave test= out to train without it.")
    try:
        columns = columns.in_order_of(clients.row, clients.headers)
        pairs = zip(tensors(columns.row), tensors(clients.row), strict=True)
        wanted = with_leaves(clients.row, (Tensor(a.dtype, b.shape) for a, b in pairs))
        if reason := wanted.refusal(columns.row):
            raise CoveyError(reason)
    except CoveyError as error:
        raise mistake("the test data's rows are not like the clients'", str(error)) from None
    return columns
