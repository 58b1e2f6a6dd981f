"""From noise to epsilon and back, by dp-accounting's privacy loss distributions.

Neighbours differ by one unit's presence. Every estimate errs towards a larger epsilon.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covey.errors import mistake, number_in, share_of, whole_number
from covey.privacy.noise import MAX_BANDS, band

MOST_NOISE = 1e6
_NO_PRIVACY = 1 / 32  # with a smaller multiplier, epsilon is over 500 and counts as infinite
_MAX_GRID = 2**15  # points for the largest loss of one step


class Charge(NamedTuple):
    """So many Gaussian releases, each of a Poisson sample at `rate`."""

    multiplier: float
    rate: float = 1.0
    times: int = 1


@dataclass(frozen=True)
class Budget:
    """What a job asks for. With no `multiplier`, it gets the least that keeps to `epsilon`."""

    multiplier: float | None
    epsilon: float | None
    delta: float
    bands: int = 1

    @classmethod
    def of(
        cls, multiplier: float | None, epsilon: float | None, delta: float, bands: int = 1
    ) -> "Budget":
        if multiplier is None and epsilon is None:
            raise mistake("give `noise_multiplier`, or an `epsilon` to work it out from, or both")
        if whole_number("bands", bands) > MAX_BANDS:
            raise mistake(f"`bands` may be at most {MAX_BANDS}")
        if multiplier is not None:
            multiplier = number_in("noise_multiplier", multiplier, 0, MOST_NOISE)
        if epsilon is not None:
            epsilon = number_in("epsilon", epsilon, 1e-3, 500)
        return cls(multiplier, epsilon, number_in("delta", delta, 1e-12, 1), int(bands))

    def allows(self, spent: float) -> bool:
        return self.epsilon is None or spent <= self.epsilon


def epsilon(
    *, noise_multiplier: float, delta: float, steps: int = 1, sample_rate: float = 1.0
) -> float:
    """The epsilon of so many noisy sums, each of which has a unit with chance `sample_rate`."""
    charge = Charge(
        noise_multiplier, share_of("sample_rate", sample_rate), whole_number("steps", steps)
    )
    return epsilon_of([charge], Budget.of(noise_multiplier, None, delta).delta)


def noise_multiplier(
    *, epsilon: float, delta: float, steps: int = 1, sample_rate: float = 1.0
) -> float:
    """The least noise multiplier, to within 0.2%, with which those sums keep to `epsilon`."""
    rate, steps = share_of("sample_rate", sample_rate), whole_number("steps", steps)
    delta = Budget.of(None, epsilon, delta).delta
    return calibrated(lambda each: epsilon_of([Charge(each, rate, steps)], delta), epsilon)


def calibrated(epsilon_at: Callable[[float], float], target: float) -> float:
    """A power of 1.001, to five digits, so that every machine finds the same."""
    from scipy.optimize import brentq

    def noise(power: float) -> float:
        return float(f"{1.001 ** math.ceil(power):.5g}")

    @functools.cache
    def excess(multiplier: float) -> float:
        return math.log(np.clip(epsilon_at(multiplier), 1e-9, 1e3) / target)

    stride = math.copysign(700, excess(1.0))  # which doubles or halves the noise
    far = stride
    while excess(noise(far)) * stride > 0:
        if noise(far := far + stride) >= MOST_NOISE:
            raise mistake(f"no noise is enough for an epsilon of {target:g}", "Use a larger one.")
    power = brentq(lambda power: excess(noise(power)), far - stride, far, xtol=0.5) - 1
    while excess(noise(power)) > 0:
        power += 1
    return noise(power)


def joint(charges: Iterable[Charge]) -> float:
    """The multiplier of the one release that is as good as these, all of the same sample."""
    precisions = (c.times / c.multiplier**2 if c.multiplier else math.inf for c in charges)
    return float(sum(precisions) ** -0.5)


def banded_sensitivity(bands: int, rounds: int) -> float:
    """Under `band`'s noise, for a client that takes part at most once in any `bands` rounds.

    The inverse of `band` is positive and falls, so the worst client starts at once and comes as
    often as it may.
    """
    from scipy.signal import lfilter

    return float(np.linalg.norm(lfilter([1], band(bands), np.arange(rounds) % bands == 0)))


def epsilon_of(charges: Iterable[Charge], delta: float) -> float:
    counts = Counter[tuple[float, float]]()
    for multiplier, rate, count in charges:
        counts[multiplier, rate] += count
    charges = [Charge(*kind, count) for kind, count in counts.items() if count]
    parts = [charge for charge in charges if charge.rate < 1]
    if whole := [charge for charge in charges if charge.rate == 1]:
        parts.append(Charge(joint(whole)))
    if not parts:
        return 0.0
    if any(part.multiplier < _NO_PRIVACY or _spread(part) > 1 / _NO_PRIVACY for part in parts):
        return math.inf
    steps = [part._replace(times=1) for part in parts]
    widest = max(np.logaddexp(1, math.log(rate) + 10 / z + z**-2 / 2) for z, rate, _ in steps)
    interval = max(min(map(_spread, steps)) / 16, float(widest) / _MAX_GRID)
    losses = (_losses(*part, interval) for part in parts)
    total = functools.reduce(lambda first, second: first.compose(second), losses)
    return float(total.get_epsilon_for_delta(delta))


def _spread(charge: Charge) -> float:
    """Roughly the deviation of the privacy loss, which sets how fine a grid it needs."""
    z, rate = charge.multiplier, charge.rate
    each = min(rate * math.sqrt(math.expm1(min(z**-2, 700))), math.sqrt(rate) * (1 + 1 / z) / z)
    return min(each, 1 / z) * math.sqrt(charge.times)


@functools.lru_cache(64)
def _losses(multiplier: float, rate: float, count: int, interval: float) -> Any:
    """Made of powers of two, so that a round's figure takes one step from those before it."""
    from dp_accounting.pld import privacy_loss_distribution  # which takes a second

    if count == 1:
        return privacy_loss_distribution.from_gaussian_mechanism(
            multiplier, sampling_prob=rate, value_discretization_interval=interval
        )
    of = functools.partial(_losses, multiplier, rate)
    if (lowest := count & -count) == count:
        return of(1, interval).self_compose(count)
    return of(count - lowest, interval).compose(of(lowest, interval))
