"""Algorithms that correct for clients which drift apart.

FedProx (Li et al. 2020): FedAvg whose clients are pulled towards the server's weights w.

    each client k minimises  loss_k(u) + mu/2 |u - w|²,  so each gradient gains  mu (u - w)

The reported loss leaves the second term out.

FedNova (Wang et al. 2020): FedAvg that does not favour the clients who take more steps.

With p_k a client's share of the cohort's rows, and a_k the sum of the factors by which its
optimizer multiplied its gradients:

    g = (sum_k p_k a_k) sum_k p_k (w - w_k) / a_k;   w = optimizer(w, g)

a_k is measured as the way that the optimizer goes, in as many steps, down a constant slope of 1.
That is the paper's figure for SGD with or without momentum, times a rate that cancels. For a
training function of your own, it is the count of steps.

SCAFFOLD (Karimireddy et al. 2020, option II), for N clients of which the cohort S takes part.

    each client k:  takes K steps from w with the gradients  g + c - c_k,  and ends at w_k
                    c_k' = the mean of its K gradients g
    the server:     w = optimizer(w, mean_S (w - w_k));   c = c + sum_S (c_k' - c_k) / N

Under plain SGD, c_k' is the paper's c_k - c + (w - w_k) / (K rate). This form holds for any
optimizer. As in the paper, clients count equally, whatever their sizes.

The paper's c sums changes, so it would keep for ever each error that an aggregator's steps make.
With steps it is a running average instead:  c = c + |S| / N (aggregate_S c_k' - c).
"""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from covey import language as cv
from covey.aggregators import memory
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.optimizers import Scheduled, scaled
from covey.algorithms.training import Options, Training
from covey.errors import mistake, number_in
from covey.ir.trees import Array
from covey.language import Value
from covey.models.model import Model


def fedprox(
    model: Model,
    optimizer: Scheduled | None = None,
    *,
    mu: float = 0.01,
    **options: Unpack[Options],
) -> Algorithm:
    """FedProx. With `mu=0` it is FedAvg."""
    training, towards = Training(model, optimizer, **options), pull(number_in("mu", mu, 0))

    def one_round(state: Value, own: Value, rows: Value) -> Any:
        start = training.receive(state, own)
        trained = training.train(start, rows, towards, start.params)
        gradient = training.mean(start.params - trained.params, trained.rows)
        return training.finish(state, own, trained, gradient)

    return training.algorithm(one_round)


def pull(mu: float) -> Callable[[Any, Any, Any], Any]:
    """The correction that draws parameters towards its context."""
    return lambda *trees: jax.tree.map(lambda g, u, w: g + mu * (u - w), *trees)


def fednova(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """FedNova."""
    training = Training(model, optimizer, **options)

    def reach(steps: Array, round: Array) -> Array:
        if training.optimizer is None:
            return steps.astype(np.float32)
        optimizer = training.optimizer(round)
        origin = jax.tree.map(lambda p: jnp.zeros((1,) * p.ndim, np.float32), model.params)

        def step(_: Array, carry: Any) -> Any:
            moved, state = optimizer.step(origin, carry[1], jax.tree.map(jnp.ones_like, origin))
            return carry[0] - ravel_pytree(moved)[0], state

        first = ravel_pytree(origin)[0], optimizer.init(origin)
        try:
            return jax.lax.fori_loop(0, steps, step, first)[0].max()
        except TypeError as error:
            what = "fednova needs an optimizer that steps by the gradient alone"
            raise mistake(what, "Use optax.sgd, with or without momentum.") from error

    def one_round(state: Value, own: Value, rows: Value) -> Any:
        start = training.receive(state, own)
        trained = training.train(start, rows, lambda gradient, *_: gradient)  # to count its steps
        a = cv.map(reach, trained.steps, start.round)
        each = cv.map(scaled, start.params - trained.params, 1 / (a + (a == 0)))
        mean = training.mean(each, trained.rows)
        gradient = cv.map(scaled, mean, training.aggregator.beside(a, trained.rows))
        return training.finish(state, own, trained, gradient)

    return training.algorithm(one_round)


def scaffold(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """SCAFFOLD. It sends twice FedAvg's bytes each way, and each client remembers its c_k."""
    training = Training(model, optimizer, **options)
    aggregator = training.aggregator

    def shifted(gradient: Any, params: Any, shift: Any) -> Any:
        return jax.tree.map(lambda g, s: g + s, gradient, shift)

    def one_round(state: Value, own: Value, rows: Value, *, population: int) -> Any:
        start = training.receive(state, own)
        shift = training.broadcast(state.control) - own.control
        trained = training.train(start, rows, shifted, shift)
        control, counts = training.shared(trained.gradient), (trained.rows > 0) * 1
        gradient = training.mean(start.params - trained.params, counts)
        if aggregator.is_plain:
            change = training.mean(control - own.control, counts)
        else:
            change = training.mean(control, counts) - state.control
        count = memory.cohort() or 1 if aggregator.noise else aggregator.sum(counts)
        moved = cv.map(scaled, change, count / population)
        new, own, metrics = training.finish(state, own, trained, gradient)
        return new | {"control": state.control + moved}, own | {"control": control}, metrics

    zeros = {"control": jax.tree.map(np.zeros_like, model.params)}
    return training.algorithm(one_round, state=zeros, client_state=zeros)
