"""Shortening the server's steps where a codec's error would otherwise grow from round to round.

A codec's error is in proportion to the update, and the next update has to undo it. Where a round
goes most of the way to the optimum, that feeds on itself. It shows as updates that point against
the last step, so the step's scale s follows their cosine (as in Baydin et al. 2018). With u the
update's direction, v the codecs' variance and b the server's momentum:

    s = s exp(GAIN (1 - b)² (<u, m> √(1 + v) + SLACK));   m = b m + u

Momentum magnifies the error by 1 / (1 - b), and a scale that changed quickly would pump it. So s
then starts where it is safe, and moves slowly. It also moves slowly under error feedback, where an
entry comes late, and m then reaches as far back. Clients remember nothing for any of this.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.codecs import Codec
from covey.aggregators.vectors import Layout
from covey.ir.trees import Array
from covey.language import Value
from covey.types import SERVER

_HARMLESS = 0.01  # a variance that is too small to need damping
_GAIN = 1.5
_SLACK = 0.05  # so that updates which are merely unrelated leave the scale at 1
_FASTEST_RISE = 0.25


def damped(update: Value, codecs: Sequence[Codec], momentum: Callable[[], float]) -> Value:
    """`update`, which came through these codecs, times the scale."""
    down = memory.download_variance()
    if not (memory.has_room() and (codecs or down >= _HARMLESS)):
        return update
    layout = Layout(update)

    def variance(clients: int) -> float:
        return math.prod(1 + codec._variance(layout.size, clients) for codec in codecs) - 1 + down

    if not layout.size or (worst := variance(1)) < _HARMLESS:
        return update
    memory.mention(["damping"])
    b, v = momentum(), variance(memory.cohort() or 1)
    on_time = 1 / (1 + v) if codecs and codecs[0].error_feedback else 1  # the share of the entries
    least = 1 / (1 + 100 * worst / (1 - b))
    first = {
        "scale": np.float32(1 / (1 + 2 * v * b / (1 - b))),
        "direction": np.zeros(layout.size, np.float32),
    }

    def scaled(update: Array, state: Any) -> Any:
        u = update / jnp.maximum(abs(update).max(), np.finfo(update.dtype).tiny)
        u = (u / jnp.maximum(jnp.linalg.norm(u), 1)).astype(np.float32)
        agreement = (u * state["direction"]).sum() * math.sqrt(1 + v) + _SLACK
        rise = on_time * (1 - b) * jnp.minimum(_GAIN * (1 - b) * agreement, _FASTEST_RISE)
        scale = jnp.clip(state["scale"] * jnp.exp(rise), least, 1)
        direction = max(b, 1 - on_time) * state["direction"] + u
        return update * scale, {"scale": scale, "direction": direction}

    state, keep = memory.recall("Damping", first, SERVER)
    vector, state = cv.map(scaled, layout.joined(update), state)
    keep(state)
    return layout.parted(vector)


def momentum_of(optimizer: Any, params: Any) -> float:
    """The share of its velocity that an Optax optimizer keeps in a step, or 0 if it has none.

    Adam and its relatives count as 0, since the size of their steps is not the update's.
    """

    def velocity(state: Any) -> list[Array]:
        kinds = optax.TraceState, optax.EmaState
        parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kinds))
        return jax.tree.leaves([part[-1] for part in parts if isinstance(part, kinds)])

    if optimizer is None or not velocity(jax.eval_shape(optimizer.init, params)):
        return 0.0
    zeros = jax.tree.map(lambda p: jnp.zeros((1,) * p.ndim), params)
    update = optax.with_extra_args_support(optimizer).update
    _, pushed = update(jax.tree.map(jnp.ones_like, zeros), optimizer.init(zeros), zeros, value=0.0)
    _, coasting = update(zeros, pushed, zeros, value=0.0)
    pairs = zip(velocity(pushed), velocity(coasting), strict=True)
    kept = max((float(after.sum() / before.sum()) for before, after in pairs if before), default=0)
    return round(min(max(kept, 0.0), 0.999), 4)
