"""FedAdam (Reddi et al. 2021, algorithm 2), from m = v = 0 and with no bias correction.

With g the clients' mean of old weights minus new ones:

    m = b1 m + (1 - b1) g;   v = b2 v + (1 - b2) g²;   w = w - server_rate m / (√v + tau)
"""

from typing import Unpack

import optax

from covey.algorithms.algorithm import Algorithm
from covey.algorithms.fedavg import with_server
from covey.algorithms.optimizers import Scheduled, adaptive
from covey.algorithms.training import ClientOptions
from covey.errors import number_in
from covey.models.model import Model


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
