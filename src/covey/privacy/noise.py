"""Gaussian noise: whole, correlated between rounds, or as one party's share in integers."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.privacy.streams import BLOCK, MAX_DEVIATIONS, Entropy, Stream

MAX_BANDS = 256
LEAST_SHARE = 1e-9  # multiplier, whose codes still fit a secure sum
# The deviation of a share's noise, in steps. From this on, a sum of rounded shares is a function of
# one Gaussian release, to within 1e-100. So rounding costs no privacy, and 0.13% more variance.
_STEPS_A_DEVIATION = 8


def noised(array: Any, *terms: tuple[float, Stream]) -> NDArray[Any]:
    """`array` plus noise of each deviation, which is added in float64 and then rounded once."""
    result = np.array(array, order="C")
    for block in np.split(result.reshape(-1), range(BLOCK, result.size, BLOCK)):
        block[:] = block + sum(scale * stream.normals(len(block)) for scale, stream in terms)
    return result


def band(bands: int) -> NDArray[Any]:
    """The series of sqrt(1 - x), cut short: the banded inverse square root factorization.

    A round's noise is the sum of these times its own draw and those of the rounds before it.
    """
    return np.cumprod([1.0, *((j - 1.5) / j for j in range(1, bands))])


def correlated(
    entropy: Entropy, draw: int, deviation: float, bands: int
) -> Sequence[tuple[float, Stream]]:
    """The terms of a round's noise. Earlier draws are made again, so none is ever stored."""
    factors = band(bands)[: entropy.round]
    return [(deviation * f, entropy.stream(draw, ago)) for ago, f in enumerate(factors)]


def share_grid(multiplier: float) -> tuple[int, int]:
    """For a share with this noise: the steps in the clipping bound, and the code of zero."""
    steps = math.ceil(_STEPS_A_DEVIATION / multiplier)
    return steps, math.ceil(steps * (1 + MAX_DEVIATIONS * multiplier)) + 1


def share(vector: Any, bound: float, multiplier: float, stream: Stream) -> NDArray[np.int64]:
    """`vector`, clipped and noised, as codes from 0 to twice that of zero."""
    (steps, zero), vector = share_grid(multiplier), np.asarray(vector, np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        norm = np.sqrt(np.square(vector).sum())
    scaled = vector * (steps / max(norm, bound)) if np.isfinite(norm) else np.zeros(vector.shape)
    return np.asarray(np.rint(noised(scaled, (steps * multiplier, stream))) + zero, np.int64)
