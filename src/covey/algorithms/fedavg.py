"""Federated averaging (McMahan et al. 2017), with a server optimizer (Reddi et al. 2021).

    each client k:  w_k = w after local steps on its n_k rows
    the server:     g = sum_k n_k (w - w_k) / sum_k n_k;  w = optimizer(w, g)

With the default server optimizer, SGD at rate 1, the new w is the weighted mean of the w_k.
"""

from typing import Any

import optax

from covey import language as cv
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.steps import Optimizer, combine_buffers, in_dtypes_of, train
from covey.errors import mistake, whole_number
from covey.language import Value
from covey.models import Model


def fedavg(
    model: Model,
    optimizer: optax.GradientTransformation,
    *,
    batch_size: int | None = 32,
    epochs: int = 1,
    shuffle: bool = True,
    server_optimizer: optax.GradientTransformation | None = None,
) -> Algorithm:
    """FedAvg. A client's optimizer starts afresh each round; `batch_size=None` is all its rows."""
    if not isinstance(model, Model):
        raise mistake(
            "fedavg takes a model first", "Make one with cv.models.from_torch or from_jax."
        )
    whole_number("batch_size", 1 if batch_size is None else batch_size)
    whole_number("epochs", epochs)
    client = Optimizer(optimizer, "optimizer")
    server = Optimizer(server_optimizer or optax.sgd(1.0), "server_optimizer")

    def one_round(state: Value, rows: Value) -> Any:
        weights = cv.broadcast({"params": state.params, "buffers": state.buffers})
        batches = cv.batches(rows, batch_size, epochs=epochs, shuffle=shuffle)
        trained = train(model, client, weights, batches)
        gradient, loss = cv.mean((weights.params - trained.params, trained.loss), trained.rows)
        buffers = combine_buffers(trained.buffers, trained.rows)
        return cv.map(update, state, gradient, loss, buffers), {"train_loss": loss}

    def update(state: Any, gradient: Any, loss: Any, buffers: Any) -> Any:
        params, optimizer = server.step(state["params"], state["optimizer"], gradient, value=loss)
        buffers = in_dtypes_of(state["buffers"], buffers)
        return {"params": params, "buffers": buffers, "optimizer": optimizer}

    state = {
        "params": model.params,
        "buffers": model.buffers,
        "optimizer": server.init(model.params),
    }
    return Algorithm(one_round, state, model=model)
