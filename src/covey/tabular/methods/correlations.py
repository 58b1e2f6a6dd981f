"""Pearson's correlation for each pair of numbers, over the rows that have both."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.errors import CoveyError
from covey.tabular.disclosure import is_small
from covey.tabular.methods.columns import Counted
from covey.tabular.pool import Pool
from covey.tabular.selection import Selected
from covey.tabular.sums import Steps, summed

MAX_CORRELATED = 512  # columns
LEVERAGE = 0.9  # above which one row decides a result
_BLOCK = 2**14  # rows
_FLAGS = 5  # for each column


def correlations(pool: Pool, columns: Sequence[Counted]) -> Steps[NDArray[np.float64]]:
    """The matrix for columns whose moments are known, with NaN where it is suppressed."""
    if len(columns) > MAX_CORRELATED:
        raise CoveyError(f"`correlations` takes at most {MAX_CORRELATED} numbers. Choose fewer.")
    is_usable = np.array([bool(each.variance) for each in columns], bool)
    is_shown = is_usable[:, None] & is_usable
    if pool.has_rules:
        is_hidden = is_shown & (yield from _hidden(pool, columns))
        if len(pairs := np.argwhere(np.triu(is_hidden))):
            a, b = (columns[i].name for i in pairs[0])
            pool.notes.append(
                f"{len(pairs):,} of the correlations, such as that of `{a}` and `{b}`, are "
                f"suppressed, since they would tell of {pool.few}. If a few rows lack a value, "
                "leave those out from the start, with `complete`."
            )
        is_shown &= ~is_hidden
    own = np.zeros((4, len(columns), len(columns)))
    for _, z in _standardised(pool.rows, columns):
        has, z = (~np.isnan(z)).astype(float), np.nan_to_num(z)
        own += [has @ has.T, z @ has.T, (z * z) @ has.T, z @ z.T]

    @np.errstate(all="ignore")
    def finished(total: Any) -> Any:
        n, sums, squares, products = total
        spread = squares - sums**2 / n
        spread = np.where(spread > 1e-10 * np.maximum(squares, 1), spread, np.nan)
        return np.clip((products - sums * sums.T / n) / np.sqrt(spread * spread.T), -1, 1)

    return (yield from summed(own * is_shown, then=finished))  # type: ignore[no-any-return]


def _standardised(rows: Selected, columns: Sequence[Counted]) -> Iterator[tuple[slice, Any]]:
    """Blocks with a row for each column, which is all NaN if it has no spread."""
    for start in range(0, len(rows.cells) * bool(columns), _BLOCK):
        block = rows[part := slice(start, start + _BLOCK)]
        scales = ((c.name, c.mean or 0, math.sqrt(c.variance or np.nan)) for c in columns)
        yield part, np.array([(block.numbers(name) - mean) / std for name, mean, std in scales])


def _hidden(pool: Pool, columns: Sequence[Counted]) -> Steps[Any]:
    """Which pairs rest on a few rows.

    Each column has flags: for having a value, for having one far out, and for a flag's own values
    or else for differing from the site's median. All that are counted for every pair.
    """
    rows, size, least = pool.rows, len(columns), pool.least
    medians = [np.median(x) if len(x := rows.filled(each.name)) else 0 for each in columns]
    counts = np.zeros((size * _FLAGS, size * _FLAGS), np.int64)
    for part, z in _standardised(rows, columns):
        flags = np.zeros((size, _FLAGS, z.shape[1]), np.float32)
        for own, each, values, median in zip(flags, columns, z, medians, strict=True):
            count = int(each.values.counts[0]) if each.values else 0
            own[:2] = ~np.isnan(values), values**2 > LEVERAGE * (count - 1)
            if each.table.revealed:
                own[2:] = each.table.labels[part][rows.kept[part]] == np.arange(1, 4)[:, None]
            else:
                own[2] = rows[part].numbers(each.name) != median
            own *= own[0].copy()
        counts += (flat := flags.reshape(size * _FLAGS, -1)).dot(flat.T).astype(np.int64)

    def rule(counts: Any) -> Any:
        blocks = counts.reshape(size, _FLAGS, size, _FLAGS)
        is_near = is_small(blocks[:, 0, :, 0].diagonal() - blocks[:, 0, :, 0], least)
        return is_small(blocks, least).any((1, 3)) | is_near | is_near.T

    return (yield from pool.judged(counts, rule))
