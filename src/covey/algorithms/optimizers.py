"""Wrappers for Optax optimizers, and checks that a round is long enough for a client's optimizer.

A client's optimizer starts afresh each round. One that counts its steps, to accumulate gradients or
to follow a schedule, is refused if the round would end before it took effect.
"""

import contextlib
import functools
import re
import statistics
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from optax.schedules import InjectHyperparamsState, InjectStatefulHyperparamsState

from covey.describing import calls
from covey.errors import mistake, number_in
from covey.ir.precision import precision_of
from covey.ir.read_only import is_read_only
from covey.ir.trees import Array, is_key
from covey.models import trials

# An optimizer of Optax's or PyTorch's, a function from the round to one, or PyTorch's scheduler.
Scheduled: TypeAlias = Any
KINDS = optax.GradientTransformation | optax.MultiSteps
_SCHEDULES = optax.ScaleByScheduleState, InjectHyperparamsState, InjectStatefulHyperparamsState
_ACCUMULATORS = optax.MultiStepsState, optax.ApplyEvery
_LONGEST = 10**6  # the last step at which a schedule is sampled
_MAX_ACCUMULATED = 4096


class Optimizer:
    """Any Optax optimizer, with its state kept in the dtypes that it starts in."""

    def __init__(self, optimizer: Any, name: str) -> None:
        if not isinstance(optimizer, KINDS):
            raise mistake(
                f"`{name}` must be an Optax optimizer, not {' '.join(repr(optimizer).split()):.60}",
                "Make one with optax.sgd(0.1, momentum=0.9) or optax.adam(1e-3), for any model.",
                "A PyTorch model's clients also take torch.optim.SGD(module.parameters(), 0.1).",
            )
        self._optimizer = optax.with_extra_args_support(optimizer)

    def init(self, params: Any) -> Any:
        with precision_of(params):
            return self._optimizer.init(jax.tree.map(_in_jax, params))

    def update(self, params: Any, state: Any, gradient: Any, **extra: Any) -> tuple[Any, Any]:
        """Return the updates and the new state. Line searches and Polyak steps read `extra`."""
        with precision_of(params):
            updates, new = self._optimizer.update(gradient, state, params, grad=gradient, **extra)
            return updates, in_dtypes_of(state, new)

    def step(self, params: Any, state: Any, gradient: Any, **extra: Any) -> tuple[Any, Any]:
        updates, state = self.update(params, state, gradient, **extra)
        with precision_of(params):
            return optax.apply_updates(params, updates), state


def _in_jax(x: Array) -> Array:
    """Unlike `jnp.asarray`, this does not copy a model's own read-only arrays."""
    return jax.device_put(x) if is_read_only(x) else jnp.asarray(x)


def by_round(optimizer: Any, *params: Any) -> Callable[[Array], Optimizer]:
    """Return a function from the round's number to the clients' optimizer.

    Given the `params`, it works out its numbers in their precision, whatever the rows' is.
    """
    maker = optimizer.func if isinstance(optimizer, functools.partial) else optimizer
    # An uncalled optax.sgd is also a function of one number, and would use the round as its rate.
    if not callable(maker) or str(getattr(maker, "__module__", "")).startswith(("optax", "torch")):
        fixed = Optimizer(optimizer, "optimizer")
        return lambda round: fixed

    def of_round(round: Array) -> Optimizer:
        with precision_of(params) if params else contextlib.nullcontext():
            return Optimizer(optimizer(round), "optimizer(round)")

    return of_round


def optimizer_in_words(optimizer: Any, rounds: int) -> str:
    """An Optax optimizer, or a function of the round that gives one."""
    if isinstance(optimizer, KINDS):
        return calls.in_words(optimizer)
    try:
        with jax.core.eval_context():
            return calls.by_round(lambda n: calls.in_words(optimizer(jnp.int32(n))), rounds)
    except Exception:  # it works on a traced number, or the job would have been refused
        return "a function of the round"


def adaptive(
    rate: float | optax.Schedule, b1: float, tau: float, second: Callable[[Array, Array], Array]
) -> optax.GradientTransformation:
    """The server's rule in Reddi et al. (2021), from m = v = 0 and with no bias correction.

    m = b1 m + (1 - b1) g;   v = second(v, g²);   the step is -rate m / (√v + tau)
    """

    b1, tau = number_in("b1", b1, 0, 1), number_in("tau", tau, 0)

    def init(params: Any) -> Any:
        return {name: jax.tree.map(jnp.zeros_like, params) for name in ("m", "v")}

    def update(gradient: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        m = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, state["m"], gradient)
        v = jax.tree.map(lambda v, g: second(v, g * g), state["v"], gradient)
        return jax.tree.map(lambda m, v: m / (jnp.sqrt(v) + tau), m, v), {"m": m, "v": v}

    return optax.chain(
        optax.GradientTransformation(init, update), optax.scale_by_learning_rate(rate)
    )


def with_new_keys(state: Any, key: Array) -> Any:
    """Fold `key` into every random key in an optimizer's initial state."""

    def renewed(path: Any, x: Array) -> Array:
        is_named = re.search("key|rng", jax.tree_util.keystr(path[-1:]))
        is_raw = is_named and getattr(x, "dtype", None) == np.uint32 and x.shape == (2,)
        if not (is_raw or (is_key(x) and not x.shape)):
            return x
        return jax.random.fold_in(jax.random.fold_in(x, key[0]), key[1])

    return jax.tree.unflatten(
        jax.tree.structure(state), [renewed(*pair) for pair in jax.tree.leaves_with_path(state)]
    )


def scaled(tree: Any, by: Array) -> Any:
    """Multiply `tree` by a number, keeping its dtypes."""
    return jax.tree.map(lambda x: (x * by).astype(x.dtype), tree)


def in_dtypes_of(old: Any, new: Any) -> Any:
    def cast(old: Array, new: Array) -> Array:
        return new if is_key(old) else jnp.asarray(new).astype(old.dtype)

    return jax.tree.map(cast, old, new)


def refuse_cut_short(
    by_round: Callable[[Array], Optimizer], params: Any, steps: list[int] | None, is_meant: bool
) -> None:
    """Refuse an optimizer whose accumulation or schedule would be cut short by the end of a round.

    `steps` lists how many steps the clients take in a round, or is None if that is unknown.
    `is_meant` says that the user makes the optimizer anew each round, so a schedule is meant to
    restart. In a job of one round nothing restarts, so it is enough that training gets under way.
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
        return state, sum(x[0] for x in _parts(state, _ACCUMULATORS))  # field 0 is the step count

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
    """Check each parameter's schedule separately, against the median client's number of steps."""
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
    """Describe what a schedule leaves unfinished after `steps`, or return "" if nothing.

    A warm-up must reach 80% of its peak, and a decay must make a quarter of its fall.
    """
    inside, peak = sizes[counts <= steps], sizes.max()
    top, fall = int(np.argmax(sizes >= 0.99 * peak)), peak - sizes[-1]
    if peak > 1.25 * inside.max() or (peak and not sizes[counts < steps].any()):
        return f"warms up over about {counts[top]:,} steps"
    if trials.rounds() > 1 and fall > 0.01 * peak and inside.max() - inside[-1] < 0.25 * fall:
        half = top + np.argmax(sizes[top:] < peak - fall / 2)
        return f"is halfway down after about {counts[half]:,} steps"
    return ""


def _stepped(optimizer: Optimizer, probe: Any, state: Any) -> tuple[Any, Any]:
    """Return the updates and the next state for one step on the loss |w|²/2."""

    def loss(params: Any, **_: Any) -> Array:
        return optax.tree.norm(params, squared=True) / 2

    return optimizer.update(probe, state, probe, value=loss(probe), value_fn=loss)


def _is_a(kinds: Any) -> Callable[[Any], bool]:
    return lambda part: isinstance(part, kinds)


def _parts(state: Any, kinds: Any) -> list[Any]:
    return list(filter(_is_a(kinds), jax.tree.leaves(state, is_leaf=_is_a(kinds))))
