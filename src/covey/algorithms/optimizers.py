"""Optax optimizers as algorithms use them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey.errors import mistake, number_in
from covey.ir.precision import precision_of
from covey.ir.trees import Array, is_key

Scheduled = optax.GradientTransformation | Callable[[Array], optax.GradientTransformation]

KINDS = optax.GradientTransformation | optax.MultiSteps


class Optimizer:
    """Any Optax optimizer, with its state kept in the dtypes that it starts in."""

    def __init__(self, optimizer: Any, name: str) -> None:
        if not isinstance(optimizer, KINDS):
            raise mistake(
                f"`{name}` must be an Optax optimizer, not {' '.join(repr(optimizer).split()):.60}",
                "Make one with optax.sgd(0.1, momentum=0.9) or optax.adam(1e-3), for any model.",
            )
        self._optimizer = optax.with_extra_args_support(optimizer)

    def init(self, params: Any) -> Any:
        with precision_of(params):
            return self._optimizer.init(jax.tree.map(jnp.asarray, params))

    def update(self, params: Any, state: Any, gradient: Any, **extra: Any) -> tuple[Any, Any]:
        """The change and the new state. Optax's line searches and Polyak steps read `extra`."""
        with precision_of(params):
            updates, new = self._optimizer.update(gradient, state, params, grad=gradient, **extra)
            return updates, in_dtypes_of(state, new)

    def step(self, params: Any, state: Any, gradient: Any, **extra: Any) -> tuple[Any, Any]:
        updates, state = self.update(params, state, gradient, **extra)
        with precision_of(params):
            return optax.apply_updates(params, updates), state


def by_round(optimizer: Any) -> Callable[[Array], Optimizer]:
    """The clients' optimizer for each round, from one optimizer or a function that makes them."""
    maker = optimizer.func if isinstance(optimizer, functools.partial) else optimizer
    # optax.sgd itself is a function of one number too, and would take the round for its rate.
    if not callable(maker) or str(getattr(maker, "__module__", "")).startswith(("optax", "torch")):
        fixed = Optimizer(optimizer, "optimizer")
        return lambda round: fixed
    return lambda round: Optimizer(optimizer(round), "optimizer(round)")


def adaptive(
    rate: float | optax.Schedule, b1: float, tau: float, second: Callable[[Array, Array], Array]
) -> optax.GradientTransformation:
    """The server's rule in Reddi et al. (2021), from m = v = 0 and with no bias correction.

    m = b1 m + (1 - b1) g;   v = second(v, g²);   the step is -rate m / (√v + tau)
    """

    b1, tau = number_in("b1", b1, 0, 1), number_in("tau", tau, 0)

    def init(params: Any) -> Any:
        return {name: jax.tree.map(jnp.zeros_like, params) for name in ("m", "v")}

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        m = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state["m"], gradient)
        v = jax.tree.map(lambda v, g: second(v, g * g), state["v"], gradient)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + tau), m, v), {"m": m, "v": v}

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(rate)
    )


def with_new_keys(state: Any, key: Array) -> Any:
    """An optimizer's first state, with any random key in it made to depend on `key` too."""

    def renewed(path: Any, x: Array) -> Array:
        is_named = re.search("key|rng", jax.tree_util.keystr(path[-1:]))
        is_raw = is_named and getattr(x, "dtype", None) == np.uint32 and x.shape == (2,)
        if not (is_raw or (is_key(x) and not x.shape)):
            return x
        return jax.random.fold_in(jax.random.fold_in(x, key[0]), key[1])

    return jax.tree.unflatten(
        jax.tree.structure(state), [renewed(*pair) for pair in jax.tree.leaves_with_path(state)]
    )


def scaled(tree: Any, by: Array) -> Any:
    """`tree` times a number, in the dtypes that it has."""
    return jax.tree.map(lambda x: (x * by).astype(x.dtype), tree)


def in_dtypes_of(old: Any, new: Any) -> Any:
    def cast(old: Array, new: Array) -> Array:
        return new if is_key(old) else jnp.asarray(new).astype(old.dtype)

    return jax.tree.map(cast, old, new)
