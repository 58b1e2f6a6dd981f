"""What a model carries from row to row in training, which differential privacy cannot allow.

Four batches are made of the halves a, b, c and d. A loss that is a sum over rows has
f(a, b) + f(c, d) = f(a, d) + f(c, b), and an output that keeps to its row depends on one half.
Each batch gets the same key, and each place in it so the same dropout.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey.ir import trees
from covey.ir.precision import epsilon_of, full_precision
from covey.ir.trees import Array
from covey.models import trials
from covey.models.model import Model, split_batch
from covey.models.names import by_name
from covey.types import Type
from covey.types.analysis import tensors

_ROWS = 4  # in each half of a batch
_TRIALS = 3  # on rows drawn at random, beside those that hold each label


class Dependence:
    """`buffers` has the names of those that training changes, and `cause` what else mixes rows.

    The loss `is_sum` if it is not divided by the number of rows.
    """

    def __init__(self, model: Model, row: Type) -> None:
        example = (np.zeros((1, *(t.fixed_shape or ())), t.numpy) for t in tensors(row))
        like = split_batch(trees.unflatten(row, example))
        shell, params = trees.split(trials.without_zeros(model.params))

        @jax.jit
        def measure(params: list[Array], arrays: list[Array]) -> Any:
            x, y = trees.unflatten(trees.split(like)[0], arrays)
            given = trees.unflatten(shell, params), model.buffers
            result = model.forward(*given, (x, y), jax.random.PRNGKey(0), training=True)
            self.is_sum = result.is_sum
            return result.pooled(2 * _ROWS)[0], result.outputs, by_name(result.buffers)

        self.buffers: set[str] = set()
        self.cause, self.is_sum = "", False
        with jax.core.eval_context(), full_precision():
            of_two = jax.eval_shape(measure, params, trees.split(trials.batch(like, 2))[1])[1]
        halves = list(trials.with_each_label(like, _ROWS))
        more = 4 * _TRIALS + -len(halves) % 4
        halves += [trials.batch(like, _ROWS, seed) for seed in range(more)]
        for start in range(0, len(halves), 4):
            batches = _crossed(halves[start : start + 4])
            with jax.core.eval_context(), full_precision():
                try:
                    found = [measure(params, trees.split(batch)[1]) for batch in batches]
                    losses, outputs, buffers = zip(*jax.device_get(found), strict=True)
                except jax.errors.JaxRuntimeError:  # a bad row is the concern of its client
                    continue
            first = by_name(model.buffers)
            self.buffers |= {n for n in first if not np.array_equal(first[n], buffers[0][n])}
            leaves = zip(*map(jax.tree.leaves, (of_two, *outputs)), strict=True)
            if any(mixes_rows(four) for two, *four in leaves if two.shape != four[0].shape):
                self.cause = model.mixing_layer(batches) or "the model's forward pass"
                break
            if _exceeds_rounding(losses, lambda ab, cd, ad, cb: abs(ab + cd - ad - cb)):
                self.cause = "the loss"


def mixes_rows(outputs: Sequence[Array]) -> bool:
    """Of what the four batches give. A total over the batch has no axis of rows, and may."""
    return 2 * _ROWS in outputs[0].shape and _exceeds_rounding(
        outputs, lambda ab, _, ad, cb: np.minimum(abs(ab - ad), abs(ab - cb))
    )


def _exceeds_rounding(arrays: Sequence[Array], gap: Callable[..., Array]) -> bool:
    """What is not finite says nothing."""
    if not jnp.issubdtype(arrays[0].dtype, np.floating):
        return False
    wide = np.stack(arrays).astype(float)
    size = np.nan_to_num(abs(wide), posinf=0).max(initial=0)
    with np.errstate(invalid="ignore"):
        return bool((gap(*wide) > min(100 * epsilon_of(arrays[0]), 0.05) * size).any())


def _crossed(halves: list[Any]) -> list[Any]:
    shell, columns = trees.split(halves[0])[0], [trees.split(half)[1] for half in halves]
    pairs = (zip(columns[i], columns[j], strict=True) for i, j in ((0, 1), (2, 3), (0, 3), (2, 1)))
    return [trees.unflatten(shell, map(np.concatenate, pair)) for pair in pairs]
