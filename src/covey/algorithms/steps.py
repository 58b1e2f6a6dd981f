"""Local code that training algorithms share."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from covey import language as cv
from covey.errors import mistake
from covey.ir.precision import precision_of
from covey.ir.trees import Array
from covey.language import Value
from covey.models.model import Model, rows_in


class Optimizer:
    """Any Optax optimizer, with its state kept in the dtypes that it starts in."""

    def __init__(self, optimizer: Any, name: str) -> None:
        if not isinstance(optimizer, optax.GradientTransformation | optax.MultiSteps):
            raise mistake(
                f"`{name}` must be an Optax optimizer, not {optimizer!r:.60}",
                "Make one, for example with optax.sgd(0.1).",
            )
        self._optimizer = optax.with_extra_args_support(optimizer)

    def init(self, params: Any) -> Any:
        with precision_of(params):
            return self._optimizer.init(jax.tree.map(jnp.asarray, params))

    def step(self, params: Any, state: Any, gradient: Any, **extra: Any) -> tuple[Any, Any]:
        """New parameters and state. `extra` is for optimizers that want the loss as well."""
        with precision_of(params):
            updates, new = self._optimizer.update(gradient, state, params, grad=gradient, **extra)
            return optax.apply_updates(params, updates), in_dtypes_of(state, new)


def train(model: Model, optimizer: Optimizer, weights: Value, batches: Value) -> Value:
    """Train from `weights`, a step a batch. Gives `params`, `buffers`, mean `loss` and `rows` seen."""

    def start(weights: Any, key: Array) -> Any:
        state = optimizer.init(weights["params"])
        return {**weights, "optimizer": state, "key": key}

    def step(progress: Any, batch: Any) -> Any:
        state, total, rows = progress
        key, next_key = jax.random.split(state["key"])

        def objective(params: Any) -> tuple[Array, Any]:
            return model.loss(params, state["buffers"], batch, key)

        (loss, buffers), gradient = jax.value_and_grad(objective, has_aux=True)(state["params"])
        params, optimizer_state = optimizer.step(
            state["params"], state["optimizer"], gradient, **_loss_arguments(loss, objective)
        )
        buffers = in_dtypes_of(state["buffers"], buffers)
        state = {
            "params": params,
            "buffers": buffers,
            "optimizer": optimizer_state,
            "key": next_key,
        }
        size = jnp.asarray(rows_in(batch)).astype(rows.dtype)
        return state, total + loss.astype(total.dtype) * size, rows + size

    def finish(state: Any, total: Array, rows: Array) -> Any:
        loss = total / jnp.maximum(rows, 1)
        return {"params": state["params"], "buffers": state["buffers"], "loss": loss, "rows": rows}

    first = cv.map(lambda *args: (start(*args), 0.0, 0), weights, cv.key(cv.CLIENTS))
    return cv.map(finish, *cv.reduce(step, first, batches))


def combine_buffers(buffers: Value, weight: Value) -> Value:
    """The weighted mean of the clients' float buffers, and the maximum of the others."""

    def apart(buffers: Any) -> Any:
        def only(floats: bool) -> Any:
            return jax.tree.map(lambda x: x if _is_float(x) == floats else None, buffers)

        return only(True), jax.tree.map(lambda x: x * 1 if x.dtype == bool else x, only(False))

    def together(floats: Any, others: Any) -> Any:
        return jax.tree.map(
            lambda a, b: b if a is None else a, floats, others, is_leaf=lambda x: x is None
        )

    floats, others = cv.map(apart, buffers)
    return cv.map(together, cv.mean(floats, weight), cv.max(others))


def in_dtypes_of(old: Any, new: Any) -> Any:
    def cast(old: Array, new: Array) -> Array:
        is_key = jax.dtypes.issubdtype(old.dtype, jax.dtypes.prng_key)
        return new if is_key else jnp.asarray(new).astype(old.dtype)

    return jax.tree.map(cast, old, new)


def _is_float(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))


def _loss_arguments(loss: Array, objective: Any) -> dict[str, Any]:
    """What Optax's line searches, Polyak steps and plateau schedules ask for."""
    return {"value": loss, "value_fn": lambda params, **_: objective(params)[0]}
