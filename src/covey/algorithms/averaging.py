"""Federated averaging, its variants with a server optimizer, and FedSGD."""

from dataclasses import replace
from typing import Any, Unpack

import jax.numpy as jnp
import optax

from covey.aggregators.chains import Steps
from covey.aggregators.codecs import Codec
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.optimizers import Scheduled, adaptive
from covey.algorithms.training import ClientOptions, Options, Training
from covey.describing.calls import recorded
from covey.errors import mistake, number_in
from covey.language import Value
from covey.models.model import Model, checked_model


def fedavg(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """Federated averaging (FedAvg).

    Each client trains the server's weights on its own rows, and the server treats the mean change
    as a gradient. Clients are weighted by the number of rows that they trained on.

        each client k:  w_k = w after local steps on its n_k rows
        the server:     g = sum_k n_k (w - w_k) / sum_k n_k
                        w = server_optimizer(w, g)

    With the default server optimizer, SGD at rate 1, the new weights are the weighted mean of the
    clients' weights.

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        **options: The options of `Training`, such as `batch_size`, `epochs` and `aggregator`.

    References:
        McMahan et al., 2017, "Communication-Efficient Learning of Deep Networks from Decentralized
        Data".

    Examples:
        One client reaches 2 on one row, and the other reaches 5 on two rows.

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0, 1.0], [5.0, 5.0])])
        >>> algorithm = cv.algorithms.fedavg(model, optax.sgd(1.0))
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(float(run.weights), 3)
        4.0
    """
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
    """Return FedAvg with the optimizer `server` at the server, renamed to `name`."""
    if "server_optimizer" in options:
        advice = "Set its `server_rate`, or use fedavg with your `server_optimizer`."
        raise mistake(f"{name} has a server optimizer of its own", advice)
    algorithm = fedavg(model, optimizer, server_optimizer=server, **options)
    return replace(_without(algorithm, "server_optimizer"), name=name)


def _without(algorithm: Algorithm, *unsaid: str) -> Algorithm:
    """Leave arguments that the user did not give out of a run's settings."""

    def arguments(rounds: int) -> dict[str, str]:
        return {name: x for name, x in algorithm._arguments(rounds).items() if name not in unsaid}

    return replace(algorithm, _arguments=arguments)


@recorded
def fedavgm(
    model: Model,
    optimizer: Scheduled | None = None,
    *,
    server_rate: float | optax.Schedule = 1.0,
    momentum: float = 0.9,
    **options: Unpack[ClientOptions],
) -> Algorithm:
    """FedAvg with heavy-ball momentum at the server (FedAvgM).

    With `g` the clients' weighted mean of old weights minus new ones, and `v = 0` at first:

        v = momentum v + g
        w = w - server_rate v

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        server_rate: The server's learning rate, or an Optax schedule that counts rounds from 0.
        momentum: The decay of the velocity, at least 0 and below 1.
        **options: The options of `Training`, except `server_optimizer`.

    References:
        Hsu et al., 2019, "Measuring the Effects of Non-Identical Data Distribution for Federated
        Visual Classification".

    Examples:
        The first step is 1.5, and the second is 0.75 + 0.9 * 1.5.

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> algorithm = cv.algorithms.fedavgm(model, optax.sgd(0.5), momentum=0.9)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=2))
        >>> round(float(run.weights), 3)
        3.6
    """
    server = optax.sgd(server_rate, number_in("momentum", momentum, 0, 1))
    return with_server("fedavgm", server, model, optimizer, options)


@recorded
def fedadagrad(
    model: Model,
    optimizer: Scheduled | None = None,
    *,
    server_rate: float | optax.Schedule = 0.01,
    b1: float = 0.0,
    tau: float = 1e-3,
    **options: Unpack[ClientOptions],
) -> Algorithm:
    """FedAvg with Adagrad at the server (FedAdagrad).

    With `g` the clients' weighted mean of old weights minus new ones, `m = v = 0` at first, and no
    bias correction:

        m = b1 m + (1 - b1) g
        v = v + g²
        w = w - server_rate m / (√v + tau)

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        server_rate: The server's learning rate, or an Optax schedule that counts rounds from 0.
        b1: The decay of the first moment, at least 0 and below 1.
        tau: Added to the denominator. A larger value makes the steps less adaptive.
        **options: The options of `Training`, except `server_optimizer`.

    References:
        Reddi et al., 2021, "Adaptive Federated Optimization", algorithm 2.

    Examples:
        Here `g` is -1.5, so the step is 1.5 / (1.5 + 0.5).

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> algorithm = cv.algorithms.fedadagrad(model, optax.sgd(0.5), server_rate=1.0, tau=0.5)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(float(run.weights), 3)
        0.75
    """
    server = adaptive(server_rate, b1, tau, lambda v, square: v + square)
    return with_server("fedadagrad", server, model, optimizer, options)


@recorded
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
    """FedAvg with Adam at the server (FedAdam).

    With `g` the clients' weighted mean of old weights minus new ones, and `m = v = 0` at first:

        m = b1 m + (1 - b1) g
        v = b2 v + (1 - b2) g²
        w = w - server_rate m / (√v + tau)

    Unlike `optax.adam`, it has no bias correction.

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        server_rate: The server's learning rate, or an Optax schedule that counts rounds from 0.
        b1: The decay of the first moment, at least 0 and below 1.
        b2: The decay of the second moment, at least 0 and below 1.
        tau: Added to the denominator. A larger value makes the steps less adaptive.
        **options: The options of `Training`, except `server_optimizer`.

    References:
        Reddi et al., 2021, "Adaptive Federated Optimization", algorithm 2.

    Examples:
        Here `g` is -1.5, so the step is 0.15 / (0.15 + 0.001).

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> algorithm = cv.algorithms.fedadam(model, optax.sgd(0.5), server_rate=1.0)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(float(run.weights), 3)
        0.993
    """
    number_in("b2", b2, 0, 1)
    server = adaptive(server_rate, b1, tau, lambda v, square: b2 * v + (1 - b2) * square)
    return with_server("fedadam", server, model, optimizer, options)


@recorded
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
    """FedAvg with Yogi at the server (FedYogi).

    With `g` the clients' weighted mean of old weights minus new ones, `m = v = 0` at first, and no
    bias correction:

        m = b1 m + (1 - b1) g
        v = v - (1 - b2) g² sign(v - g²)
        w = w - server_rate m / (√v + tau)

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        server_rate: The server's learning rate, or an Optax schedule that counts rounds from 0.
        b1: The decay of the first moment, at least 0 and below 1.
        b2: Sets how slowly the second moment changes, at least 0 and below 1.
        tau: Added to the denominator. A larger value makes the steps less adaptive.
        **options: The options of `Training`, except `server_optimizer`.

    References:
        Reddi et al., 2021, "Adaptive Federated Optimization", algorithm 2.

    Examples:
        Here `g` is -1.5, so the step is 0.15 / (0.15 + 0.001).

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> algorithm = cv.algorithms.fedyogi(model, optax.sgd(0.5), server_rate=1.0)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(float(run.weights), 3)
        0.993
    """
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
    """Federated SGD (FedSGD): one gradient step a round on the cohort's pooled rows.

    Clients take no steps of their own. Each computes one gradient, with all its rows as one batch.

        each client k:  g_k = the gradient at w of its mean loss over its n_k rows
        the server:     w = optimizer(w, sum_k n_k g_k / sum_k n_k)

    Args:
        model: The model to train. One with its own training function is refused.
        optimizer: The server's optimizer: Optax's, or for a PyTorch model one of `torch.optim`.
        local_buffers: Whether each client keeps all buffers to itself.
        aggregator: A step or chain from `cv.aggregators` that combines the gradients. The default
            is the weighted mean.
        download: A codec that compresses the parameters on their way to the clients.

    References:
        McMahan et al., 2017, "Communication-Efficient Learning of Deep Networks from Decentralized
        Data".

    Examples:
        The clients' gradients are -2 and -4.

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> algorithm = cv.algorithms.fedsgd(model, optax.sgd(0.1))
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(float(run.weights), 3)
        0.3
    """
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

    return _without(training.algorithm(one_round), "optimizer", "shuffle")
