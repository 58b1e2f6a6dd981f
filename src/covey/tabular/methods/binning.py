"""Bins of about equal size that all sites share, found from counts alone.

The sites count their values by the first bits, and then by further bits wherever many share those.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.tabular.sums import Integers, Steps, bits_for, summed
from covey.tabular.trees.ensemble import Inputs

Keys = NDArray[np.uint32]
_DIGITS = 12, 4, 4, 4, 4, 4  # bits
_SIGN = np.uint32(2**31)


def sorted_keys(values: Inputs) -> Keys:
    """Integers in the order of the values, without the missing ones."""
    values = np.sort(values)
    values = values[: np.searchsorted(values, np.nan)] + np.float32(0)  # which has one zero
    keys, negatives = values.view(np.uint32), np.searchsorted(values, np.float32(0))
    np.invert(keys[:negatives], out=keys[:negatives])
    keys[negatives:] |= _SIGN
    return keys


def shared_edges(columns: list[Keys], rows: int, most: int, least: int) -> Steps[list[Inputs]]:
    """For each column, the rising edges between at most `most` bins of `least` rows or more.

    All sites together have at most `rows` values in a column.
    """
    starts, shift = [np.zeros(1, np.uint32) for _ in columns], 32
    found: list[list[Integers]] = [[] for _ in columns]  # the coordinator's finished cells
    for digit in _DIGITS if columns else ():
        shift -= digit
        lows = [x[:, None] + (np.arange(2**digit, dtype=np.uint32) << shift) for x in starts]

        def refined(*totals: Integers, lows: Any = lows, is_last: bool = not shift) -> list[Any]:
            further = []
            for cells, low, counts in zip(found, lows, totals, strict=True):
                low, counts = low[counts > 0], counts[counts > 0]
                are_few = len(low) + sum(each.shape[1] for each in cells) <= 2 * most
                size = counts.sum() + sum(each[1].sum() for each in cells)
                is_open = (counts >= 2 * least) & (are_few | (2 * most * counts > size))
                is_open &= not is_last
                cells.append(np.array([low[~is_open], counts[~is_open]]))
                further.append(_edges(np.hstack(cells), most, least) if is_last else low[is_open])
            return further

        own = (_counts(keys, low, shift) for keys, low in zip(columns, lows, strict=True))
        starts = yield from summed(*own, bits=bits_for(rows), then=refined)
    return [np.where(keys & _SIGN, keys ^ _SIGN, ~keys).view(np.float32) for keys in starts]


def _counts(keys: Keys, lows: Keys, shift: int) -> Integers:
    """The keys in each of a line's cells, which lie side by side."""
    ends = np.searchsorted(keys, lows + np.uint32(2**shift - 1), "right")
    return np.diff(ends, prepend=np.searchsorted(keys, lows[:, :1]))


def _edges(cells: Integers, most: int, least: int) -> Keys:
    """The first key of each bin but the lowest. A large cell counts as only one bin's worth."""
    lows, counts = cells[:, cells[0].argsort()]
    firsts = np.arange(1, len(lows))
    if len(lows) > most:
        falling = np.sort(counts)[::-1][:most]
        sizes = (counts.sum() - falling.cumsum() + falling) / np.arange(most, 0, -1)
        size = sizes[np.argmax(falling <= sizes)]
        middles = (capped := np.minimum(counts, size)).cumsum() - capped / 2
        firsts = np.flatnonzero(np.diff(middles // size)) + 1
    kept, last, total = [], 0, int(counts.sum())
    for first, before in zip(firsts.tolist(), counts.cumsum()[firsts - 1].tolist(), strict=True):
        if last + least <= before <= total - least:
            kept.append(first)
            last = before
    return lows[kept].astype(np.uint32)  # type: ignore[no-any-return]
