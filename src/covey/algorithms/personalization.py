"""Algorithms in which each client keeps weights of its own.

FedBN (Li et al. 2021): FedAvg in which each client keeps its BatchNorm layers to itself.

shared weights:                       w = sum_k n_k w_k / sum_k n_k
BatchNorm's scale, shift, statistics: stay as client k's own training left them

Ditto (Li et al. 2021): FedAvg, beside which each client trains a model of its own.

    shared:         w as in FedAvg
    each client k:  steps on  loss_k(v_k) + mu/2 |v_k - w|²,  with the w that it was just sent

The paper calls mu lambda. v_k starts from the first w that its client is sent, and never travels.
"""

import functools
import glob
import re
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from covey import language as cv
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.averaging import fedavg
from covey.algorithms.drift import pull
from covey.algorithms.local_steps import weight_of_metrics
from covey.algorithms.optimizers import Scheduled
from covey.algorithms.training import Options, Training
from covey.errors import mistake, number_in
from covey.language import Value
from covey.models.forms import names_in
from covey.models.model import Model, checked_model

_MEAN = r"(?:batch_stats\.)?(.+\.)(?:running_)?mean(?:\.value)?"  # in PyTorch and in Flax


def fedbn(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """FedBN. Clients keep each layer with a buffer `running_mean` or `mean`, and any in `local`."""
    means = (re.fullmatch(_MEAN, name) for name in names_in(checked_model(model).buffers))
    layers = tuple(found[1] for found in means if found)
    found = [n for n in names_in(model.params) if n.removeprefix("params.").startswith(layers)]
    if not layers and not options.get("local"):
        raise mistake(
            "this model has no BatchNorm layer that covey can recognise",
            "Name the layers that clients keep with local=, or use fedavg.",
        )
    if not options.setdefault("local_buffers", True):
        raise mistake(
            "fedbn keeps buffers at the clients", "To share them, use fedavg with local=."
        )
    local = options.get("local", ())
    options["local"] = [*([local] if isinstance(local, str) else local), *map(glob.escape, found)]
    return replace(fedavg(model, optimizer, **options), name="fedbn")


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
