"""Finding a total that a few rows decide, from counts that sites can add up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.tabular.expressions import Numbers

_MOST, _PARTS = 0.9, 2**16


def is_large(shares: Numbers, least: int) -> NDArray[np.bool]:
    """Whether a share is over a twentieth of what each of `least` equal rows would have."""
    return shares > 0.05 / least


def large_shares(shares: Numbers, least: int) -> NDArray[np.int64]:
    """For each line of rows' shares in a total: how many are large, and their sum in parts."""
    large = is_large(shares, least)
    return np.array([large.sum(-1), shares.sum(-1, where=large) * _PARTS], np.int64)


def few_decide(totals: Any, least: int) -> Any:
    """Whether the large shares are of fewer than `least` rows, and make up nearly all."""
    return (totals[0] < least) & (totals[1] > _MOST * _PARTS)
