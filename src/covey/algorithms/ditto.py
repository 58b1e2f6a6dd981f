"""Ditto (Li et al. 2021): FedAvg, beside which each client trains a model of its own.

    shared:         w as in FedAvg
    each client k:  steps on  loss_k(v_k) + mu/2 |v_k - w|²,  with the w that it was just sent

The paper calls mu lambda. v_k starts from the first w that its client is sent, and never travels.
"""

import functools
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from covey import language as cv
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.fedprox import pull
from covey.algorithms.local_steps import weight_of_metrics
from covey.algorithms.optimizers import Scheduled
from covey.algorithms.training import Options, Training
from covey.errors import number_in
from covey.language import Value
from covey.models.model import Model


def ditto(
    model: Model, optimizer: Scheduled | None = None, *, mu: float = 0.1, **options: Unpack[Options]
) -> Algorithm:
    """Ditto. With `mu=0`, each client's own model learns from its rows alone."""
    training, towards = Training(model, optimizer, **options), pull(number_in("mu", mu, 0))

    def own_weights(shared: Any, own: Any) -> Any:
        choose = functools.partial(jnp.where, own["started"])
        return jax.tree.map(choose, own["personal"], {name: shared[name] for name in first})

    def one_round(state: Value, own: Value, rows: Value) -> Any:
        start = training.receive(state, own)
        trained = training.train(start, rows)
        mine = training.train(start | cv.map(own_weights, start, own), rows, towards, start.params)
        gradient = training.mean(start.params - trained.params, trained.rows)
        state, own, metrics = training.finish(state, own, trained, gradient)
        personal = {"personal": {name: mine[name] for name in first}, "started": mine.rows > 0}
        if "train_loss" in metrics:
            weight = weight_of_metrics(mine)
            metrics["personal_loss"] = training.aggregator.mean(mine.metrics.loss, weight)
        return state, own | personal, metrics

    first = {"params": model.params, "buffers": model.buffers}
    algorithm = training.algorithm(one_round, client_state={"personal": first, "started": False})
    return replace(algorithm, own_weights=own_weights)
