"""Models that train themselves, in a Python function of the user's own."""

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.data.foreign import opened
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.trees import Array
from covey.language.body_tracing import name_of
from covey.models.forms import Form, as_numpy
from covey.models.model import Model, rows_in
from covey.models.names import by_name, replaced
from covey.models.predictions import Predictions

_EXTRAS = ("seed", "round", "correct")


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
    form = Form(weights, buffers)
    names = [metrics] if isinstance(metrics, str) else list(metrics)
    if not isinstance(weight_by, str | None):
        raise mistake('`weight_by` must name a number that `train` reports, as "tokens"')
    reported = tuple(name for name in names if name != weight_by)
    trainer = Trainer(train, form, reported, weight_by, "" if frozen is None else _digest(frozen))
    scoring = Predictions(form, predict, loss)
    return Model(
        form.params,
        form.buffers,
        scoring,
        scoring.losses,
        form.arranged,
        form.outward,
        trainer=trainer,
    )


@dataclass(frozen=True)
class Trainer:
    """The user's training function, called with covey's forms of weights, data and results.

    `frozen` is a hash of any weights that stay with it.
    """

    function: Callable[..., Any]
    form: Form
    metrics: tuple[str, ...]
    weight: str | None
    frozen: str

    @property
    def name(self) -> str:
        return name_of(self.function)

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    def __call__(
        self, start: Any, data: Any, seed: int, correct: Callable[[Any, Any], Any]
    ) -> dict[str, Any]:
        """New `params`, `buffers` and `metrics`, and its weight as `rows`.

        `correct` works on covey's form.
        """
        form = self.form

        def corrected(gradients: Any, weights: Any) -> Any:
            new = correct(self._parameters(gradients), self._parameters(weights))
            return replaced(gradients, {name: form.outward(x) for name, x in new.items()})

        extras = zip(_EXTRAS, (seed, int(start["round"]), corrected), strict=True)
        result = self.function(
            form.weights(start["params"], start["buffers"]),
            trees.mapped(form.outward, data),
            **{name: value for name, value in extras if self.takes(name)},
        )
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise CoveyError(f"`{self.name}` must return its weights and a dict of metrics")
        if set(result[1]) != set(wanted := [*self.metrics, *filter(None, [self.weight])]):
            raise CoveyError(
                f"`{self.name}` reports {list(result[1])}, but from_python was told "
                f"metrics={wanted}"
            )
        metrics = {name: as_numpy(result[1][name]).item() for name in wanted}
        rows = metrics.pop(self.weight) if self.weight else rows_in(data)
        if not (0 <= rows < 2**31 and rows % 1 == 0):
            raise CoveyError(f"`{self.weight}` must be a whole number below 2^31, and is {rows}")
        return form.read(result[0]) | {"metrics": metrics, "rows": int(rows)}

    def _parameters(self, tree: Any) -> dict[str, Array]:
        """The parameters among `tree`. One that it lacks, or holds None for, is zero."""
        found = by_name(tree)
        if not found.keys() & self.form.params.keys():
            raise CoveyError("`correct` takes gradients and weights in the form of the weights")
        return {
            name: self.form.inward(name, found[name]) if name in found else np.zeros_like(like)
            for name, like in self.form.params.items()
        }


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
