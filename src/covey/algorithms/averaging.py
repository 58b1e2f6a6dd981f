"""Federated averaging, its server optimizers, and FedSGD.

Federated averaging (McMahan et al. 2017), with a server optimizer (Reddi et al. 2021).

    each client k:  w_k = w after local steps on its n_k rows
    the server:     g = sum_k n_k (w - w_k) / sum_k n_k;  w = optimizer(w, g)

With the default server optimizer, SGD at rate 1, the new w is the weighted mean of the w_k.

FedAvgM (Hsu et al. 2019): FedAvg with momentum at the server.

With g the clients' mean of old weights minus new ones, and v = 0 at first:

    v = momentum v + g;   w = w - server_rate v

FedAdagrad (Reddi et al. 2021, algorithm 2), from m = v = 0 and with no bias correction.

With g the clients' mean of old weights minus new ones:

    m = b1 m + (1 - b1) g;   v = v + g²;   w = w - server_rate m / (√v + tau)

FedAdam (Reddi et al. 2021, algorithm 2), from m = v = 0 and with no bias correction.

With g the clients' mean of old weights minus new ones:

    m = b1 m + (1 - b1) g;   v = b2 v + (1 - b2) g²;   w = w - server_rate m / (√v + tau)

FedYogi (Reddi et al. 2021, algorithm 2), from m = v = 0 and with no bias correction.

With g the clients' mean of old weights minus new ones:

    m = b1 m + (1 - b1) g;   v = v - (1 - b2) g² sign(v - g²);   w = w - server_rate m / (√v + tau)

FedSGD (McMahan et al. 2017): gradient descent on the cohort's pooled rows.

each client k:  g_k = the gradient of its mean loss over all its n_k rows, at w
the server:     w = optimizer(w, sum_k n_k g_k / sum_k n_k)
"""

from dataclasses import replace
from typing import Any, Unpack

import jax.numpy as jnp
import optax

from covey.aggregators.chains import Steps
from covey.aggregators.codecs import Codec
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.optimizers import Scheduled, adaptive
from covey.algorithms.training import ClientOptions, Options, Training
from covey.errors import mistake, number_in
from covey.language import Value
from covey.models.model import Model, checked_model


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


def fedavgm(
    model: Model,
    optimizer: Scheduled | None = None,
    *,
    server_rate: float | optax.Schedule = 1.0,
    momentum: float = 0.9,
    **options: Unpack[ClientOptions],
) -> Algorithm:
    """FedAvgM, with heavy-ball momentum."""
    server = optax.sgd(server_rate, number_in("momentum", momentum, 0, 1))
    return with_server("fedavgm", server, model, optimizer, options)


def fedadagrad(
    model: Model,
    optimizer: Scheduled | None = None,
    *,
    server_rate: float | optax.Schedule = 0.01,
    b1: float = 0.0,
    tau: float = 1e-3,
    **options: Unpack[ClientOptions],
) -> Algorithm:
    """FedAdagrad."""
    server = adaptive(server_rate, b1, tau, lambda v, square: v + square)
    return with_server("fedadagrad", server, model, optimizer, options)


def fedadam(
    model: Model,
    optimizer: Scheduled | None = None,
    *,
    server_rate: float | optax.Schedule = 0.01,
    b1: float = 0.9,
    b2: float = 0.99,
    tau: float = 1e-3,
    **options: Unpack[ClientOptions],
) -> Algorithm:
    """FedAdam."""
    number_in("b2", b2, 0, 1)
    server = adaptive(server_rate, b1, tau, lambda v, square: b2 * v + (1 - b2) * square)
    return with_server("fedadam", server, model, optimizer, options)


def fedyogi(
    model: Model,
    optimizer: Scheduled | None = None,
    *,
    server_rate: float | optax.Schedule = 0.01,
    b1: float = 0.9,
    b2: float = 0.99,
    tau: float = 1e-3,
    **options: Unpack[ClientOptions],
) -> Algorithm:
    """FedYogi."""
    number_in("b2", b2, 0, 1)
    server = adaptive(
        server_rate, b1, tau, lambda v, square: v - (1 - b2) * square * jnp.sign(v - square)
    )
    return with_server("fedyogi", server, model, optimizer, options)


def fedsgd(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    local_buffers: bool = False,
    aggregator: Steps | None = None,
    download: Codec | None = None,
) -> Algorithm:
    """FedSGD. `optimizer` is the server's, and a client's rows make one batch."""
    if checked_model(model).trainer:
        raise mistake("fedsgd needs gradients, and this model takes its own steps", "Use fedavg.")
    training = Training(
        model,
        optax.set_to_zero(),
        batch_size=None,
        shuffle=False,
        local_buffers=local_buffers,
        server_optimizer=optimizer,
        aggregator=aggregator,
        download=download,
    )

    def one_round(state: Value, own: Value, rows: Value) -> Any:
        measured = training.train(training.receive(state, own), rows)
        gradient = training.mean(measured.gradient, measured.rows)
        return training.finish(state, own, measured, gradient)

    return training.algorithm(one_round)
