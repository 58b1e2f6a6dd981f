"""Federated Newton's method, for logistic regression and other small convex models."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.chains import Steps, aggregator_of
from covey.algorithms.algorithm import Algorithm
from covey.data.columns import rows_in
from covey.describing.calls import recorded
from covey.errors import mistake, number_in
from covey.ir.trees import Array
from covey.language import Value
from covey.models.model import Model, checked_model

MAX_PARAMETERS = 4096  # each client sends a Hessian with the square of this many entries


@recorded
def newton(
    model: Model,
    *,
    l2: float = 0.0,
    rate: float = 1.0,
    aggregator: Steps | None = None,
    tolerance: float | Literal["auto"] | None = "auto",
) -> Algorithm:
    """Newton's method on the cohort's pooled rows, for logistic regression and other convex models.

        each client k:  g_k, H_k = the gradient and Hessian of its mean loss over its n_k rows
        the server:     g, H = their means, weighted by n_k
                        w = w - rate (H + l2 I)⁺ (g + l2 w)

    For logistic regression this is iteratively reweighted least squares, distributed as in GLORE.
    The pseudo-inverse allows columns that are constant or repeat one another.

    Near the fit, a round's sums are nearly those of the round before, so two over different sites
    would reveal one site's Hessian. When real sites mask them, every round needs every site.

    Args:
        model: A JAX or PyTorch model of at most 4,096 parameters.
        l2: The L2 penalty on every parameter, including the intercept. Separable classes need one
            above 0.
        rate: The step size. A value below 1 damps the steps.
        aggregator: A step or chain from `cv.aggregators`, with no codec and no `gaussian`.
            Gradients go through its steps, and Hessians are combined as buffers are.
        tolerance: Ends the run once no parameter `w` moves by more than `tolerance * (1 + abs(w))`
            in a round. With `"auto"`, it ends once a further step would only change the rounding,
            whatever the columns' units, unless each round draws only some clients. With `None`, all
            rounds run.

    References:
        Wu et al., 2012, "Grid Binary LOgistic REgression (GLORE): Building Shared Models Without
        Sharing Data".

    Examples:
        One step solves a least-squares problem, and the second finds that nothing moves.

        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> algorithm = cv.algorithms.newton(model)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=10))
        >>> round(float(run.weights), 3), len(run.history)
        (3.0, 2)
    """
    limit = None if tolerance in (None, "auto") else number_in("tolerance", tolerance, 0)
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

    def has_settled(old: Any, new: Any, hessian: Array) -> Array:
        before, after = ravel_pytree(old)[0], ravel_pytree(new)[0]
        if limit is not None:
            return (abs(after - before) <= limit * (1 + abs(after))).all()
        # Lengths in the Hessian's norm have no units. A full step squares the relative error.
        moved, length = (abs(w @ hessian @ w + l2 * w @ w) for w in (after - before, after))
        eps = float(np.finfo(after.dtype).eps)
        return (moved <= (eps if rate == 1 else (10 * rate * eps) ** 2) * length) & jnp.isfinite(
            length
        )

    def one_round(state: Value, rows: Value, population: int = 1) -> Any:
        memory.relate_sums()
        params, zero = cv.broadcast(state.params), ((0.0, 0.0, 0.0), 0)
        totals, count = cv.reduce(add, zero, cv.batches(rows, 32), params, cv.key(cv.CLIENTS))
        loss, gradient, hessian = cv.map(means, totals, count)
        gradient, hessian = aggregate(gradient, count), aggregate.beside(hessian, count)
        metrics = {"train_loss": aggregate.mean(loss, count)}
        new = {"params": cv.map(step, state.params, gradient, hessian)}
        if limit is None and (memory.cohort() or population) < population:
            new |= {} if tolerance is None else {"done": state.done}  # other clients, another fit
        elif tolerance is not None:
            new["done"] = cv.map(has_settled, state.params, new["params"], hessian)
        return new, metrics

    first = {"params": model.params} | ({} if tolerance is None else {"done": np.False_})
    return Algorithm(one_round, first, model=model)


def solved(hessian: Array, gradient: Array, precision: Any) -> Array:
    """Return H⁺ g, with a cutoff for the dtype `precision` in which the Hessian was computed."""
    # Scale to a unit diagonal, so that the cutoff drops no column merely because of its units.
    scale = jnp.where(hessian.diagonal() > 0, hessian.diagonal(), 1) ** -0.5
    cutoff = 10 * float(np.finfo(precision).eps)
    inverse = jnp.linalg.pinv(scale[:, None] * hessian * scale, cutoff, hermitian=True)
    return scale * (inverse @ (scale * gradient))
