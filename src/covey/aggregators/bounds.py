"""Steps that bound an update's norm by clipping or zeroing it, with a fixed or adaptive bound."""

import abc
import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators.steps import Step
from covey.describing.calls import recorded
from covey.errors import mistake, number_in
from covey.ir.trees import Array
from covey.language import Value

_LEAST, _MOST = 1e-30, 1e30  # an estimate could never come back from 0 or infinity


@recorded
def clip(bound: float) -> Step:
    """Scale an update down to an L2 norm of `bound`, if it is longer.

    An update whose squared norm overflows becomes zeros. The history has `clipped`, the share of
    clients that were clipped. After `sparsify(keep)`, norms are about 1 / √`keep` times as large.
    Clipping does not bound a client's weight, so consider ending in `mean(max_weight=...)`.

    Args:
        bound: The largest L2 norm.

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.clip(1.0))
        >>> aggregate = cv.federated("{float32[2]}@CLIENTS")(lambda updates: aggregator(updates))
        >>> print(aggregate([[3.0, 4.0]]).round(3))
        [0.6 0.8]
    """
    return Clip(_positive("bound", bound), 2)


@recorded
def adaptive_clip(start: float = 1.0, *, quantile: float = 0.8, rate: float = 0.2) -> Step:
    """Clip updates to a bound that tracks a quantile of the clients' L2 norms.

    After each round, with `b` the share of clients whose norm is at most the bound `C`:

        C = C exp(-rate (b - quantile))

    The history has `clipped`, the share of clients that were clipped, and `clip_bound`. The
    defaults are TensorFlow Federated's, and `chain(adaptive_zero(), adaptive_clip())` is its
    `robust_aggregator`.

    Args:
        start: The bound in the first round.
        quantile: The share of updates to leave unclipped. Keep it below the share of honest
            clients, or the faulty ones set the bound.
        rate: How fast the bound moves.

    References:
        Andrew et al., 2021, "Differentially Private Learning with Adaptive Clipping".

    Examples:
        Half the norms are within the bound, so it grows by a factor of exp(0.2 * 0.3).

        >>> aggregator = cv.aggregators.chain(cv.aggregators.adaptive_clip())
        >>> def one_round(state, rows):  # a client's update is the sum of its rows
        ...     return state, {"mean": aggregator(cv.sequence_sum(rows))}
        >>> algorithm = cv.Algorithm(one_round, {})
        >>> run = cv.simulate(cv.Job(algorithm, cv.data.from_clients([[0.5], [3.0]]), rounds=2))
        >>> [round(line["clip_bound"], 3) for line in run.history]
        [1.0, 1.062]
    """
    return Clip(_positive("start", start), 2, _Quantile.of(quantile, rate))


@recorded
def zero(bound: float, *, norm: float = math.inf) -> Step:
    """Replace an update by zeros if its norm is above `bound`.

    The client keeps its weight in the mean. The history has `zeroed`, the share of clients that
    were zeroed. A chain with this step cannot end in a median, a trimmed mean or Krum.

    Args:
        bound: The largest norm that is let through.
        norm: Which norm to take: 1, 2 or `math.inf`.

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.zero(10.0))
        >>> aggregate = cv.federated("{float32}@CLIENTS")(lambda updates: aggregator(updates))
        >>> float(aggregate([3.0, 1000.0]))
        1.5
    """
    return Zero(_positive("bound", bound), _norm(norm))


@recorded
def adaptive_zero(
    start: float = 10.0,
    *,
    quantile: float = 0.98,
    rate: float = math.log(10),
    norm: float = math.inf,
) -> Step:
    """Replace an update by zeros if its norm is far above a quantile of the clients' norms.

    The bound is `2 C + 1`, where `C` tracks the quantile as in `adaptive_clip`. The history has
    `zeroed`, the share of clients that were zeroed, and `zero_bound`. The defaults are TensorFlow
    Federated's. A chain with this step cannot end in a median, a trimmed mean or Krum.

    Args:
        start: `C` in the first round.
        quantile: The quantile to track. Keep it below the share of honest clients, or the faulty
            ones set the bound.
        rate: How fast `C` moves. The default is ln 10.
        norm: Which norm to take: 1, 2 or `math.inf`.

    References:
        Andrew et al., 2021, "Differentially Private Learning with Adaptive Clipping".

    Examples:
        >>> aggregator = cv.aggregators.chain(cv.aggregators.adaptive_zero())
        >>> def one_round(state, rows):  # a client's update is the sum of its rows
        ...     return state, {"mean": aggregator(cv.sequence_sum(rows))}
        >>> algorithm = cv.Algorithm(one_round, {})
        >>> run = cv.simulate(cv.Job(algorithm, cv.data.from_clients([[3.0], [1e3]]), rounds=1))
        >>> [run.history[0][name] for name in ("zero_bound", "zeroed", "mean")]
        [21.0, 0.5, 1.5]
    """
    return Zero(_positive("start", start), _norm(norm), _Quantile.of(quantile, rate))


@dataclass(frozen=True)
class _Quantile:
    quantile: float
    rate: float

    @classmethod
    def of(cls, quantile: float, rate: float) -> "_Quantile":
        return cls(number_in("quantile", quantile, 0, 1), _positive("rate", rate))

    def moved(self, estimate: Array, below: Array) -> Array:
        return jnp.clip(estimate * jnp.exp(-self.rate * (below - self.quantile)), _LEAST, _MOST)


class Bound(Step):
    """A step that bounds norms. It reports the share of clients affected, and an adaptive bound."""

    metrics: tuple[str, str]

    def __init__(self, start: float, norm: float, follows: _Quantile | None = None) -> None:
        self.start, self._norm, self.follows = start, norm, follows
        self.state = np.float32(start) if follows else None
        self._mean: Callable[[Value, Value], Value] = cv.mean

    def averaging_by(self, mean: Callable[[Value, Value], Value]) -> "Bound":
        """Return a copy of this step that computes shares of clients with `mean`."""
        step = copy.copy(self)
        step._mean = mean
        return step

    def apply(
        self, update: Value, weight: Value, state: Any
    ) -> tuple[Value, Any, dict[str, Value]]:
        def share(flags: Value) -> Value:
            return self._mean(cv.map(jnp.float32, flags), (weight > 0) * 1)

        norm = cv.map(jnp.linalg.norm, update, self._norm)
        bound, metrics = self.start, {}
        if self.follows:
            estimate = cv.broadcast(state)
            bound, metrics = self.bound_at(estimate), {self.metrics[1]: self.bound_at(state)}
            state = cv.map(self.follows.moved, state, share(norm <= estimate))
        metrics[self.metrics[0]] = share(norm > bound)
        return cv.map(self.within, update, norm, bound), state, metrics

    def bound_at(self, estimate: Value) -> Any:
        return estimate

    @abc.abstractmethod
    def within(self, update: Array, norm: Array, bound: Array) -> Array: ...


class Clip(Bound):
    metrics = "clipped", "clip_bound"

    def within(self, update: Array, norm: Array, bound: Array) -> Array:
        return update * jnp.minimum(1, bound / norm)


class Zero(Bound):
    metrics = "zeroed", "zero_bound"

    def bound_at(self, estimate: Value) -> Any:
        return 2 * estimate + 1

    def within(self, update: Array, norm: Array, bound: Array) -> Array:
        return jnp.where(norm > bound, 0, update)


def _positive(name: str, value: float) -> float:
    return number_in(name, value, _LEAST, _MOST)


def _norm(norm: float) -> float:
    if norm not in (1, 2, math.inf):
        raise mistake(f"`norm` must be 1, 2 or math.inf, not {norm!r}")
    return norm
