"""FedNova (Wang et al. 2020): FedAvg that does not favour the clients who take more steps.

With p_k a client's share of the cohort's rows, and a_k the sum of the factors by which its
optimizer multiplied its gradients:

    g = (sum_k p_k a_k) sum_k p_k (w - w_k) / a_k;   w = optimizer(w, g)

a_k is measured as the way that the optimizer goes, in as many steps, down a constant slope of 1.
That is the paper's figure for SGD with or without momentum, times a rate that cancels. For a
training function of your own, it is the count of steps.
"""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from covey import language as cv
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.optimizers import Scheduled, scaled
from covey.algorithms.training import Options, Training
from covey.errors import mistake
from covey.ir.trees import Array
from covey.language import Value
from covey.models.model import Model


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
