"""DP-SGD: a client's training with differential privacy for each of its rows.

With PyTorch's class weights or ignored labels, a row counts as a fraction u of a full row. It then
contributes u times its clipped gradient, and 1 - u times the bound in a separate entry. Its norm
stays within the bound, and the divisor can be the noisy sum of the fractions.
"""

import functools
import math
from collections.abc import Sequence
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
from covey.backends.jax.outer_products import Factors, with_factors
from covey.describing.calls import recorded
from covey.errors import mistake, number_in, share_of
from covey.ir.mechanisms import COUNT_PART
from covey.ir.precision import summed_in
from covey.ir.trees import Array, tensor_type
from covey.language import Value
from covey.language.mechanisms import noisy_steps
from covey.language.operands import gather
from covey.language.values import member_of
from covey.models.model import BatchResult, Model
from covey.models.on_batches import KEY, after_module
from covey.models.trials import Dependence
from covey.privacy.accounting import Budget

_LEAST_SHARE = 1e-3  # keeps the divisor above 0 when a sample has no labels


@recorded
def dp_sgd(
    clip: float,
    *,
    sample_rate: float,
    noise_multiplier: float | None = None,
    epsilon: float | None = None,
    delta: float,
) -> "DpSgd":
    """Train each client by DP-SGD, which gives each of its rows differential privacy.

    Pass the result as `privacy=` to `fedavg` or any algorithm with the options of `Training`.

        each step:  B = a sample that has each row with probability sample_rate
                    g = (sum_B clip(gradient of a row) + noise) / b

    An epoch is 1 / `sample_rate` steps, and `batch_size` cannot be set. No training loss is
    reported. The client adds the noise itself, so any aggregator may follow, including `secure`. A
    person with several rows is protected less. A simulation with a `seed` has repeatable noise,
    which protects nobody.

    The number of rows is private too. Each row spends part of `clip` on being counted, which leaves
    96.8% of it for the gradient. The divisor `b` is the mean of the noisy sample sizes so far, and
    the client's weight is their sum. A loss that is a sum is not divided.

    The model must be in JAX, or a PyTorch module that covey can convert or export. It is refused if
    it changes a buffer, or if trial batches show that a layer or the loss makes rows depend on each
    other. PyTorch's class weights and ignored labels count as they do in a batch, and a row of the
    heaviest class uses the whole bound. A row at which a module raises adds nothing. A round must
    have fewer than 2^31 steps. `cv.privacy.epsilon` describes the accounting.

    Args:
        clip: The bound on the L2 norm of one row's contribution to a step.
        sample_rate: The probability that a step uses a given row. Choose it so that the smallest
            client has some tens of rows in a step.
        noise_multiplier: The noise's standard deviation over the clipping bound, below a million.
            The history reports the `epsilon` spent so far.
        epsilon: The privacy budget, at least 0.001 and below 500. Without `noise_multiplier`, the
            job uses the least noise that keeps all its rounds within the budget, and cannot be
            resumed for more rounds. With it, the run stops before the round that would exceed the
            budget. Give at least one of the two.
        delta: The delta of the guarantee, from 1e-12 to 0.01. A job is refused unless it is below 1
            over the number of all clients' rows. Rows that are only at real sites cannot be
            counted, so choose it for as many as there may be.

    References:
        Abadi et al., 2016, "Deep Learning with Differential Privacy".

    Examples:
        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> privacy = cv.algorithms.dp_sgd(1.0, sample_rate=1.0, noise_multiplier=4.0, delta=1e-5)
        >>> algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), privacy=privacy)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(run.history[-1]["epsilon"], 1)
        0.9
    """
    clip, rate = number_in("clip", clip, 1e-30, 1e30), share_of("sample_rate", sample_rate)
    return DpSgd(clip, rate, Budget.of(noise_multiplier, epsilon, delta))


@dataclass(frozen=True)
class DpSgd:
    """The settings that `dp_sgd` returns, and the training loop that uses them."""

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
        found = Dependence(model, row := member_of(rows).parts[0])
        _refuse_dependent_rows(found)

        def of_row(state: Any, row: Any, _: Any, key: Array) -> Any:
            def objective(params: Any) -> tuple[Array, Array | None]:
                batch = jax.tree.map(lambda x: x[None], row)
                result = model.forward(params, state["buffers"], batch, key, training=True)
                return result.loss, result.weight

            of_params = functools.partial(jax.grad(objective, has_aux=True), state["params"])
            (gradient, share), factors = with_factors(of_params)
            return _contribution(gradient, share, bound, factors)

        def step(state: Any, sums: Any, size: Array, args: Any) -> Any:
            total, (leaves, tree) = dict(sums[0]) | sums[1], jax.tree.flatten(state["params"])
            gradient = jax.tree.unflatten(tree, [total[_name(i)] for i in range(len(leaves))])
            seen, count = state["seen"] + size, (state["steps"] + 1).astype(np.float32)
            lacking = state["lacking"] + total.get("lacking", 0) / bound
            share = jnp.clip(1 - lacking / jnp.maximum(seen, 1), _LEAST_SHARE, 1)
            doubt = multiplier / COUNT_PART / jnp.sqrt(count)  # the deviation of the mean size
            batch = 1 if found.is_sum else jnp.maximum(jnp.maximum(seen / count, 1) * share, doubt)
            mean = jax.tree.map(lambda x: x / batch, gradient)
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
        each: Any = of_row
        if model.pytorch and (module := model.pytorch.module_for(row, True, None, whole=True)):
            context_type = member_of(gather(args, cv.CLIENTS))
            types = {"weights": member_of(first), "batch": row, "args": context_type, "key": KEY}

            def of_one_row(result: BatchResult, gradient: Any, *_: Any) -> Any:
                return _contribution(gradient, result.weight, bound)

            each = after_module(model, module, of_one_row, row, types)
            if each.body.is_portable:  # a graph can carry nothing from one row to the next
                each.body = each.body.exported()
        return cv.map(end, noisy_steps(each, step, first, rows, args, has_factors=True, **settings))


def _contribution(
    gradient: Any, share: Array | None, bound: float, factors: Sequence[Factors | None] = ()
) -> Any:
    """A row's result: the gradient's leaves that have `factors`, as those, and then all else."""
    pairs, others = {}, {}
    for i, leaf in enumerate(jax.tree.leaves(gradient)):
        if factors and (pair := factors[i]):
            pairs[_name(i)] = pair
        else:
            others[_name(i)] = leaf.astype(summed_in(tensor_type(leaf)).numpy)
    if share is None:
        return pairs, others
    norms = [jnp.linalg.norm(a) * jnp.linalg.norm(b) for a, b in pairs.values()]
    share, norm = share.clip(0, 1), optax.tree.norm([norms, others])
    factor = share * bound / jnp.maximum(norm, bound)
    pairs = {name: (a, scaled(b, factor)) for name, (a, b) in pairs.items()}
    return pairs, scaled(others, factor) | {"lacking": (1 - share) * bound}


def _name(leaf: int) -> str:
    return f"gradient_{leaf}"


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
