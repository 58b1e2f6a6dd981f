"""Models that train themselves, in a Python function of the user's own."""

import inspect
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from covey.data.foreign import from_tensor, is_tensor, to_tensor
from covey.errors import CoveyError, mistake
from covey.ir import callbacks, trees
from covey.ir.conversion import to_array
from covey.ir.trees import Array
from covey.language.body_tracing import name_of
from covey.models.model import Model, rows_in
from covey.models.names import matching, names_in
from covey.models.trials import Outputs, row_types

_STATISTICS = ("running_mean", "running_var")
_EXTRAS = ("seed", "round", "correct")


def from_python(
    weights: Any,
    train: Callable[..., Any],
    *,
    metrics: Iterable[str] = ("loss",),
    buffers: Iterable[str] = (),
    predict: Callable[..., Any] | None = None,
    loss: Callable[..., Any] | None = None,
) -> Model:
    """A model from its first weights and `train(weights, data) -> (weights, metrics)`.

    The weights are arrays or tensors in dicts, lists and tuples, such as a `state_dict`. `train`
    gets a copy of them and all of a client's rows, and also `seed`, `round` and `correct` if it
    names them. `metrics` lists the names of the numbers that it reports. `buffers` names weights
    that no server optimizer may step; integers and PyTorch's running statistics are such already.
    To be scored on test data, the model needs `predict(weights, x)` and `loss(outputs, y)`.
    """
    if not callable(train) or (predict is None) != (loss is None):
        raise mistake(
            "from_python takes weights, then train(weights, data)",
            "For test data, give it both predict= and loss=.",
        )
    form = _Form(weights, buffers)
    trainer = Trainer(train, form, (metrics,) if isinstance(metrics, str) else tuple(metrics))
    scoring = _Scoring(form, predict, loss)
    return Model(form.params, form.buffers, scoring, scoring.losses, form.weights, trainer)


class _Form:
    """The user's own form of the weights, and covey's: dicts of parameters and buffers by name."""

    def __init__(self, weights: Any, buffers: Iterable[str]) -> None:
        self._shell, parts = trees.split(weights)
        self._in_tensors = any(map(is_tensor, parts))
        try:
            self._arrays = dict(zip(names_in(weights), map(_copy, parts), strict=True))
            trees.type_of(self._arrays)
        except CoveyError as error:
            advice = "Give arrays or tensors in dicts, lists and tuples, such as a state_dict()."
            raise mistake("cannot use these weights", str(error), advice) from None
        named = matching(buffers, list(self._arrays), "buffers")
        self.params = {
            name: x
            for name, x in self._arrays.items()
            if jax.numpy.issubdtype(x.dtype, np.floating)
            and not (name in named or name.endswith(_STATISTICS))
        }
        self.buffers = {name: x for name, x in self._arrays.items() if name not in self.params}
        if not self.params:
            raise mistake("these weights hold no floats to train")

    def weights(self, params: Any, buffers: Any) -> Any:
        arrays = {**params, **buffers}
        return trees.unflatten(self._shell, (self.outward(arrays[name]) for name in self._arrays))

    def outward(self, array: Array) -> Any:
        return to_tensor(array) if self._in_tensors and array.dtype.kind != "U" else np.array(array)

    def read(self, weights: Any) -> dict[str, Any]:
        """Weights that the user's function returned, as `params` and `buffers`."""
        parts = zip(self._arrays, trees.flatten(weights, self._shell, "weights"), strict=True)
        arrays = {name: self.inward(name, part) for name, (part, _, _) in parts}
        groups = {"params": self.params, "buffers": self.buffers}
        return {group: {name: arrays[name] for name in names} for group, names in groups.items()}

    def inward(self, name: str, value: Any) -> Array:
        array, like = _copy(value), self._arrays[name]
        if array.dtype.kind == "f" and name in self.params:
            array = array.astype(like.dtype)
        return to_array(array, trees.tensor_type(like), name)


@dataclass(frozen=True)
class Trainer:
    """The user's training function, called with covey's forms of weights, data and results."""

    function: Callable[..., Any]
    form: _Form
    metrics: tuple[str, ...]

    @property
    def name(self) -> str:
        return name_of(self.function)

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.function).parameters

    def __call__(
        self, start: Any, data: Any, seed: int, correct: Callable[[Any, Any], Any]
    ) -> dict[str, Any]:
        """New `params` and `buffers`, and `metrics`. `correct` works on covey's form."""
        form = self.form

        def corrected(gradients: Any, weights: Any) -> Any:
            given = [self._parameters(tree) for tree in (gradients, weights)]
            new, (shell, parts) = correct(*given), trees.split(gradients)
            named = zip(names_in(gradients), parts, strict=True)
            return trees.unflatten(
                shell, (form.outward(new[n]) if n in new else x for n, x in named)
            )

        extras = zip(_EXTRAS, (seed, int(start["round"]), corrected), strict=True)
        shell, columns = trees.split(data)
        result = self.function(
            form.weights(start["params"], start["buffers"]),
            trees.unflatten(shell, map(form.outward, columns)),
            **{name: value for name, value in extras if self.takes(name)},
        )
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[1], Mapping):
            raise CoveyError(f"`{self.name}` must return its weights and a dict of metrics")
        if set(result[1]) != set(self.metrics):
            raise CoveyError(
                f"`{self.name}` reports {list(result[1])}, but from_python was told "
                f"metrics={list(self.metrics)}"
            )
        metrics = {name: _copy(result[1][name]).item() for name in self.metrics}
        return form.read(result[0]) | {"metrics": metrics}

    def _parameters(self, tree: Any) -> dict[str, Array]:
        """The parameters among `tree`. One that it lacks, or holds None for, is zero."""
        found = dict(zip(names_in(tree), trees.split(tree)[1], strict=True))
        if not found.keys() & self.form.params.keys():
            raise CoveyError("`correct` takes gradients and weights in the form of the weights")
        return {
            name: self.form.inward(name, found[name]) if name in found else np.zeros_like(like)
            for name, like in self.form.params.items()
        }


class _Scoring:
    """A model's `run`, from the user's `predict` and `loss`, which are called one at a time."""

    def __init__(self, form: _Form, predict: Any, loss: Any) -> None:
        self._form, self._predict, self._loss = form, predict, loss
        self._outputs: dict[Any, Outputs] = {}
        self._lock = threading.Lock()

    def losses(self, outputs: Any, y: Any) -> Array:
        return _copy(self._loss(*jax.tree.map(self._form.outward, (outputs, y))))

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
        shell, arrays = trees.split(x)
        x = trees.unflatten(shell, map(self._form.outward, arrays))
        shell, parts = trees.split(self._predict(self._form.weights(params, buffers), x))
        return trees.unflatten(shell, map(_copy, parts))


def _copy(value: Any) -> Array:
    return np.array(from_tensor(value) if is_tensor(value) else value)
