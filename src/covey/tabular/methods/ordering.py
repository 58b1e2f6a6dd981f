"""Counting rows in the order of a column's values, as rank tests and survival curves need.

The coordinator splits the bins that have several different values, and the sites count again, until
each value has a bin of its own or the exchanges run out. A bin is known to have one value if a hash
of its rows' values has no variance.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from covey.numerics import mixed
from covey.tabular.expressions import Numbers
from covey.tabular.methods.levels import Keys
from covey.tabular.methods.quantiles import keys_of, values_of
from covey.tabular.sums import BITS, Integers, Steps, summed

T = TypeVar("T")

MAX_EXCHANGES = 8
_FIRST_BINS, _MOST_PIECES, _HASH_BITS = 512, 256, 24
_SHIFTS = np.array([0, 22, 44], np.uint64)[:, None]  # of a key's limbs
_ENDS = keys_of(np.array([-np.inf, np.inf]))


class Histogram:
    """Rows' `values` by their `cells`, of which there are `size`.

    Only the coordinator has the rest, for the bins that are not empty: the `lows` and `highs` of
    their keys, their `counts` by cell, and whether each `is_tied` at a single value.
    """

    def __init__(self, values: Numbers, cells: NDArray[Any], size: int) -> None:
        self._keys, self._cells, self._size = keys_of(values), cells, size
        self.lows, self.highs = np.zeros((2, 0), np.uint64)
        self.counts, self.is_tied = np.zeros((0, size), np.int64), np.zeros(0, bool)

    def search(
        self,
        bins: int,
        then: Callable[[], T],
        points: Numbers | None = None,
        matters: Callable[[Integers], Any] = lambda counts: True,
    ) -> Steps[T]:
        """Split up to about `bins` in each exchange, and return what the coordinator's `then` does.

        Each of `points` has a bin of its own. Only bins whose counts `matters` passes are split.
        """
        marks = keys_of(np.zeros(0) if points is None else points)
        lows = _pieces(_ENDS[:1], _ENDS[1:], np.array([_FIRST_BINS]))[0]
        lows = np.union1d(lows, np.concatenate([marks, marks + np.uint64(1)]))
        highs = np.append(lows[1:] - np.uint64(1), _ENDS[1])
        for left in reversed(range(MAX_EXCHANGES)):

            def told(*totals: Integers, edges: Any = (lows, highs), left: int = left) -> Any:
                self._add(*edges, *totals)
                is_open = ~self.is_tied & matters(self.counts)
                return self._split(is_open, bins) if left and is_open.any() else [then()]

            match (yield from summed(*self._counted(lows, highs), then=told)):
                case [found]:
                    break
                case lows, highs:
                    pass
        return found  # type: ignore[no-any-return]

    def places(self, points: Numbers, inclusive: bool) -> Integers:
        """How many bins lie below each of the search's `points`, or also at it."""
        return np.searchsorted(self.lows, keys_of(points), "right" if inclusive else "left")

    def values(self, lows: Keys, highs: Keys) -> Steps[Numbers]:
        """The value in each of these bins. Of a bin with several, it is only some value inside."""
        places, is_inside = self._placed(lows, highs)
        own = np.zeros((4, len(lows)), np.int64)
        limbs = (self._keys[is_inside] - lows[places]) >> _SHIFTS & np.uint64(2**22 - 1)
        for total, limb in zip(own, [1, *limbs.astype(np.int64)], strict=True):
            np.add.at(total, places, limb)
        (totals,) = yield from summed(own)
        offsets = ((totals[1:] // totals[0]).astype(np.uint64) << _SHIFTS).sum(0, np.uint64)
        return values_of(np.minimum(lows + offsets, highs))

    def _placed(self, lows: Keys, highs: Keys) -> tuple[Integers, NDArray[np.bool]]:
        """The bin of each row that is in one of these, and which rows are."""
        places = np.searchsorted(highs, self._keys)
        is_inside = np.append(lows, _ENDS[1] + np.uint64(1))[places] <= self._keys
        return places[is_inside], is_inside

    def _counted(self, lows: Keys, highs: Keys) -> tuple[Integers, Integers]:
        places, is_inside = self._placed(lows, highs)
        cells = places * self._size + self._cells[is_inside]
        hashes = (mixed(self._keys[is_inside]) >> np.uint64(64 - _HASH_BITS)).astype(np.int64)
        powers = np.zeros((2, len(lows)), np.int64)
        np.add.at(powers[0], places, hashes)
        np.add.at(powers[1], places, hashes**2)  # which may wrap around, as the secure sum does
        return np.bincount(cells, minlength=len(lows) * self._size).reshape(-1, self._size), powers

    def _add(self, lows: Keys, highs: Keys, counts: Integers, powers: Integers) -> None:
        rows = counts.sum(1)
        is_tied = (rows * powers[1] - powers[0] ** 2) % 2**BITS == 0
        new = (each[rows > 0] for each in (lows, highs, counts, is_tied))
        joined = [np.concatenate(pair) for pair in zip(self._fields, new, strict=True)]
        self._keep(joined, np.argsort(joined[0]))

    def _split(self, is_open: NDArray[np.bool], bins: int) -> list[Keys]:
        """Take out the fullest open bins, and return their pieces."""
        rows = self.counts.sum(1) * is_open
        chosen = np.sort(np.argsort(-rows, kind="stable")[: min(is_open.sum(), bins // 4)])
        pieces = np.clip(
            rows[chosen] * bins // rows[chosen].sum(), 4, _MOST_PIECES + 4 * rows[chosen]
        )
        found = _pieces(self.lows[chosen], self.highs[chosen], pieces)
        self._keep(self._fields, np.setdiff1d(np.arange(len(rows)), chosen))
        return found

    @property
    def _fields(self) -> list[Any]:
        return [self.lows, self.highs, self.counts, self.is_tied]

    def _keep(self, fields: list[Any], places: Integers) -> None:
        self.lows, self.highs, self.counts, self.is_tied = (each[places] for each in fields)


def _pieces(lows: Keys, highs: Keys, counts: Integers) -> list[Keys]:
    """The edges of up to `counts` equal pieces of each bin."""
    widths = ((highs - lows) // counts.astype(np.uint64) + np.uint64(1)).repeat(counts)
    numbers = np.arange(counts.sum()) - (counts.cumsum() - counts).repeat(counts)
    starts, ends = lows.repeat(counts) + numbers.astype(np.uint64) * widths, highs.repeat(counts)
    is_inside = starts <= ends
    return [starts[is_inside], np.minimum(starts + (widths - np.uint64(1)), ends)[is_inside]]
