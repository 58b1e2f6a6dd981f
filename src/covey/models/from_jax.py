"""Models written in JAX."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.trees import Array
from covey.models.model import Model, composed
from covey.types.analysis import AVERAGEABLE


def from_jax(
    params: Any, apply: Callable[..., Any], loss: Callable[..., Any], *, buffers: Any = None
) -> Model:
    """A model from a pytree of parameters, `apply(params, x)` and `loss(outputs, y)`.

    The loss gives one number for each example, or their mean. With `buffers`, the model is
    `apply(params, buffers, x, key, training) -> (outputs, buffers)`, and its weights are the pair
    `(params, buffers)`.
    """
    if not callable(apply) or not callable(loss):
        raise mistake("from_jax takes parameters, then apply(params, x), then loss(outputs, y)")
    try:
        inspect.signature(apply).bind(*range(2 if buffers is None else 5))
    except TypeError:
        raise mistake(
            "`apply` takes (params, x), or with buffers= (params, buffers, x, key, training)",
            "For a key and the training mode with no buffers, pass buffers=().",
        ) from None
    params = _copied(params, "parameters")
    if reason := AVERAGEABLE.refusal(trees.type_of(params)):
        advice = "Parameters are floats. Put counters and tables in buffers=."
        raise mistake("cannot train these parameters", reason.splitlines()[0], advice)
    if buffers is None:
        run = composed(lambda p, b, x, *_: (apply(p, x), b), loss)
        return Model(params, (), run, loss, lambda p, b: p)

    def with_buffers(params: Any, buffers: Any, x: Any, key: Array, training: bool) -> Any:
        structure = jax.tree.structure(buffers)  # first, since Equinox's state is good for one use
        result = apply(params, buffers, x, key, training)
        if not isinstance(result, tuple) or list(map(jax.tree.structure, result[1:])) != [
            structure
        ]:
            raise mistake(
                "with buffers=, apply must return (outputs, buffers)",
                "The buffers that it returns must have the fields of those that it was given.",
            )
        return result

    run = composed(with_buffers, loss)
    return Model(params, _copied(buffers, "buffers"), run, loss, lambda p, b: (p, b))


def _copied(tree: Any, what: str) -> Any:
    try:
        type, parts = trees.describe(tree, trees.tensor_type)
    except CoveyError as error:
        advice = "Give a pytree of arrays. Split an Equinox module with eqx.partition."
        raise mistake(f"cannot use these {what}", str(error), advice) from None
    return trees.unflatten(type, (np.array(x, trees.tensor_type(x).numpy) for x in parts))
