"""FedAdagrad (Reddi et al. 2021, algorithm 2), from m = v = 0 and with no bias correction.

With g the clients' mean of old weights minus new ones:

    m = b1 m + (1 - b1) g;   v = v + g²;   w = w - server_rate m / (√v + tau)
"""

from typing import Unpack

import optax

from covey.algorithms.algorithm import Algorithm
from covey.algorithms.fedavg import with_server
from covey.algorithms.optimizers import Scheduled, adaptive
from covey.algorithms.training import ClientOptions
from covey.models.model import Model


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
