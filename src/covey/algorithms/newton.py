"""Newton's method on the cohort's pooled rows, for logistic regression and other convex models.

    each client k:  the gradient g_k and the Hessian H_k of its mean loss over its n_k rows
    the server:     g, H = their means by n_k;   w = w - rate (H + l2 I)⁺ (g + l2 w)

For logistic regression this is iteratively reweighted least squares, spread over sites as in GLORE
(Wu et al. 2012). The pseudo-inverse lets columns be constant or repeat one another.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from covey import language as cv
from covey.aggregators.chains import Steps, aggregator_of
from covey.algorithms.algorithm import Algorithm
from covey.data.columns import rows_in
from covey.errors import mistake, number_in
from covey.ir.trees import Array
from covey.language import Value
from covey.models.model import Model, checked_model

MAX_PARAMETERS = 4096  # each client sends their square


def newton(
    model: Model,
    *,
    l2: float = 0.0,
    rate: float = 1.0,
    aggregator: Steps | None = None,
    tolerance: float | None = None,
) -> Algorithm:
    """Newton's method. `l2` penalises every parameter, and a `rate` below 1 damps the steps.

    With a `tolerance`, the run ends once no parameter w moves by over `tolerance` (1 + |w|).
    """
    tolerance = None if tolerance is None else number_in("tolerance", tolerance, 0)
    l2, rate = number_in("l2", l2, 0), number_in("rate", rate, 0)
    size = sum(p.size for p in jax.tree.leaves(checked_model(model).params))
    if size > MAX_PARAMETERS or model.trainer:
        raise mistake(
            f"newton needs a JAX or PyTorch model of at most {MAX_PARAMETERS:,} parameters",
            "Use fedavg for any other.",
        )
    aggregate = aggregator_of(aggregator)
    if aggregate.codecs:
        raise mistake(
            "newton takes no codec: its bytes are the Hessian's, whose inverse magnifies any error",
            "Leave the codec out, or use fedavg.",
        )

    def add(totals: Any, batch: Any, params: Any, key: Array) -> Any:
        w, unravel = ravel_pytree(params)

        def loss(w: Array) -> tuple[Array, Array | None]:
            result = model.forward(unravel(w), model.buffers, batch, key, training=False)
            return result.pooled(rows_in(batch))[0], result.weight

        (total, weight), gradient = jax.value_and_grad(loss, has_aux=True)(w)
        terms = total, gradient, jax.hessian(lambda w: loss(w)[0])(w)
        count = totals[1] + (rows_in(batch) if weight is None else weight)
        return jax.tree.map(jnp.add, totals[0], terms), count

    def means(totals: Any, count: Array) -> Any:
        return jax.tree.map(lambda total: total / jnp.where(count, count, 1), totals)

    def step(params: Any, gradient: Array, hessian: Array) -> Any:
        w, unravel = ravel_pytree(params)
        hessian += l2 * jnp.eye(size, dtype=w.dtype)
        return unravel((w - rate * solved(hessian, gradient + l2 * w, w.dtype)).astype(w.dtype))

    def has_settled(old: Any, new: Any, tolerance: float) -> Array:
        before, after = ravel_pytree(old)[0], ravel_pytree(new)[0]
        return (abs(after - before) <= tolerance * (1 + abs(after))).all()

    def one_round(state: Value, rows: Value) -> Any:
        params, zero = cv.broadcast(state.params), ((0.0, 0.0, 0.0), 0)
        totals, count = cv.reduce(add, zero, cv.batches(rows, 32), params, cv.key(cv.CLIENTS))
        loss, gradient, hessian = cv.map(means, totals, count)
        gradient, hessian = aggregate(gradient, count), aggregate.beside(hessian, count)
        metrics = {"train_loss": aggregate.mean(loss, count)}
        new = {"params": cv.map(step, state.params, gradient, hessian)}
        if tolerance is not None:
            new["done"] = cv.map(
                functools.partial(has_settled, tolerance=tolerance), state.params, new["params"]
            )
        return new, metrics

    first = {"params": model.params} | ({} if tolerance is None else {"done": np.False_})
    return Algorithm(one_round, first, model=model)


def solved(hessian: Array, gradient: Array, precision: Any) -> Array:
    """H⁺ g, for a Hessian that was computed in the dtype `precision`."""
    # With a diagonal of ones, no column is dropped as noise only because of its unit.
    scale = jnp.where(hessian.diagonal() > 0, hessian.diagonal(), 1) ** -0.5
    cutoff = 10 * float(np.finfo(precision).eps)
    inverse = jnp.linalg.pinv(scale[:, None] * hessian * scale, cutoff, hermitian=True)
    return scale * (inverse @ (scale * gradient))
