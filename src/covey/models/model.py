"""What algorithms know of a model, whichever framework it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp

from covey.data.labels import LABEL_NAMES, inputs_and_labels
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.bodies import operations_in
from covey.ir.checker import batch_of
from covey.ir.precision import precision_of, summed_in
from covey.ir.trees import Array, type_of
from covey.language.body_tracing import trace_body
from covey.language.failures import explaining_failure
from covey.types import Tensor, Type

if TYPE_CHECKING:
    from covey.models.from_python import Trainer

Forward = Callable[[Any, Any, Any, Any, Array, bool], tuple[Array, Any, Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """`params` are trained; `buffers`, such as running statistics, are updated by the model itself.

    `run(params, buffers, x, y, key, training)` gives the losses, the outputs and new buffers.
    `losses(outputs, y)` works on real arrays. `arranged(params, buffers)` puts arrays, untouched,
    in the containers that the user gave, and `outward` converts one to the user's framework.
    `weigh(y)` gives each label's weight in the loss, where that is known to be no plain mean over
    rows. A model with a `trainer` takes its own steps.
    """

    params: Any
    buffers: Any
    run: Forward
    losses: Callable[[Any, Any], Array]
    arranged: Callable[[Any, Any], Any]
    outward: Callable[[Array], Any] = lambda array: array
    weigh: Callable[[Array], Array | None] = lambda y: None
    trainer: "Trainer | None" = None

    def weights(self, params: Any, buffers: Any) -> Any:
        """Weights in the form that the user gave them."""
        return trees.mapped(self.outward, self.arranged(params, buffers))

    def loss(self, params: Any, buffers: Any, batch: Any, key: Array) -> tuple[Array, Any]:
        """The mean training loss of a batch, and the new buffers."""
        loss, _, buffers = self.forward(params, buffers, batch, key, training=True)
        return loss, buffers

    def forward(
        self, params: Any, buffers: Any, batch: Any, key: Array, training: bool
    ) -> tuple[Array, Any, Any]:
        """The mean loss of a batch, in at least float32, the outputs, and the new buffers."""
        x, y = split_batch(batch)
        params = trees.in_order_of(self.params, params)
        buffers = trees.in_order_of(self.buffers, buffers)
        with explaining_failure(f"the model failed on a batch of {type_of(batch)}"):
            losses, outputs, updated = self.run(params, buffers, x, y, key, training)
        return losses.astype(summed_in(trees.tensor_type(losses)).numpy).mean(), outputs, updated

    def output_type(self, row: Type) -> Type:
        """The type of the outputs for a batch of such rows."""

        def outputs(batch: Any, params: Any, buffers: Any, key: Array) -> Any:
            return self.forward(params, buffers, batch, key, training=False)[1]

        types = [
            batch_of(row),
            type_of(self.params),
            type_of(self.buffers),
            Tensor("uint32", (2,)),
        ]
        return trace_body(outputs, types, "apply", batch=0)[1]


def composed(apply: Callable[..., tuple[Any, Any]], losses: Callable[[Any, Any], Array]) -> Forward:
    """A model's `run`, from `apply(params, buffers, x, key, training)` and a loss, both in JAX."""

    def run(params: Any, buffers: Any, x: Any, y: Any, key: Array, training: bool) -> Any:
        # Labels are usually int64, which must not make the user's jnp.zeros(...) float64.
        with precision_of(params, buffers, x):
            outputs, updated = apply(params, buffers, x, key, training)
        values = jnp.asarray(losses(outputs, y))
        if values.shape[:1] not in ((), (rows_in(y),)) or _crosses_rows(losses, outputs, y):
            raise not_one_for_each_example(f"outputs {type_of(outputs)} and labels {type_of(y)}")
        return values, outputs, updated

    return run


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


def rows_in(batch: Any) -> Any:
    return jax.tree.leaves(batch)[0].shape[0]


def _crosses_rows(losses: Callable[[Any, Any], Array], outputs: Any, y: Any) -> bool:
    """Whether the loss pairs every output with every label, because one is a column."""
    shapes = {getattr(array, "shape", None) for array in (outputs, y)}
    rows = rows_in(y)
    if isinstance(rows, int) or shapes != {(rows,), (rows, 1)}:
        return False
    equations = operations_in(jax.make_jaxpr(losses)(outputs, y).jaxpr)
    return any(getattr(v.aval, "shape", ()) == (rows, rows) for e in equations for v in e.outvars)


def split_batch(batch: Any) -> tuple[Any, Any]:
    if (pair := inputs_and_labels(batch)) is None:
        raise mistake(
            f"a model trains on pairs (x, y), but a batch is {type_of(batch)}",
            f"Give the data as (x, y), or as a dict with one of the fields {LABEL_NAMES}.",
        )
    return pair
