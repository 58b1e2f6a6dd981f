"""Finding a total that a few rows decide, from counts that sites can add up."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.tabular.expressions import Numbers
from covey.tabular.pool import Pool
from covey.tabular.sums import Steps, known, summed

_MOST, _PARTS = 0.9, 2**16


def is_large(shares: Numbers, least: int) -> NDArray[np.bool]:
    """Whether a share is over a fiftieth of what each of `least` equal rows would have."""
    return shares > 0.02 / least


def large_shares(shares: Numbers, least: int) -> NDArray[np.int64]:
    """For each line of rows' shares in a total: how many are large, and their sum in parts."""
    large = is_large(shares, least)
    return np.array([large.sum(-1), shares.sum(-1, where=large) * _PARTS], np.int64)


def few_decide(totals: Any, least: int) -> Any:
    """Whether the large shares are of fewer than `least` rows, and make up nearly all."""
    return (totals[0] < least) & (totals[1] > _MOST * _PARTS)


def totals_by(pool: Pool, cells: NDArray[Any], size: int, *values: NDArray[Any]) -> Steps[Any]:
    """The sums in each cell over the rows that the rules apply to. A site's own do not leave it."""
    own = [np.bincount(cells, each, size) * 1.0 for each in values]
    return summed(*own) if pool.is_pooled else known(own)


def are_decided(pool: Pool, squares: Numbers, cells: NDArray[Any], size: int) -> Steps[bool]:
    """Whether a few rows have nearly all of some cell's sum of `squares`."""
    (totals,) = yield from totals_by(pool, cells, size, squares)
    shares = squares / totals[cells].clip(1e-300)
    large = is_large(shares, pool.least)
    own = np.array(
        [np.bincount(cells, x, size) for x in (large, shares * large * _PARTS)], np.int64
    )
    return bool((yield from pool.judged(own, lambda totals: few_decide(totals, pool.least))).any())
