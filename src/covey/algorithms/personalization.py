"""Algorithms in which each client keeps weights of its own: FedBN and Ditto."""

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
from covey.describing.calls import recorded
from covey.errors import mistake, number_in
from covey.language import Value
from covey.models.forms import names_in
from covey.models.model import Model, checked_model

_MEAN = r"(?:batch_stats\.)?(.+\.)(?:running_)?mean(?:\.value)?"  # in PyTorch and in Flax


def fedbn(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """FedAvg in which each client keeps its BatchNorm layers to itself (FedBN).

        shared weights:                           w = sum_k n_k w_k / sum_k n_k
        BatchNorm's scale, shift and statistics:  as client k's own training left them

    Clients keep all buffers, and the parameters of each layer that has a buffer named
    `running_mean` or `mean`. Name any other layers, including Equinox's BatchNorm, with `local`.
    `run.weights_of(name)` gives a client's complete weights.

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        **options: The options of `Training`. `local_buffers` is on, and cannot be turned off.

    References:
        Li et al., 2021, "FedBN: Federated Learning on Non-IID Features via Local Batch
        Normalization".

    Examples:
        Each client keeps the mean of its own inputs.

        >>> import optax
        >>> def apply(w, buffers, x, key, training):
        ...     return w * (x - buffers["norm"]["mean"]), {"norm": {"mean": x.mean()}}
        >>> model = cv.models.from_jax(0.0, apply, optax.l2_loss, buffers={"norm": {"mean": 0.0}})
        >>> clients = cv.data.from_clients({"a": ([1.0], [2.0]), "b": ([5.0], [4.0])})
        >>> algorithm = cv.algorithms.fedbn(model, optax.sgd(0.1))
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> [float(run.weights_of(name)[1]["norm"]["mean"]) for name in "ab"]
        [1.0, 5.0]
    """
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


@recorded
def ditto(
    model: Model, optimizer: Scheduled | None = None, *, mu: float = 0.1, **options: Unpack[Options]
) -> Algorithm:
    """FedAvg, beside which each client trains a personal model (Ditto).

        shared model:   w as in FedAvg
        each client k:  takes steps on  loss_k(v_k) + mu/2 |v_k - w|²,  with the w just received

    A personal model `v_k` starts from the first weights that its client receives, and never
    travels. `run.weights_of(name)` gives it, and the history has the personal models' training loss
    as `personal_loss`. A client trains twice a round, so `dp_sgd` charges it twice.

    Args:
        model: The model to train, from `cv.models`.
        optimizer: The clients' optimizer, as `Training` takes it. Leave it out if the model has its
            own training function.
        mu: The pull towards the shared model, which the paper calls lambda. With 0, a personal
            model trains on its client's rows alone.
        **options: The options of `Training`, such as `batch_size`, `epochs` and `aggregator`.

    References:
        Li et al., 2021, "Ditto: Fair and Robust Federated Learning Through Personalization".

    Examples:
        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients({"a": ([1.0], [2.0]), "b": ([1.0], [4.0])})
        >>> algorithm = cv.algorithms.ditto(model, optax.sgd(0.5))
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> float(run.weights), float(run.weights_of("a")), float(run.weights_of("b"))
        (1.5, 1.0, 2.0)
    """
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
