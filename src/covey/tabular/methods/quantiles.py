"""Exact quantiles from counts alone, by a radix search on the bits of the values."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.tabular.expressions import Numbers
from covey.tabular.methods.levels import Keys
from covey.tabular.selection import Selected
from covey.tabular.sums import Steps, bits_for, summed

_DIGIT = 11  # bits
_SIGN = 1 << 63


def quantiles(
    rows: Selected, name: str, count: int, shares: Sequence[float], least: int
) -> Steps[list[float | None]]:
    """A column's quantiles as NumPy defines them. It has `count` values over all sites.

    With `least` above 1, one is None unless so many rows lie on each side, up to the next.
    """
    places, last = dict[float, float](), -1.0
    for share in sorted(set(shares)):
        if least <= 1 or last + least <= share * (count - 1) <= count - least:
            places[share] = last = share * (count - 1)
    ranks = sorted({int(end(place)) for place in places.values() for end in (np.floor, np.ceil)})
    found = dict(zip(ranks, (yield from at_ranks(rows, name, count, ranks)), strict=True))

    def between(place: float) -> float:
        low, high = found[int(place)], found[int(np.ceil(place))]
        return low + (high - low) * (place % 1)

    return [between(places[share]) if share in places else None for share in shares]


def at_ranks(rows: Selected, name: str, count: int, ranks: list[int]) -> Steps[list[float]]:
    """Each exchange finds one more digit. A search ends once the digits left are all 0."""
    searches = [[0, rank] for rank in ranks]  # the digits so far, and the rank among such values
    found, left = dict[int, float](), 64
    while active := [i for i in range(len(ranks)) if i not in found]:
        prefixes, shift = sorted({searches[i][0] for i in active}), max(left - _DIGIT, 0)

        def chosen(counts: Any, active: Any = active, prefixes: Any = prefixes) -> list[list[int]]:
            told = []
            for prefix, rank in (searches[i] for i in active):
                all_rows, inexact = counts[prefixes.index(prefix)]
                digit = int(np.searchsorted(all_rows.cumsum(), rank, "right"))
                told.append([digit, rank - int(all_rows[:digit].sum()), int(inexact[digit] > 0)])
            return told

        own = _digits(rows.filled(name), prefixes, left, shift)
        told = yield from summed(own, bits=bits_for(count), then=chosen)
        for i, (digit, rank, goes_on) in zip(active, told, strict=True):
            searches[i] = [searches[i][0] << left - shift | digit, rank]
            if not (goes_on and shift):
                found[i] = _value(searches[i][0], shift)
        left = shift
    return [found[i] for i in range(len(ranks))]


def keys_of(values: Numbers) -> Keys:
    """Integers that are in the order of the values."""
    bits = (values + 0.0).view(np.uint64)
    return np.where(values < 0, ~bits, bits | np.uint64(_SIGN))


def values_of(keys: Keys) -> Numbers:
    return np.where(keys & np.uint64(_SIGN), keys ^ np.uint64(_SIGN), ~keys).view(np.float64)


def _digits(values: Numbers, prefixes: list[int], left: int, shift: int) -> Any:
    """Under each prefix, the rows with each next digit, and those of them with more digits."""
    bits, keys = (values + 0.0).view(np.uint64), keys_of(values)
    counts, above = np.zeros((len(prefixes), 2, 2**_DIGIT), np.int64), keys >> np.uint64(left)
    for each, prefix in zip(counts, prefixes, strict=True):
        at = np.flatnonzero(above == prefix)
        digits = (keys[at] >> np.uint64(shift)).astype(np.int64) % 2 ** (left - shift)
        each[0] = np.bincount(digits, minlength=2**_DIGIT)
        each[1] = np.bincount(digits[bits[at] % np.uint64(2**shift) > 0], minlength=2**_DIGIT)
    return counts


def _value(prefix: int, shift: int) -> float:
    key = prefix << shift
    bits = key ^ _SIGN if key & _SIGN else (~prefix << shift) % 2**64
    return float(np.uint64(bits).view(np.float64))
