"""Steps that bound an update's norm, by scaling it down or by zeroing it.

An adaptive bound follows a quantile q of the clients' norms (Andrew et al. 2021). With b the share
of clients whose norm is at most the estimate C:   C = C exp(-rate (b - q))
"""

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
from covey.errors import mistake, number_in
from covey.ir.trees import Array
from covey.language import Value

_LEAST, _MOST = 1e-30, 1e30  # an estimate could never come back from 0 or infinity


def clip(bound: float) -> Step:
    """Scale an update down to the L2 norm `bound`, if it is longer."""
    return Clip(_positive("bound", bound), 2)


def adaptive_clip(start: float = 1.0, *, quantile: float = 0.8, rate: float = 0.2) -> Step:
    """Clip to a bound that follows a quantile of the clients' norms."""
    return Clip(_positive("start", start), 2, _Quantile.of(quantile, rate))


def zero(bound: float, *, norm: float = math.inf) -> Step:
    """Replace an update by zeros if its norm (1, 2 or math.inf) is above `bound`."""
    return Zero(_positive("bound", bound), _norm(norm))


def adaptive_zero(
    start: float = 10.0,
    *,
    quantile: float = 0.98,
    rate: float = math.log(10),
    norm: float = math.inf,
) -> Step:
    """Zero above 2 C + 1, where C follows a quantile of the clients' norms."""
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
    """Reports the share of clients that it changed, and its bound if that adapts."""

    metrics: tuple[str, str]

    def __init__(self, start: float, norm: float, follows: _Quantile | None = None) -> None:
        self.start, self._norm, self.follows = start, norm, follows
        self.state = np.float32(start) if follows else None
        self._mean: Callable[[Value, Value], Value] = cv.mean

    def averaging_by(self, mean: Callable[[Value, Value], Value]) -> "Bound":
        """This step, with another way to find the shares of the clients."""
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
