"""FedAvgM (Hsu et al. 2019): FedAvg with momentum at the server.

With g the clients' mean of old weights minus new ones, and v = 0 at first:

    v = momentum v + g;   w = w - server_rate v
"""

from typing import Unpack

import optax

from covey.algorithms.algorithm import Algorithm
from covey.algorithms.fedavg import with_server
from covey.algorithms.optimizers import Scheduled
from covey.algorithms.training import ClientOptions
from covey.errors import number_in
from covey.models.model import Model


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
