"""FedSGD (McMahan et al. 2017): gradient descent on the cohort's pooled rows.

each client k:  g_k = the gradient of its mean loss over all its n_k rows, at w
the server:     w = optimizer(w, sum_k n_k g_k / sum_k n_k)
"""

from typing import Any

import optax

from covey.aggregators.chains import Steps
from covey.aggregators.codecs import Codec
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.training import Training
from covey.errors import mistake
from covey.language import Value
from covey.models.model import Model, checked_model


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
