"""DP-SGD (Abadi et al. 2016): a client's training, with differential privacy for each of its rows.

    each step:  B = each row with the chance `sample_rate`
                g = (sum_B clip(gradient of a row) + noise) / b

The number of rows is private too. So b is no batch size, but the mean of the noisy sizes of B so
far, which are part of the same release. The client's weight is their sum. A loss that is a sum is
not divided.

Under PyTorch's class weights or ignored labels, a row counts for a share u of a full one. It then
gives u times its clipped gradient, and beside that 1 - u times the bound, so that its norm stays
within the bound and b can be the noisy sum of the shares.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import language as cv
from covey.aggregators import memory
from covey.algorithms.local_steps import Descent
from covey.algorithms.optimizers import in_dtypes_of, scaled
from covey.errors import mistake, number_in, share_of
from covey.ir.mechanisms import COUNT_PART
from covey.ir.precision import summed_in
from covey.ir.trees import Array, tensor_type
from covey.language import Value
from covey.language.aggregation import noisy_steps
from covey.language.values import member_of
from covey.models.model import Model
from covey.models.trials import Dependence
from covey.privacy.accounting import Budget

_LEAST_SHARE = 1e-3  # so that a sample with no labels does not divide its noise by nothing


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

        bound = self.clip * math.sqrt(1 - COUNT_PART**2)
        found = Dependence(model, member_of(rows).parts[0])
        _refuse_dependent_rows(found)

        def of_row(state: Any, row: Any, _: Any, key: Array) -> Any:
            def objective(params: Any) -> tuple[Array, Array | None]:
                batch = jax.tree.map(lambda x: x[None], row)
                result = model.forward(params, state["buffers"], batch, key, training=True)
                return result.loss, result.weight

            gradient, share = jax.grad(objective, has_aux=True)(state["params"])
            gradient = jax.tree.map(lambda g: g.astype(summed_in(tensor_type(g)).numpy), gradient)
            if share is None:
                return {"gradient": gradient}
            share, norm = share.clip(0, 1), optax.tree.norm(gradient)
            factor = share * bound / jnp.maximum(norm, bound)
            return {"gradient": scaled(gradient, factor), "lacking": (1 - share) * bound}

        def step(state: Any, total: Any, size: Array, args: Any) -> Any:
            seen, count = state["seen"] + size, (state["steps"] + 1).astype(np.float32)
            lacking = state["lacking"] + total.get("lacking", 0) / bound
            share = jnp.clip(1 - lacking / jnp.maximum(seen, 1), _LEAST_SHARE, 1)
            doubt = multiplier / COUNT_PART / jnp.sqrt(count)  # the deviation of the mean size
            batch = 1 if found.is_sum else jnp.maximum(jnp.maximum(seen / count, 1) * share, doubt)
            mean = jax.tree.map(lambda x: x / batch, total["gradient"])
            new = descent.stepped(state, in_dtypes_of(state["params"], mean), *args)
            return in_dtypes_of(state, new | {"seen": seen, "lacking": lacking})

        def begin(start: Any, key: Array) -> Any:
            return descent.begin(start, key) | dict.fromkeys(("seen", "lacking"), np.float32(0))

        def end(state: Any) -> Any:
            rows = jnp.clip(jnp.rint(state["seen"]), 1, 2**30).astype(np.int32)
            return descent.end(state) | {"rows": rows, "metrics": {}}

        first = cv.map(begin, start, cv.key(cv.CLIENTS))
        settings = {"bound": self.clip, "multiplier": multiplier, "rate": self.rate, "steps": steps}
        args = start["round"], context
        return cv.map(end, noisy_steps(of_row, step, first, rows, args, **settings))


def _refuse_dependent_rows(found: Dependence) -> None:
    what = "dp_sgd trains on one row at a time"
    if found.cause:
        advice = "Use a loss that is a mean or a sum of one number for each row."
        if found.cause != "the loss":
            advice = "Use layers that keep to one row, such as GroupNorm or LayerNorm."
        raise mistake(f"{what}, and {found.cause} makes rows depend on each other", advice)
    if found.buffers:
        raise mistake(
            f"{what}, and this model changes its buffer `{min(found.buffers)}` as it runs",
            "That change would carry rows past the noise. Use a model that keeps its buffers.",
        )
