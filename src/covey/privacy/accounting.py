"""Privacy accounting: from noise to epsilon and back.

It uses dp-accounting's privacy loss distributions, or Rényi divergences where those would take too
long. Neighbouring datasets differ by adding or removing one unit, a row or a client. Every estimate
errs towards a larger epsilon.
"""

import decimal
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
MOST_DELTA = 0.01
MAX_STEPS = 10**12
_NO_PRIVACY = 1 / 32  # with a smaller multiplier, epsilon is over 500 and counts as infinite
_MAX_GRID = 2**15  # the most grid points for the largest privacy loss of one step
_MAX_COMPOSED = 2**18  # the most sampled steps in one privacy loss distribution
_MAX_SPREAD = 2**14  # the most grid points for the standard deviation of the total loss
_ORDERS = np.unique(np.geomspace(2, 1024, 48).round())
_RENYI_ERROR = 1e-13  # above the rounding error in one step's divergence
_SETTLED = 200  # cycles of `bands` rounds, after which each adds the same to the sensitivity


class Charge(NamedTuple):
    """A Gaussian release of a Poisson sample at `rate`, repeated `times` times."""

    multiplier: float
    rate: float = 1.0
    times: int = 1


@dataclass(frozen=True)
class Budget:
    """The privacy that a job asks for. With no `multiplier`, it is calibrated to `epsilon`."""

    multiplier: float | None
    epsilon: float | None
    delta: float
    bands: int = 1

    @classmethod
    def of(
        cls, multiplier: float | None, epsilon: float | None, delta: float, bands: int = 1
    ) -> "Budget":
        if number_in("delta", delta, 1e-12) > MOST_DELTA:
            raise mistake(
                f"`delta` may be at most {MOST_DELTA}, not {delta!r}",
                "It is the chance that the guarantee fails, and gives someone's data away whole.",
                "Use one well below 1 over the number of rows or clients, such as 1e-6.",
            )
        return cls(multiplier, epsilon, delta, bands).checked()

    def checked(self) -> "Budget":
        """Refuse a budget that cannot be accounted for. A stored job may have any delta below 1."""
        multiplier, epsilon = self.multiplier, self.epsilon
        if multiplier is None and epsilon is None:
            raise mistake("give `noise_multiplier`, or an `epsilon` to work it out from, or both")
        if whole_number("bands", self.bands) > MAX_BANDS:
            raise mistake(f"`bands` may be at most {MAX_BANDS}")
        if multiplier is not None:
            multiplier = number_in("noise_multiplier", multiplier, 0, MOST_NOISE)
        if epsilon is not None:
            epsilon = number_in("epsilon", epsilon, 1e-3, 500)
        delta = number_in("delta", self.delta, 1e-12, 1)
        return Budget(multiplier, epsilon, delta, int(self.bands))

    def allows(self, spent: float) -> bool:
        return self.epsilon is None or spent <= self.epsilon


def epsilon(
    *, noise_multiplier: float, delta: float, steps: int = 1, sample_rate: float = 1.0
) -> float:
    """Compute the epsilon of repeated Gaussian releases, each of a Poisson sample.

    This is the accounting that jobs use for `gaussian` and `dp_sgd`. Neighbouring datasets differ
    by adding or removing one unit, a row or a client. It uses dp-accounting's privacy loss
    distributions, on a grid that errs upwards. Where those would be slow, as beyond 2^18 sampled
    steps, it uses Rényi divergences, which give about a tenth more.

    Args:
        noise_multiplier: The noise's standard deviation over the clipping bound, below a million.
        delta: The delta of the guarantee, from 1e-12 to 0.01.
        steps: The number of releases, at most 10^12.
        sample_rate: The probability that a release includes a given unit.

    Returns:
        An upper bound on epsilon. One of many hundreds is returned as infinity, which a run's
        history has as `None`.

    Examples:
        >>> round(cv.privacy.epsilon(noise_multiplier=4.0, delta=1e-5), 1)
        0.9
    """
    rate, steps = share_of("sample_rate", sample_rate), checked_steps(steps)
    noise = number_in("noise_multiplier", noise_multiplier, 0, MOST_NOISE)
    return epsilon_of([Charge(noise, rate, steps)], Budget.of(noise, None, delta).delta)


def noise_multiplier(
    *, epsilon: float, delta: float, steps: int = 1, sample_rate: float = 1.0
) -> float:
    """Find the least noise multiplier, to within 0.2%, that keeps releases within a budget.

    This is the inverse of `cv.privacy.epsilon`. A budget that needs a multiplier of about a million
    or more is refused.

    Args:
        epsilon: The budget for all the releases together, at least 0.001 and below 500.
        delta: The delta of the guarantee, from 1e-12 to 0.01.
        steps: The number of releases, at most 10^12.
        sample_rate: The probability that a release includes a given row or client.

    Examples:
        >>> round(cv.privacy.noise_multiplier(epsilon=1.0, delta=1e-5), 1)
        3.7
    """
    rate, steps = share_of("sample_rate", sample_rate), checked_steps(steps)
    delta = Budget.of(None, number_in("epsilon", epsilon, 1e-3, 500), delta).delta
    return calibrated(lambda each: epsilon_of([Charge(each, rate, steps)], delta), epsilon)


def checked_steps(steps: int) -> int:
    if whole_number("steps", steps) > MAX_STEPS:
        what = f"privacy is accounted for over at most {MAX_STEPS:,} noisy steps in all"
        raise mistake(what, "Use fewer rounds, or fewer steps in each.")
    return int(steps)


def rounded_up(epsilon: float, digits: int = 4) -> float:
    """Round epsilon up for printing, so that it is never understated."""
    return float(decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(str(epsilon)))


def unknown_to_a_client(threshold: int) -> float:
    """Return the fraction of the noise's deviation that remains if one client removes its share.

    The noise is made of `threshold` shares. The share of the protected client always remains.
    """
    return math.sqrt(1 - 1 / threshold) if threshold > 1 else 1.0


def calibrated(epsilon_at: Callable[[float], float], target: float) -> float:
    """Find the least multiplier whose epsilon is within `target`.

    The result is a power of 1.001, rounded to five digits, so that every machine finds the same.
    """
    from scipy.optimize import brentq

    def noise(power: float) -> float:
        return float(f"{1.001 ** math.ceil(power):.5g}")

    @functools.cache
    def excess(multiplier: float) -> float:
        return math.log(np.clip(epsilon_at(multiplier), 1e-9, 1e3) / target)

    stride = math.copysign(700, excess(1.0))  # 1.001**700 is about 2
    far = stride
    while excess(noise(far)) * stride > 0:
        if noise(far := far + stride) >= MOST_NOISE:
            what = f"an epsilon of {target:g} needs a noise multiplier near or over {MOST_NOISE:g}"
            raise mistake(what, "Use a larger epsilon, or fewer rounds.")
    power = brentq(lambda power: excess(noise(power)), far - stride, far, xtol=0.5) - 1
    while excess(noise(power)) > 0:
        power += 1
    return noise(power)


def joint(charges: Iterable[Charge]) -> float:
    """Return the multiplier of the one release that is equivalent to these, all of one sample."""
    precisions = (c.times / square if (square := c.multiplier**2) else math.inf for c in charges)
    return float(sum(precisions) ** -0.5)


@functools.lru_cache(64)
def banded_sensitivity(bands: int, rounds: int) -> float:
    """Return the sensitivity under banded noise, if a client takes part once in `bands` rounds.

    The inverse of `band` is positive and decreasing, so the worst case is a client that takes part
    in the first round and then as often as it may.
    """
    from scipy.signal import lfilter

    first = min(rounds, _SETTLED * bands)
    effects = lfilter([1], band(bands), np.arange(first) % bands == 0)
    if first == rounds:
        return float(np.linalg.norm(effects))
    (cycles, rest), cycle = divmod(rounds - first, bands), np.square(effects[-bands:])
    return math.sqrt(np.square(effects).sum() + cycles * cycle.sum() + cycle[:rest].sum())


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
    is_long = sum(part.times for part in parts) > _MAX_COMPOSED
    if is_long or math.hypot(*map(_spread, parts)) > _MAX_SPREAD * interval:
        return _by_divergences(parts, delta)
    losses = (_losses(*part, interval) for part in parts)
    total = functools.reduce(lambda first, second: first.compose(second), losses)
    return float(total.get_epsilon_for_delta(delta))


def _by_divergences(charges: Iterable[Charge], delta: float) -> float:
    """Bound epsilon by Rényi divergences: about a tenth too high, but quick for any step count."""
    from dp_accounting.rdp import compute_epsilon

    total = sum(float(times) * _divergences(z, rate) for z, rate, times in charges)
    return float(compute_epsilon(_ORDERS, total, delta)[0])


@functools.lru_cache(64)
def _divergences(multiplier: float, rate: float) -> Any:
    import dp_accounting as dp

    step = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(multiplier))
    return np.maximum(dp.rdp.RdpAccountant(_ORDERS).compose(step).rdp, 0) + _RENYI_ERROR


def _spread(charge: Charge) -> float:
    """Roughly the deviation of the privacy loss, which sets how fine a grid it needs."""
    z, rate = charge.multiplier, charge.rate
    each = min(rate * math.sqrt(math.expm1(min(z**-2, 700))), math.sqrt(rate) * (1 + 1 / z) / z)
    return min(each, 1 / z) * math.sqrt(charge.times)


@functools.lru_cache(64)
def _losses(multiplier: float, rate: float, count: int, interval: float) -> Any:
    """Compose `count` steps from cached powers of two, so that a further round adds little work."""
    from dp_accounting.pld import privacy_loss_distribution  # a slow import

    if count == 1:
        return privacy_loss_distribution.from_gaussian_mechanism(
            multiplier, sampling_prob=rate, value_discretization_interval=interval
        )
    of = functools.partial(_losses, multiplier, rate)
    if (lowest := count & -count) == count or lowest >= 2**12:
        return of(1, interval).self_compose(count)
    return of(count - lowest, interval).compose(of(lowest, interval))
