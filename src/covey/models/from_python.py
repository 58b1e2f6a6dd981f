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
from covey.describing.calls import in_words
from covey.describing.models import model_in_words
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
    """Makes a model from your own training function, which may use any library.

    Give the algorithm no optimizer. FedSGD and Newton's method cannot take such a model. Pass the
    function's own settings, such as its learning rate, to the job as `settings`, so that reports
    show them.

    `train` gets its own copy of the weights and of all a client's rows, in order: as tensors if the
    weights are tensors, and otherwise as NumPy arrays. What it returns is copied too. It is called
    for one client at a time, and not for a client with no rows. covey cannot reset what the
    function itself holds on to, such as an optimizer made outside it.

    `train` also gets any of these arguments that it names:

    - `seed`: an integer that depends on the job's seed, the round and the client.
    - `round`: the round's number.
    - `client`: the client's name, which at a real site is the site's.
    - `state`: a dict that the client keeps between rounds, empty at first. Change it in place. It
      may hold numbers, texts, arrays and tensors in dicts, lists and tuples, such as an optimizer's
      `state_dict()`. It advances only if the client's update counted, is saved with the run, and
      never leaves a real site. Under Ditto, only the shared model's training changes it.
    - `correct`: a function `correct(gradients, weights)` that returns the gradients to step with.
      Call it once a step, with both in the form of the weights; buffers may be left out. FedProx,
      SCAFFOLD, FedNova and Ditto need it.

    Args:
        weights: The initial weights: arrays or tensors in dicts, lists and tuples, such as a
            `state_dict()`.
        train: `train(weights, data)` returns the new weights and a dict of metrics.
        metrics: The names of the metrics that `train` reports. The history has the weighted mean of
            each, as `train_<name>`.
        buffers: The names of weights that no optimizer may step. Integers, and names that end in
            `running_mean` or `running_var`, are buffers already.
        predict: `predict(weights, x)` returns the outputs, for test data. It is first tried on rows
            of ones.
        loss: `loss(outputs, y)`, for test data. Give it together with `predict`.
        weight_by: The name of a further whole number that `train` reports, such as `"tokens"`, by
            which to weight clients and their metrics. By default, they are weighted by rows.
        frozen: Arrays that `train` uses and that never travel, such as a base model. Every site
            must hold the same ones.

    Examples:
        >>> def train(weights, rows):
        ...     return {"center": rows.mean()}, {"loss": rows.var()}
        >>> model = cv.models.from_python({"center": np.float32(0)}, train)
        >>> clients = cv.data.from_clients([np.float32([1, 2, 3]), np.float32([6])])
        >>> run = cv.simulate(cv.Job(cv.algorithms.fedavg(model), clients, rounds=1))
        >>> print(run.weights["center"])  # the mean of all four rows
        3.0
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
        described={"model": model_in_words(in_words(train), form.params)},
    )


def _digest(frozen: Any) -> str:
    """Hashes frozen weights one array at a time, so that a model on a GPU is never copied whole."""
    digest, arrays = hashlib.sha256(), by_name(frozen)
    for name in sorted(arrays):
        array = np.asarray(opened(arrays[name]))
        if array.dtype.kind in "OSU":  # objects, bytes or text
            raise mistake("`frozen` must be arrays or tensors, such as a part of a state_dict()")
        digest.update(f"{name} {array.dtype} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]
