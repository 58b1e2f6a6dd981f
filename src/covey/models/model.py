"""What algorithms know of a model, whichever framework it came from."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from covey.errors import mistake
from covey.ir import trees
from covey.ir.precision import precision_of, summed_in
from covey.ir.trees import Array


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
        # Labels are usually int64, which must not make the user's jnp.zeros(...) float64.
        with precision_of(params, buffers, x):
            outputs, updated = self.apply(params, buffers, x, key, training)
        losses = jnp.asarray(self.losses(outputs, y))
        rows = rows_in(batch)
        if losses.shape[:1] not in ((), (rows,)) or rows in losses.shape[1:]:
            raise mistake(
                f"the loss gives {trees.tensor_type(losses)}, and not one number for each example",
                "Outputs of shape (n, 1) and labels of shape (n,) broadcast to (n, n).",
                "Give them the same shape, for example with outputs[:, 0].",
            )
        return losses.astype(summed_in(trees.tensor_type(losses)).numpy).mean(), outputs, updated


def rows_in(batch: Any) -> Any:
    return jax.tree.leaves(batch)[0].shape[0]


def _pair(batch: Any) -> tuple[Any, Any]:
    if not isinstance(batch, tuple) or len(batch) != 2:
        found, _ = trees.describe(batch, trees.tensor_type)
        raise mistake(
            f"a model trains on pairs (x, y), but a batch is {found}",
            "Give the data as a tuple (x, y). Either of the two may be a dict of arrays.",
        )
    return batch
