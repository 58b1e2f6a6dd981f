"""Local code that training algorithms share."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from covey import language as cv
from covey.errors import mistake
from covey.ir.precision import precision_of
from covey.ir.trees import Array, is_key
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
        """New parameters and state. Optax's line searches and Polyak steps read `extra`."""
        with precision_of(params):
            updates, new = self._optimizer.update(gradient, state, params, grad=gradient, **extra)
            return optax.apply_updates(params, updates), in_dtypes_of(state, new)


def train(model: Model, optimizer: Optimizer, weights: Value, batches: Value) -> Value:
    """Take a step a batch from `weights`. Gives `params`, `buffers`, mean `loss` and `rows`."""

    def start(weights: Any, key: Array) -> Any:
        state = optimizer.init(weights["params"])
        return {**weights, "optimizer": state, "key": key, "loss": 0.0, "rows": 0}

    def step(state: Any, batch: Any) -> Any:
        key, next_key = jax.random.split(state["key"])

        def objective(params: Any) -> tuple[Array, Any]:
            return model.loss(params, state["buffers"], batch, key)

        (loss, buffers), gradient = jax.value_and_grad(objective, has_aux=True)(state["params"])
        extra = {"value": loss, "value_fn": lambda params, **_: objective(params)[0]}
        params, moments = optimizer.step(state["params"], state["optimizer"], gradient, **extra)
        rows = rows_in(batch)
        stepped = {"params": params, "buffers": buffers, "optimizer": moments, "key": next_key}
        totals = {"loss": state["loss"] + loss * rows, "rows": state["rows"] + rows}
        return in_dtypes_of(state, stepped | totals)

    def finish(state: Any) -> Any:
        loss = state["loss"] / jnp.maximum(state["rows"], 1)
        return {name: state[name] for name in ("params", "buffers", "rows")} | {"loss": loss}

    return cv.map(finish, cv.reduce(step, cv.map(start, weights, cv.key(cv.CLIENTS)), batches))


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
        return new if is_key(old) else jnp.asarray(new).astype(old.dtype)

    return jax.tree.map(cast, old, new)


def _is_float(array: Array) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.inexact))
