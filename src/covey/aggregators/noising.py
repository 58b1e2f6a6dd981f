"""The Gaussian mechanism as the end of a chain, for client-level differential privacy."""

import math
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.aggregators.bounds import Clip
from covey.aggregators.masking import Secure
from covey.describing.calls import recorded
from covey.ir.trees import Array
from covey.language import Value
from covey.language.mechanisms import noisy_secure_sum, noisy_sum
from covey.privacy.accounting import Budget
from covey.types import SERVER

_MOST_FOR_QUANTILE = 0.3  # the most of the bound for the vote, which leaves the update 95%


@recorded
def gaussian(
    noise_multiplier: float | None = None,
    *,
    delta: float,
    epsilon: float | None = None,
    bands: int = 1,
) -> "Gaussian":
    """End a chain in a noisy mean, which gives each client differential privacy.

    It must directly follow `clip` or `adaptive_clip`. Codecs and fixed bounds may come before that.
    Clients count equally, and an update that is not finite counts as zeros.

        g = (sum_k clip(update_k) + noise) / expected size of the cohort

    Unless `secure` follows, the server adds the noise, so it sees each update and must be trusted.
    A simulation with a `seed` has repeatable noise, which protects nobody. `cv.privacy.epsilon`
    describes the accounting.

    - Only a job with `sampling="poisson"` earns amplification by sampling. With any other cohort,
      or if the round also counts or averages anything over the clients, each client is charged for
      every round.
    - No metric, buffer or counter is sent, so a model with running statistics is refused. Use
      GroupNorm, or keep BatchNorm at the clients with `local_buffers=True`.
    - `fednova`, `newton` and `kmeans` need more than an update from each client, and are refused.
    - The vote of `adaptive_clip` on whether a norm is within the bound is part of the same release,
      and costs at most 5% of the bound.

    **Correlated noise** needs no trust in sampling. With `bands=b`, each round cancels part of the
    noise of the `b - 1` rounds before it, by the banded inverse square root factorization. The
    clients form `b` groups by position, and each round draws its cohort from the next group, so
    there must be at least `b * cohort` clients. Use as many bands as that allows, with plain FedAvg
    or server momentum. The server draws `b` noise vectors a round, and stores none.

    **Distributed noise.** If `secure()` follows, each client adds 1 / `threshold` of the variance
    and rounds to integers, so with honest clients no sum is revealed without the whole noise. A
    client knows its own share, so `epsilon` and a site's ledger count only the other
    `threshold - 1`, and hold against any one client. More clients than the threshold add more noise
    than is needed. There are no bands, and no amplification by sampling, because the coordinator
    knows whom it chose. `secure` needs no `bound` or `max_weight` here, and the multiplier must be
    at least 1e-9. The grid has 8 steps to a share's standard deviation, so the sum is within 1e-100
    of a function of one Gaussian release: rounding costs 0.13% in variance and nothing in epsilon.
    The modulus has room for the largest noise that can be drawn.

    Args:
        noise_multiplier: The noise's standard deviation over the clipping bound, below a million.
            The history reports the `epsilon` spent so far.
        epsilon: The privacy budget, at least 0.001 and below 500. Without `noise_multiplier`, the
            job uses the least noise that keeps all its rounds within the budget, and cannot be
            resumed for more rounds. With it, the run stops before the round that would exceed the
            budget. Give at least one of the two.
        delta: The delta of the guarantee, from 1e-12 to 0.01. A job is refused unless it is below 1
            over the number of its clients.
        bands: How many successive rounds have correlated noise, up to 256. With 1, each round's
            noise is independent.

    Examples:
        >>> import optax
        >>> model = cv.models.from_jax(np.float32(0), lambda w, x: w * x, optax.l2_loss)
        >>> clients = cv.data.from_clients([([1.0], [2.0]), ([1.0], [4.0])])
        >>> noise = cv.aggregators.gaussian(4.0, delta=1e-5)
        >>> aggregator = cv.aggregators.chain(cv.aggregators.clip(1.0), noise)
        >>> algorithm = cv.algorithms.fedavg(model, optax.sgd(0.1), aggregator=aggregator)
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=1))
        >>> round(run.history[0]["epsilon"], 1)
        0.9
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

        # Each client votes on whether its norm is within the bound, in one more entry of the same
        # release. The vote is sized to give the share a noise of 0.05 (Andrew et al. 2021).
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
