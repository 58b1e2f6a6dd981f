"""Algorithms that correct for client drift: FedProx, FedNova and SCAFFOLD."""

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
from covey.describing.calls import recorded
from covey.errors import mistake, number_in
from covey.ir.trees import Array
from covey.language import Value
from covey.models.model import Model


@recorded
def fedprox(
    model: Model,
    optimizer: Scheduled | None = None,
    *,
    mu: float = 0.01,
    **options: Unpack[Options],
) -> Algorithm:
    """FedAvg with a proximal term that pulls clients towards the server's weights (FedProx).

    With `w` the server's weights and `u` a client's:

        each client k:  minimises  loss_k(u) + mu/2 |u - w|²
                        by adding  mu (u - w)  to each gradient
        the server:     as in FedAvg

    The reported loss does not include the proximal term.

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        mu: The strength of the proximal term. With 0, this is FedAvg.
        **options: The options of `Training`, such as `batch_size`, `epochs` and `aggregator`.

    References:
        Li et al., 2020, "Federated Optimization in Heterogeneous Networks".

    Examples:
        The pull cancels each client's second step. FedAvg would reach 2.25.

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> algorithm = cv.algorithms.fedprox(model, optax.sgd(0.5), mu=1.0, steps=2)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(float(run.weights), 3)
        1.5
    """
    training, towards = Training(model, optimizer, **options), pull(number_in("mu", mu, 0))

    def one_round(state: Value, own: Value, rows: Value) -> Any:
        start = training.receive(state, own)
        trained = training.train(start, rows, towards, start.params)
        gradient = training.mean(start.params - trained.params, trained.rows)
        return training.finish(state, own, trained, gradient)

    return training.algorithm(one_round)


def pull(mu: float) -> Callable[[Any, Any, Any], Any]:
    """Return a correction that adds the proximal gradient `mu (params - context)`."""
    return lambda *trees: jax.tree.map(lambda g, u, w: g + mu * (u - w), *trees)


def fednova(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """FedAvg with normalised updates, so that more local steps give no more influence (FedNova).

    With `p_k` a client's share of the cohort's rows, and `a_k` the sum of the factors by which its
    optimizer multiplied its gradients:

        g = (sum_k p_k a_k) sum_k p_k (w - w_k) / a_k
        w = server_optimizer(w, g)

    `a_k` is measured as the distance that the optimizer moves in as many steps with a constant
    gradient of 1, so momentum needs no setting. For SGD with or without momentum, this is the
    paper's factor times the learning rate, which cancels. For a model with its own training
    function, it is the number of steps. An optimizer that reads the loss is refused.

    An aggregator's steps see each update divided by `a_k`, which for plain SGD is the rate times
    the steps, so set bounds on that scale. The `a_k` are combined as buffers are.
    `cv.aggregators.gaussian` is refused, because it does not cover them.

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        **options: The options of `Training`, such as `batch_size`, `epochs` and `aggregator`.

    References:
        Wang et al., 2020, "Tackling the Objective Inconsistency Problem in Heterogeneous Federated
        Optimization".

    Examples:
        One client moves by 1 in one step, and the other by 3 in two. FedAvg would give 2.333.

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0, 1.0], [4.0, 4.0])])
        >>> algorithm = cv.algorithms.fednova(model, optax.sgd(0.5), batch_size=1)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(float(run.weights), 3)
        2.222
    """
    training = Training(model, optimizer, **options)

    def reach(steps: Array, round: Array) -> Array:
        if model.trainer:
            return steps.astype(np.float32)
        optimizer = training.optimizer()(round)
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
        a = cv.map(reach, trained.steps, training.schedule(start.round))
        each = cv.map(scaled, start.params - trained.params, 1 / (a + (a == 0)))
        mean = training.mean(each, trained.rows)
        gradient = cv.map(scaled, mean, training.aggregator.beside(a, trained.rows))
        return training.finish(state, own, trained, gradient)

    return training.algorithm(one_round)


def scaffold(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """FedAvg with control variates that correct each local step for client drift (SCAFFOLD).

    The server keeps a control variate `c`, and each client its own `c_k`, all zero at first. For
    `N` clients, of which the cohort `S` takes part:

        each client k:  w_k  = w after K steps with the gradients  g + c - c_k
                        c_k' = the mean of its K gradients g
        the server:     w = server_optimizer(w, mean_S (w - w_k))
                        c = c + sum_S (c_k' - c_k) / N

    Under plain SGD, `c_k'` equals the paper's option II, `c_k - c + (w - w_k) / (K rate)`. The form
    above holds for any optimizer. As in the paper, clients count equally, whatever their sizes. A
    round sends twice FedAvg's bytes in each direction.

    With an `aggregator`, the control variates go through it too. A sum of changes would keep every
    error that its steps make, so `c` is then a running average:

        c = c + |S| / N (aggregate_S c_k' - c)

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        **options: The options of `Training`, such as `batch_size`, `epochs` and `aggregator`.

    References:
        Karimireddy et al., 2020, "SCAFFOLD: Stochastic Controlled Averaging for Federated
        Learning".

    Examples:
        The clients' gradients are -2 and -4, and `c` becomes their mean.

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> algorithm = cv.algorithms.scaffold(model, optax.sgd(0.5))
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> float(run.weights), float(run.state["control"])
        (1.5, -3.0)
    """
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
