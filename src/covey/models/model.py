"""What algorithms know of a model, whichever framework it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from covey.backends.pytorch.tensors import is_tensor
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
    """A model's result for one batch.

    `loss` is a scalar in at least float32: a mean over the rows, or their sum if `is_sum`.
    `weight`, if the model gives it, is the effective number of rows: a row counts for less than one
    if its label is ignored, or its class has less than the largest weight. `accuracy` is the counts
    of correct and of all predictions, for a loss that shifts or ignores labels.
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


class OwnScoring(NamedTuple):
    """For a model that scores itself, as a Flower client does.

    `function(weights, rows, state)` gives a mean loss, a count, and a mean for each of the `names`.
    """

    function: Callable[[Any, Any, dict[Any, Any]], tuple[float, int, dict[str, float]]]
    names: list[str]


Forward = Callable[[Any, Any, Any, Any, Array, bool], BatchResult]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A model's initial weights and its loss, in the form that algorithms use.

    `from_jax`, `from_torch` and `from_python` create these, so use the class only for annotations
    and `isinstance`. A run gives the weights back in the form in which you gave them.

    Attributes:
        params: The initial parameters, which are trained. The arrays are read-only.
        buffers: The initial buffers, such as running statistics and counters, which no optimizer
            steps. The built-in algorithms average float buffers over the clients by rows, and take
            the maximum of the others.

    Examples:
        >>> model = cv.models.from_jax(1.0, lambda w, x: w * x, lambda out, y: (out - y) ** 2)
        >>> batch = np.float32([1, 2]), np.float32([2, 4])
        >>> loss, buffers = model.loss(model.params, model.buffers, batch, key=None)
        >>> print(loss)  # the mean of 1 and 4
        2.5
    """

    params: Any
    buffers: Any
    run: Forward  # run(params, buffers, x, y, key, training)
    losses: Callable[[Any, Any], Array]  # losses(outputs, y), on concrete arrays
    arranged: Callable[[Any, Any], Any]  # puts params and buffers in the user's containers
    outward: Callable[[Array], Any] = lambda array: array  # to the user's framework
    mixing_layer: Callable[[list[Any]], str] = lambda batches: ""  # names a layer that mixes rows
    may_lack_loss: bool = False  # whether a batch with a NaN loss may still have a usable gradient
    trainer: Trainer | None = None  # for a model that takes its own training steps
    scoring: OwnScoring | None = None
    pytorch: Any = None  # the `Choice` of how a PyTorch module runs
    described: dict[str, str] = field(default_factory=dict)  # for a run's settings
    code: str = ""  # a hash of the model's and the loss's own, by which runs are told apart

    @property
    def has_tensors(self) -> bool:
        """Whether the user's code is written in PyTorch."""
        return bool(self.pytorch) or is_tensor(self.outward(np.zeros(0, np.float32)))

    def for_trials(self) -> "Model":
        """This model in a form that is quick to start, since it is never converted."""
        return replace(self, run=self.pytorch.unconverted) if self.pytorch else self

    def weights(self, params: Any, buffers: Any) -> Any:
        """Weights in the form that the user gave them."""
        return trees.mapped(self.outward, self.arranged(params, buffers))

    def loss(self, params: Any, buffers: Any, batch: Any, key: Array) -> tuple[Array, Any]:
        """Computes the training loss of a batch, for use in local code.

        Args:
            params: The parameters, in the form of `model.params`.
            buffers: The buffers, in the form of `model.buffers`. That is `()` for a JAX model with
                none.
            batch: A batch of rows, such as `(x, y)`.
            key: A JAX random key, as for dropout. A JAX model that draws nothing can take `None`.

        Returns:
            The loss and the new buffers. The loss is the batch's mean, unless the model's own loss
            function returns a sum.
        """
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
            return self.for_trials().forward(params, buffers, batch, key, training=False).outputs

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
    """Whether a loss is a sum over rows. `loss_of(n)` is its value on `n` copies of a batch."""
    try:
        once, twice = (abs(float(np.mean(loss_of(copies)))) for copies in (1, 2))
    except Exception:  # the loss cannot take these rows, so assume that it is a mean
        return False
    return twice > 1.5 * once > 0


def split_batch(batch: Any) -> tuple[Any, Any]:
    if (pair := inputs_and_labels(batch)) is None:
        raise mistake(
            f"a model trains on pairs (x, y), but a batch is {type_of(batch)}",
            f"Give the data as (x, y), or as a dict with one of the fields {LABEL_NAMES}.",
        )
    return pair
