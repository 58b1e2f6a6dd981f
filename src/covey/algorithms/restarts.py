"""Refusing an optimizer that the start of each round would cut short.

A client's optimizer starts afresh each round. One that counts its steps, to accumulate gradients or
to follow a schedule, would then never get where it was meant to.
"""

import statistics
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.schedules import InjectHyperparamsState, InjectStatefulHyperparamsState

from covey.algorithms.optimizers import Optimizer
from covey.errors import mistake
from covey.ir.trees import Array
from covey.models import trials

_SCHEDULES = optax.ScaleByScheduleState, InjectHyperparamsState, InjectStatefulHyperparamsState
_ACCUMULATORS = optax.MultiStepsState, optax.ApplyEvery
_LONGEST = 10**6  # steps of a schedule that are looked at
_MAX_ACCUMULATED = 4096


def refuse_cut_short(
    by_round: Callable[[Array], Optimizer], params: Any, steps: list[int] | None, is_meant: bool
) -> None:
    """`steps` are those that clients take in a round, if that is known.

    A schedule `is_meant` to start again if the user makes the optimizer anew for each round.
    In a job of one round nothing starts again, so it is enough that training gets under way.
    """
    with jax.core.eval_context():
        optimizer = by_round(jnp.int32(1))
        probe = jax.tree.map(lambda x: jnp.ones((1,) * x.ndim, np.float32), params)
        first = jax.eval_shape(optimizer.init, params)
        every = _steps_an_update(optimizer, probe) if _parts(first, _ACCUMULATORS) else 1
        _refuse_lost_gradients(every, steps)
        if _parts(first, _SCHEDULES) and not is_meant:
            _refuse_unfinished_schedule(optimizer, probe, every, steps)


def _steps_an_update(optimizer: Optimizer, probe: Any) -> int:
    def step(state: Any, _: None) -> tuple[Any, Array]:
        state = _stepped(optimizer, probe, state)[1]
        return state, sum(x[0] for x in _parts(state, _ACCUMULATORS))  # each begins with its count

    held = jax.lax.scan(step, optimizer.init(probe), length=_MAX_ACCUMULATED)[1]
    return int(np.argmin(np.r_[held, 0])) + 1


def _refuse_lost_gradients(every: int, steps: list[int] | None) -> None:
    uneven = [n for n in steps or () if n < every or (n % every and trials.rounds() > 1)]
    if uneven or (steps is None and every > 1):
        takes = f"takes {uneven[0]} in a round" if uneven else "may take any number in a round"
        raise mistake(
            f"this optimizer adds up the gradients of {every} steps, but a client {takes}",
            "It starts afresh each round, so the gradients that it holds then would be lost.",
            f"Give the algorithm steps= as a multiple of {every}, or leave the accumulation out",
            f"and make batch_size {every} times as large.",
        )


def _refuse_unfinished_schedule(
    optimizer: Optimizer, probe: Any, every: int, steps: list[int] | None
) -> None:
    """Each parameter's schedule is tried by itself, on the steps of the median client."""
    most = statistics.median_low(steps or [every]) // every
    counts = np.unique(np.r_[:64, most - 1, most, np.geomspace(1, _LONGEST, 400)].astype(np.int32))

    def size_of_update(count: Array) -> Array:
        def at_count(part: Any) -> Any:
            if not isinstance(part, _SCHEDULES):
                return part
            own = jax.tree.map(lambda _: count, getattr(part, "hyperparams_states", {}))
            return part._replace(count=count, **{"hyperparams_states": own} if own else {})

        def step(state: Any, _: None) -> tuple[Any, Array]:
            change, state = _stepped(optimizer, probe, state)
            return state, jnp.stack([abs(x).sum() for x in jax.tree.leaves(change)])

        state = jax.tree.map(at_count, optimizer.init(probe), is_leaf=_is_a(_SCHEDULES))
        return jax.lax.scan(step, state, length=every)[1].sum(0)

    for sizes in np.asarray(jax.lax.map(size_of_update, counts)).T:
        if change := _left_unfinished(sizes, counts, most):
            takes = f"a typical client takes {most}" if steps else "a client may take only a few"
            done = f"(round - 1) * {most if steps else 'steps'}"
            raise mistake(
                f"this optimizer's schedule {change}, but {takes} in a round",
                "The optimizer starts afresh each round, so the schedule would never get further.",
                f"To go on with it each round, give lambda round: optax.sgd(schedule({done})).",
                "If it is meant to start again each round, give lambda round: optimizer.",
            )


def _left_unfinished(sizes: Array, counts: Array, steps: int) -> str:
    """Within so many steps, a warm-up must reach 80% of its peak and a decay go a quarter down."""
    inside, peak = sizes[counts <= steps], sizes.max()
    top, fall = int(np.argmax(sizes >= 0.99 * peak)), peak - sizes[-1]
    if peak > 1.25 * inside.max() or (peak and not sizes[counts < steps].any()):
        return f"warms up over about {counts[top]:,} steps"
    if trials.rounds() > 1 and fall > 0.01 * peak and inside.max() - inside[-1] < 0.25 * fall:
        half = top + np.argmax(sizes[top:] < peak - fall / 2)
        return f"is halfway down after about {counts[half]:,} steps"
    return ""


def _stepped(optimizer: Optimizer, probe: Any, state: Any) -> tuple[Any, Any]:
    """The change in the weights, and the next state, for one step down the slope of |w|²/2."""

    def loss(params: Any, **_: Any) -> Array:
        return optax.tree.norm(params, squared=True) / 2

    return optimizer.update(probe, state, probe, value=loss(probe), value_fn=loss)


def _is_a(kinds: Any) -> Callable[[Any], bool]:
    return lambda part: isinstance(part, kinds)


def _parts(state: Any, kinds: Any) -> list[Any]:
    return list(filter(_is_a(kinds), jax.tree.leaves(state, is_leaf=_is_a(kinds))))
