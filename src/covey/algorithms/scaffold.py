"""SCAFFOLD (Karimireddy et al. 2020, option II), for N clients of which the cohort S takes part.

    each client k:  takes K steps from w with the gradients  g + c - c_k,  and ends at w_k
                    c_k' = the mean of its K gradients g
    the server:     w = optimizer(w, mean_S (w - w_k));   c = c + sum_S (c_k' - c_k) / N

Under plain SGD, c_k' is the paper's c_k - c + (w - w_k) / (K rate). This form holds for any
optimizer. As in the paper, clients count equally, whatever their sizes.

The paper's c sums changes, so it would keep for ever each error that an aggregator's steps make.
With steps it is a running average instead:  c = c + |S| / N (aggregate_S c_k' - c).
"""

from typing import Any, Unpack

import jax
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.optimizers import Scheduled, scaled
from covey.algorithms.training import Options, Training
from covey.language import Value
from covey.models.model import Model


def scaffold(
    model: Model, optimizer: Scheduled | None = None, **options: Unpack[Options]
) -> Algorithm:
    """SCAFFOLD. It sends twice FedAvg's bytes each way, and each client remembers its c_k."""
    training = Training(model, optimizer, **options)
    aggregator = training.aggregator

    def shifted(gradient: Any, params: Any, shift: Any) -> Any:
        return jax.tree.map(lambda g, s: g + s, gradient, shift)

    def one_round(state: Value, own: Value, rows: Value, *, population: int) -> Any:
        start = training.receive(state, own)
        shift = training.broadcast(state.control) - own.control
        trained = training.train(start, rows, shifted, shift)
        control, counts = training.shared(trained.gradient), (trained.rows > 0) * 1
        gradient = training.mean(start.params - trained.params, counts)
        if aggregator.is_plain:
            change = training.mean(control - own.control, counts)
        else:
            change = training.mean(control, counts) - state.control
        count = memory.cohort() or 1 if aggregator.noise else aggregator.sum(counts)
        moved = cv.map(scaled, change, count / population)
        new, own, metrics = training.finish(state, own, trained, gradient)
        return new | {"control": state.control + moved}, own | {"control": control}, metrics

    zeros = {"control": jax.tree.map(np.zeros_like, model.params)}
    return training.algorithm(one_round, state=zeros, client_state=zeros)
