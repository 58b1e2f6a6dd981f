"""What algorithms know of a model, whichever framework it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from covey.data.columns import LABEL_NAMES, inputs_and_labels
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.checker import batch_of
from covey.ir.precision import summed_in
from covey.ir.trees import Array, type_of
from covey.language.body_tracing import explaining_failure, trace_body
from covey.models.forms import Trainer
from covey.types import Tensor, Type


class BatchResult(NamedTuple):
    """What a model makes of a batch. `loss` is one number, in at least float32.

    It is a mean over the rows unless it `is_sum`. Where the model knows better, `weight` is how
    many rows it is a mean over: a row counts for less than one if its label is ignored, or of a
    lighter class than the heaviest. `accuracy` is the count of right guesses and of all, where the
    loss changes or ignores some labels.
    """

    loss: Array
    outputs: Any
    buffers: Any
    is_sum: bool = False
    weight: Array | None = None
    accuracy: tuple[Array, Array] | None = None

    def pooled(self, rows: Any) -> tuple[Array, Array]:
        """The loss as a total and a count, which can each be added up over batches."""
        if self.weight is None:
            return self.loss if self.is_sum else self.loss * rows, rows
        total = self.loss if self.is_sum else self.loss * self.weight
        return jnp.where(self.weight == 0, 0, total), self.weight


Forward = Callable[[Any, Any, Any, Any, Array, bool], BatchResult]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """`params` are trained; `buffers`, such as running statistics, are updated by the model itself.

    `run(params, buffers, x, y, key, training)` gives a batch's `BatchResult`.
    `losses(outputs, y)` works on real arrays. `arranged(params, buffers)` puts arrays, untouched,
    in the containers that the user gave, and `outward` converts one to the user's framework.
    `mixing_layer` names the layer in which rows meet, if it can. If it `may_lack_loss`, a batch
    whose loss is NaN can still have a gradient to step by. A model with a `trainer` takes its own
    steps.
    """

    params: Any
    buffers: Any
    run: Forward
    losses: Callable[[Any, Any], Array]
    arranged: Callable[[Any, Any], Any]
    outward: Callable[[Array], Any] = lambda array: array
    mixing_layer: Callable[[list[Any]], str] = lambda batches: ""
    may_lack_loss: bool = False
    trainer: Trainer | None = None

    def weights(self, params: Any, buffers: Any) -> Any:
        """Weights in the form that the user gave them."""
        return trees.mapped(self.outward, self.arranged(params, buffers))

    def loss(self, params: Any, buffers: Any, batch: Any, key: Array) -> tuple[Array, Any]:
        """The training loss of a batch, and the new buffers."""
        result = self.forward(params, buffers, batch, key, training=True)
        return result.loss, result.buffers

    def forward(
        self, params: Any, buffers: Any, batch: Any, key: Array, training: bool
    ) -> BatchResult:
        x, y = split_batch(batch)
        params = trees.in_order_of(self.params, params)
        buffers = trees.in_order_of(self.buffers, buffers)
        with explaining_failure(f"the model failed on a batch of {type_of(batch)}"):
            result = self.run(params, buffers, x, y, key, training)
        losses = result.loss.astype(summed_in(trees.tensor_type(result.loss)).numpy)
        return result._replace(loss=losses.mean())

    def output_type(self, row: Type) -> Type:
        """The type of the outputs for a batch of such rows."""

        def outputs(batch: Any, params: Any, buffers: Any, key: Array) -> Any:
            return self.forward(params, buffers, batch, key, training=False).outputs

        types = [
            batch_of(row),
            type_of(self.params),
            type_of(self.buffers),
            Tensor("uint32", (2,)),
        ]
        return trace_body(outputs, types, "apply", batch=0)[1]


def not_one_for_each_example(operands: str) -> CoveyError:
    return mistake(
        f"the loss of {operands} is not one number for each example",
        "Outputs of shape (n, 1) and labels of shape (n,) broadcast to (n, n).",
        "Give them the same shape, for example with outputs[:, 0].",
    )


def checked_model(model: Any) -> Model:
    if not isinstance(model, Model):
        advice = "Make one with cv.models.from_torch, from_jax or from_python."
        raise mistake(f"expected a covey model, not a {type(model).__name__}", advice)
    return model


def grows_with_rows(loss_of: Callable[[int], Any]) -> bool:
    """Whether a loss is a sum, given its value on so many copies of the same rows."""
    try:
        once, twice = (abs(float(np.mean(loss_of(copies)))) for copies in (1, 2))
    except Exception:  # it cannot take such rows, so nothing says that it is no mean
        return False
    return twice > 1.5 * once > 0


def split_batch(batch: Any) -> tuple[Any, Any]:
    if (pair := inputs_and_labels(batch)) is None:
        raise mistake(
            f"a model trains on pairs (x, y), but a batch is {type_of(batch)}",
            f"Give the data as (x, y), or as a dict with one of the fields {LABEL_NAMES}.",
        )
    return pair
