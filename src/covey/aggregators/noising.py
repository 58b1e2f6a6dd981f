"""The end of a chain that gives each client differential privacy."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.bounds import Clip
from covey.aggregators.masking import Secure
from covey.ir.trees import Array
from covey.language import Value
from covey.language.aggregation import noisy_secure_sum, noisy_sum
from covey.privacy.accounting import Budget
from covey.types import SERVER

_MOST_FOR_QUANTILE = 0.3  # of the bound. The update then has 95% of it.


def gaussian(
    noise_multiplier: float | None = None,
    *,
    delta: float,
    epsilon: float | None = None,
    bands: int = 1,
) -> "Gaussian":
    """After `clip` or `adaptive_clip`: the sum with noise, divided by the expected cohort's size.

    The noise has `noise_multiplier` times the bound as its deviation. With only `epsilon`, it is
    the least with which all the job's rounds keep to that. With both, the run stops at `epsilon`.
    With `bands`, noise cancels between rounds, and a client takes part at most once in so many.
    """
    return Gaussian(Budget.of(noise_multiplier, epsilon, delta, bands))


@dataclass(frozen=True)
class Gaussian:
    budget: Budget

    def mean(self, update: Value, clip: Clip, secure: Secure | None) -> Value:
        multiplier, cohort = memory.noise_for(self.budget), memory.cohort() or 1

        def noisy_mean(vector: Value, bound: float) -> Value:
            if secure:
                return noisy_secure_sum(vector, bound, multiplier, secure.threshold) / cohort
            return noisy_sum(vector, bound, multiplier, self.budget.bands) / cohort

        if not (follows := clip.follows):
            return noisy_mean(update, clip.start)

        # Whether the norm is below the bound is one more entry of the same release. Its size gives
        # the share of such clients a noise of 0.05, as Andrew et al. (2021) advise.
        vote = min(max(10 * multiplier / cohort, 1e-3), _MOST_FOR_QUANTILE)
        rest = math.sqrt(1 - vote**2)

        def with_vote(update: Array, bound: Array) -> Array:
            norm = jnp.linalg.norm(update)
            voted = jnp.where(norm <= bound, vote, -vote).astype(update.dtype)
            return jnp.append(update * (rest / jnp.maximum(norm, bound)), voted)

        def apart(mean: Array, bound: Array) -> Any:
            below = jnp.clip(0.5 + mean[-1] / (2 * vote), 0, 1).astype(np.float32)
            return mean[:-1] * (bound / rest), follows.moved(bound, below)

        bound, keep = memory.recall("Clip", clip.state, SERVER)
        voted = cv.map(with_vote, update, cv.broadcast(bound))
        mean, moved = cv.map(apart, noisy_mean(voted, 1.0), bound)
        memory.report({"clip_bound": bound})
        keep(moved)
        return mean
