"""Tests on the order of values, from their counts in bins.

Each is exact if every bin that matters has one value. Otherwise it takes a bin's values for tied,
and gives the range of p-values that any order within the bins could have.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from covey.tabular.findings import Test
from covey.tabular.sums import Integers


def rank_test(counts: Integers, is_tied: NDArray[np.bool]) -> Test | None:
    """Mann and Whitney's test of two groups, or Kruskal and Wallis's of more, by their large-sample
    distributions. `counts` has a line for each bin.
    """
    by_group = counts[:, counts.sum(0) > 0].astype(float)
    sizes, rows = by_group.sum(0), by_group.sum(1)
    if len(sizes) < 2 or len(rows) < 2:
        return None
    total, ties = rows.sum(), rows**3 - rows
    excess = (rows.cumsum() - (rows + total) / 2) @ by_group  # of each rank sum, over its mean
    slack = (by_group * (rows[:, None] - by_group))[~is_tied].sum(0) / 2

    def tested(excess: Any, ties: float) -> tuple[float, float]:
        spread = (total**3 - total - ties) / (12 * (total - 1))
        if len(sizes) > 2:
            statistic = (excess**2 / sizes).sum() / spread
            return statistic, special.chdtrc(len(sizes) - 1, statistic)
        deviation = (spread * sizes.prod() / total) ** 0.5
        return excess[0] + sizes.prod() / 2, 2 * special.ndtr(
            -max(abs(excess[0]) - 0.5, 0) / deviation
        )

    statistic, pvalue = map(float, tested(excess, ties.sum()))
    low = tested(abs(excess) + slack, ties.sum())[1]
    high = tested((abs(excess) - slack).clip(0), ties[is_tied].sum())[1]
    bounds = None if is_tied.all() else (float(low), float(high))
    if len(sizes) > 2:
        return Test("Kruskal-Wallis", statistic, pvalue, len(sizes) - 1, bounds)
    return Test("Mann-Whitney", statistic, pvalue, None, bounds)


def log_rank_test(events: Integers, rows: Integers, is_tied: NDArray[np.bool]) -> Test | None:
    """`events` and all `rows` have a line for each bin of times, and a column for each group."""
    at_risk, has_event = rows[::-1].cumsum(0)[::-1].astype(float), events.any(1)
    is_seen = at_risk[has_event].any(0)  # since a group may be gone before the first event
    at_risk, events, rows = (each[has_event][:, is_seen] for each in (at_risk, events, rows))
    total, deaths = at_risk.sum(1, keepdims=True), events.sum(1, keepdims=True)
    shares, weights = at_risk / total, deaths * (total - deaths) / (total - 1).clip(1)
    variance = (np.diag((weights * shares).sum(0)) - (weights * shares).T @ shares)[1:, 1:]
    if not len(variance) or (least := np.linalg.eigvalsh(variance)[0]) < 1e-12:
        return None
    excess, inverse = (events - deaths * shares).sum(0)[1:], np.linalg.inv(variance)
    statistic, df = float(excess @ inverse @ excess), len(excess)
    if (is_open := ~is_tied[has_event]).any():
        # Any of a bin's other rows may have left before one of its events.
        inside = rows.sum(1, keepdims=True)
        moves = (np.maximum(rows, inside * shares) / (total - inside).clip(1)).clip(0, 1)
        slack = (deaths * moves)[is_open].sum(0)[1:]
        reach = slack @ inverse.diagonal() ** 0.5
        drift = (3 * slack.sum() + (deaths - weights)[is_open].sum()) / least
        most = (statistic**0.5 + reach) ** 2 / (1 - drift) if drift < 1 else np.inf
        low, high = special.chdtrc(df, [most, max(statistic**0.5 - reach, 0) ** 2 / (1 + drift)])
        bounds = float(low), float(high)
    return Test(
        "log-rank",
        statistic,
        float(special.chdtrc(df, statistic)),
        df,
        bounds if is_open.any() else None,
    )
