"""Federated averaging (McMahan et al. 2017), with a server optimizer (Reddi et al. 2021).

    each client k:  w_k = w after local steps on its n_k rows
    the server:     g = sum_k n_k (w - w_k) / sum_k n_k;  w = optimizer(w, g)

With the default server optimizer, SGD at rate 1, the new w is the weighted mean of the w_k.
"""

from typing import Any, Unpack

from covey.algorithms.algorithm import Algorithm
from covey.algorithms.optimizers import Scheduled
from covey.algorithms.training import Options, Training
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
