"""DP-SGD (Abadi et al. 2016): a client's training, with differential privacy for each of its rows.

    each step:  B = each row with the chance `sample_rate`
                g = (sum_B clip(gradient of a row) + noise) / b

The number of rows is private too. So b is no batch size, but the mean of the noisy sizes of B so
far, which are part of the same release. The client's weight is their sum.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.algorithms.local_steps import Descent
from covey.algorithms.optimizers import in_dtypes_of
from covey.errors import mistake, number_in, share_of
from covey.ir.mechanisms import COUNT_PART
from covey.ir.precision import summed_in
from covey.ir.trees import Array, tensor_type
from covey.language import Value
from covey.language.mechanisms import noisy_steps
from covey.models.model import Model
from covey.privacy.accounting import Budget


def dp_sgd(
    clip: float,
    *,
    sample_rate: float,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    delta: float,
) -> "DpSgd":
    """For an algorithm's `privacy=`. An epoch is 1 / `sample_rate` steps.

    With only `epsilon`, the noise is the least with which all the job's rounds keep to it. With
    `noise_multiplier` too, the run stops there.
    """
    clip, rate = number_in("clip", clip, 1e-30, 1e30), share_of("sample_rate", sample_rate)
    return DpSgd(clip, rate, Budget.of(noise_multiplier, epsilon, delta))


@dataclass(frozen=True)
class DpSgd:
    clip: float
    rate: float
    budget: Budget

    def steps(self, epochs: int, steps: int | None) -> int:
        return steps or math.ceil(epochs / self.rate - 1e-9)

    def train(
        self, model: Model, descent: Descent, start: Value, rows: Value, steps: int, context: Any
    ) -> Value:
        multiplier = memory.noise_for(self.budget)

        def of_row(state: Any, row: Any, _: Any, key: Array) -> Any:
            def objective(params: Any) -> Array:
                batch = jax.tree.map(lambda x: x[None], row)
                loss, buffers = model.loss(params, state["buffers"], batch, key)
                before, after = map(jax.tree.leaves, (state["buffers"], buffers))
                if set(map(id, before)) != set(map(id, after)):
                    raise mistake(
                        "dp_sgd trains on one row at a time, and this model has running statistics",
                        "Replace BatchNorm by GroupNorm or LayerNorm.",
                    )
                return loss

            gradient = jax.grad(objective)(state["params"])
            return jax.tree.map(lambda g: g.astype(summed_in(tensor_type(g)).numpy), gradient)

        def step(state: Any, total: Any, size: Array, args: Any) -> Any:
            seen, count = state["seen"] + size, (state["steps"] + 1).astype(np.float32)
            doubt = multiplier / COUNT_PART / jnp.sqrt(count)  # the deviation of the mean size
            batch = jnp.maximum(seen / count, jnp.maximum(doubt, 1))
            gradient = in_dtypes_of(state["params"], jax.tree.map(lambda x: x / batch, total))
            return in_dtypes_of(state, descent.stepped(state, gradient, *args) | {"seen": seen})

        def end(state: Any) -> Any:
            rows = jnp.clip(jnp.rint(state["seen"]), 1, 2**30).astype(np.int32)
            return descent.end(state) | {"rows": rows, "metrics": {}}

        first = cv.map(lambda start: descent.begin(start) | {"seen": np.float32(0)}, start)
        settings = {"bound": self.clip, "multiplier": multiplier, "rate": self.rate, "steps": steps}
        args = start["round"], context
        return cv.map(end, noisy_steps(of_row, step, first, rows, args, **settings))
