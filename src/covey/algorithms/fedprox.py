"""FedProx (Li et al. 2020): FedAvg whose clients are pulled towards the server's weights w.

    each client k minimises  loss_k(u) + mu/2 |u - w|²,  so each gradient gains  mu (u - w)

The reported loss leaves the second term out.
"""

from collections.abc import Callable
from typing import Any, Unpack

import jax

from covey.algorithms.algorithm import Algorithm
from covey.algorithms.optimizers import Scheduled
from covey.algorithms.training import Options, Training
from covey.errors import number_in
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
