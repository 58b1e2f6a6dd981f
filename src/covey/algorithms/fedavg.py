"""Federated averaging (McMahan et al. 2017), with a server optimizer (Reddi et al. 2021).

    each client k:  w_k = w after local steps on its n_k rows
    the server:     g = sum_k n_k (w - w_k) / sum_k n_k;  w = optimizer(w, g)

With the default server optimizer, SGD at rate 1, the new w is the weighted mean of the w_k.
"""

from dataclasses import replace
from typing import Any, Unpack

import optax

from covey.algorithms.algorithm import Algorithm
from covey.algorithms.optimizers import Scheduled
from covey.algorithms.training import ClientOptions, Options, Training
from covey.errors import mistake
from covey.language import Value
from covey.models.model import Model


def fedavg(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """FedAvg. The options are those of `Training`."""
    training = Training(model, optimizer, **options)

    def one_round(state: Value, own: Value, rows: Value) -> Any:
        start = training.receive(state, own)
        trained = training.train(start, rows)
        gradient = training.mean(start.params - trained.params, trained.rows)
        return training.finish(state, own, trained, gradient)

    return training.algorithm(one_round)


def with_server(
    name: str,
    server: optax.GradientTransformation,
    model: Model,
    optimizer: Scheduled | None,
    options: ClientOptions,
) -> Algorithm:
    """FedAvg under the `name` that it has with this optimizer at the server."""
    if "server_optimizer" in options:
        advice = "Set its `server_rate`, or use fedavg with your `server_optimizer`."
        raise mistake(f"{name} has a server optimizer of its own", advice)
    return replace(fedavg(model, optimizer, server_optimizer=server, **options), name=name)
