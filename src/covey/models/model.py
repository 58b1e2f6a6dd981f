"""What algorithms know of a model, whichever framework it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from covey.errors import mistake
from covey.ir import trees
from covey.ir.bodies import operations_in
from covey.ir.checker import batch_of
from covey.ir.precision import precision_of, summed_in
from covey.ir.trees import Array, type_of
from covey.language.body_tracing import trace_body
from covey.language.failures import explaining_failure
from covey.types import Tensor, Type


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """`params` are trained; `buffers`, such as running statistics, are updated by the model itself.

    `apply(params, buffers, x, key, training)` gives outputs and new buffers; `losses(outputs, y)`
    gives the losses; `weights(params, buffers)` puts weights in the form that the user gave them.
    """

    params: Any
    buffers: Any
    apply: Callable[[Any, Any, Any, Array, bool], tuple[Any, Any]]
    losses: Callable[[Any, Any], Array]
    weights: Callable[[Any, Any], Any]

    def loss(self, params: Any, buffers: Any, batch: Any, key: Array) -> tuple[Array, Any]:
        """The mean training loss of a batch, and the new buffers."""
        loss, _, buffers = self.forward(params, buffers, batch, key, training=True)
        return loss, buffers

    def forward(
        self, params: Any, buffers: Any, batch: Any, key: Array, training: bool
    ) -> tuple[Array, Any, Any]:
        """The mean loss of a batch, in at least float32, the outputs, and the new buffers."""
        x, y = _pair(batch)
        params = trees.in_order_of(self.params, params)
        buffers = trees.in_order_of(self.buffers, buffers)
        with explaining_failure(f"the model failed on a batch of {type_of(batch)}"):
            # Labels are usually int64, which must not make the user's jnp.zeros(...) float64.
            with precision_of(params, buffers, x):
                outputs, updated = self.apply(params, buffers, x, key, training)
            losses = jnp.asarray(self.losses(outputs, y))
        if losses.shape[:1] not in ((), (rows_in(batch),)) or self._crosses_rows(outputs, y):
            raise mistake(
                f"the loss of outputs {type_of(outputs)} and labels {type_of(y)} is not one "
                "number for each example",
                "Outputs of shape (n, 1) and labels of shape (n,) broadcast to (n, n).",
                "Give them the same shape, for example with outputs[:, 0].",
            )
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

    def _crosses_rows(self, outputs: Any, y: Any) -> bool:
        """Whether the loss pairs every output with every label, because one is a column."""
        shapes = {getattr(array, "shape", None) for array in (outputs, y)}
        rows = rows_in(y)
        if isinstance(rows, int) or shapes != {(rows,), (rows, 1)}:
            return False
        equations = operations_in(jax.make_jaxpr(self.losses)(outputs, y).jaxpr)
        return any(
            getattr(v.aval, "shape", ()) == (rows, rows) for e in equations for v in e.outvars
        )


def rows_in(batch: Any) -> Any:
    return jax.tree.leaves(batch)[0].shape[0]


def _pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple) or len(batch) != 2:
        raise mistake(
            f"a model trains on pairs (x, y), but a batch is {type_of(batch)}",
            "Give the data as a tuple (x, y). Either of the two may be a dict of arrays.",
        )
    return batch
