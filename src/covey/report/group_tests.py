"""Tests and standardised differences between groups, from their counts, means and variances."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special, stats

from covey.tabular.findings import Described, Test

FISHER = "Fisher"
_MOST_TABLES, _DRAWS = 2 * 10**6, 10**5
_MOST_DRAWN = 10**7  # cells


def tests_of_means(groups: Sequence[Described]) -> Iterator[Test]:
    """Welch's t test of two groups, or the analysis of variance of more."""
    groups = [each for each in groups if each.count != 0]
    if len(groups) < 2 or any(None in (each.count, each.mean) for each in groups):
        return
    counts, means, variances = np.array([(x.count, x.mean, x.variance or 0) for x in groups]).T
    if not variances.any():
        return
    if len(groups) > 2:
        between = counts @ (means - np.average(means, weights=counts)) ** 2 / (len(groups) - 1)
        statistic = between / ((counts - 1) @ variances / (df := counts.sum() - len(groups)))
        yield Test(
            "ANOVA", statistic, special.fdtrc(len(groups) - 1, df, statistic), len(groups) - 1
        )
    elif counts.min() > 1:
        shares = (errors := variances / counts) / errors.sum()
        statistic, df = (
            (means[0] - means[1]) / errors.sum() ** 0.5,
            1 / (shares**2 @ (1 / (counts - 1))),
        )
        yield Test("Welch's t", statistic, 2 * special.stdtr(df, -abs(statistic)), df)


def tests_of_counts(groups: Sequence[Described]) -> Iterator[Test]:
    """Pearson's test and Fisher's, the better one first. That is Fisher's if a count is expected to
    be under 5, and otherwise it is only given for two rows and two columns.
    """
    if (counts := _levels(groups)) is None:
        return
    counts = counts[counts.any(1)][:, counts.any(0)].astype(np.int64)
    if min(counts.shape) < 2:
        return
    pearson = stats.chi2_contingency(counts, correction=False)
    if is_sparse := pearson.expected_freq.min() < 5:
        yield _fisher(counts)
    yield Test("chi-square", pearson.statistic, pearson.pvalue, pearson.dof)
    if counts.shape == (2, 2) and not is_sparse:
        yield _fisher(counts)


def _fisher(counts: Any) -> Test:
    """By listing every table with these margins, or if those are too many, by drawing some."""
    if counts.shape == (2, 2):
        return Test(FISHER, None, stats.fisher_exact(counts).pvalue)
    counts = counts if counts.shape[0] <= counts.shape[1] else counts.T
    rows, columns = counts.sum(1), np.sort(counts.sum(0))
    least = _log_factorial(counts).sum() - 1e-7  # of a table that is no likelier
    if (weights := _all_tables(rows, columns)) is not None:
        margins = (
            _log_factorial(rows).sum() + _log_factorial(columns).sum() - _log_factorial(rows.sum())
        )
        return Test(FISHER, None, min(np.exp(margins - weights[weights >= least]).sum(), 1))
    tables, size = stats.random_table(rows, columns, seed=0), max(_DRAWS // counts.size, 1)
    batches = range(min(_DRAWS, _MOST_DRAWN // counts.size) // size)
    draws = [_log_factorial(tables.rvs(size)).sum((1, 2)) >= least for _ in batches]
    found = stats.binomtest(int(np.sum(draws)), int(np.size(draws)))
    low, high = found.proportion_ci(0.999)
    return Test(FISHER, None, (found.k + 1) / (found.n + 1), None, (float(low), float(high)))


def _all_tables(rows: Any, columns: Any) -> Any:
    """For each table with these margins, the sum of its cells' log factorials. None if too many."""
    left, weights = rows[None], np.zeros(1)
    for column in columns[:-1]:
        wanted = np.full(len(left), column)
        for i in range(len(rows)):
            low = (wanted - left[:, i + 1 :].sum(1)).clip(0)
            choices = np.minimum(wanted, left[:, i]) - low + 1
            if choices.sum() * len(rows) > 2 * _MOST_TABLES:
                return None
            cells = np.arange(choices.sum()) - (choices.cumsum() - choices - low).repeat(choices)
            left, wanted, weights = (each.repeat(choices, 0) for each in (left, wanted, weights))
            left[:, i] -= cells
            wanted, weights = wanted - cells, weights + _log_factorial(cells)
    return weights + _log_factorial(left).sum(1)


def _log_factorial(counts: Any) -> Any:
    return special.gammaln(counts + 1)


def standardised_difference(groups: Sequence[Described]) -> float | None:
    """The largest between two groups, in size. A category's is Yang and Dalton's (2012)."""
    found = [_difference(*pair) for pair in itertools.combinations(groups, 2)]
    return None if None in found else max((x for x in found if x is not None), default=None)


def _difference(a: Described, b: Described) -> float | None:
    if a.levels is None:
        if a.mean is None or b.mean is None or a.variance is None or b.variance is None:
            return None
        spread = math.sqrt((a.variance + b.variance) / 2)
        return abs(a.mean - b.mean) / spread if spread else 0.0 if a.mean == b.mean else None
    if (counts := _levels([a, b])) is None or not counts.any(1).all():
        return None
    if not counts.all(0).any():  # the groups have no level in common
        return None
    shares = (counts / counts.sum(1, keepdims=True))[:, counts.any(0)][:, 1:]
    covariance = (np.diag(shares.sum(0)) - shares.T @ shares) / 2
    return math.sqrt((apart := shares[0] - shares[1]) @ np.linalg.solve(covariance, apart))


def _levels(groups: Sequence[Described]) -> Any:
    """A line for each group, or None if any count is suppressed."""
    counts = np.array([[*(each.levels or {}).values()] for each in groups], float)
    return None if np.isnan(counts).any() else counts
