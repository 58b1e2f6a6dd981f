"""Growing one tree, a level in each exchange, from histograms that the coordinator keeps."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.tabular import spec
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers
from covey.tabular.sums import Integers, Request, Steps
from covey.tabular.trees import kernels
from covey.tabular.trees.ensemble import BEYOND, Inputs, Trees

_LEAST_GAIN = 1e-6  # as in XGBoost


@dataclass(frozen=True)
class Binned:
    """A party's rows as `bins`, and what all parties agree on for every tree.

    `lows` has the least value of each of a feature's bins, and then NaN for its missing values. The
    features from `numbers` on are categories. All sites have `count` rows to sample. `scales` and
    `shift` are as in `kernels`. A leaf has `least` rows, and a split gains more than `gamma`.
    """

    bins: NDArray[np.uint8]
    lows: list[Inputs]
    numbers: int
    count: int
    scales: Numbers
    shift: int
    model: spec.ModelEntry
    rate: float
    gamma: float
    least: int


class Tree:
    """One party's view of a tree that may split on `features`, for rows with these `words`.

    Only the coordinator has the `gains`, which are added up by feature.
    """

    def __init__(self, rows: Binned, words: Integers, features: NDArray[np.uint32]) -> None:
        self._rows, self._words, self._features = rows, words, features
        self._offsets = np.cumsum([0, *(len(rows.lows[i]) for i in features.tolist())])
        self._nodes, self.gains = np.zeros(len(words), np.uint16), np.zeros(len(rows.lows))
        self._above: tuple[Any, ...] = ()  # the last level's histograms, splits and smaller sides

    def grow(self, margins: Numbers) -> Steps[Trees]:
        """Returns the tree, and adds its leaves to the rows' `margins`."""
        first, levels, slots = 0, list[Trees](), np.zeros(1, np.int16)
        routes: tuple[Any, ...] = ()
        for _ in range(self._rows.model.max_depth):
            request = Request(self._histograms(routes, slots), 64, None, self._split)
            ((chosen, sides, leaves, smaller),) = yield [request]
            splits, after = np.flatnonzero(chosen >= 0), first + len(chosen)
            goes_left = np.unpackbits(sides).reshape(len(splits), 256).view(bool)
            features, lefts = self._features[chosen[splits]], after + 2 * np.arange(len(splits))
            levels.append(self._level(leaves[: len(chosen)], splits, features, lefts, goes_left))
            tested = np.zeros(1 + len(chosen), np.uint32)
            children = np.zeros((1 + len(chosen), 256), np.uint16)
            tested[1 + splits], children[1 + splits] = features, lefts[:, None] + ~goes_left
            routes, first = (first, tested, children), after
            slots = np.full(after + 2 * len(splits), -1, np.int16)
            slots[lefts + smaller] = np.arange(len(splits))
            if not len(splits):
                break
        none = splits[:0]
        levels.append(self._level(leaves[len(chosen) :], none, none, none, goes_left[:0]))
        tree = {name: np.concatenate([level[name] for level in levels]) for name in levels[0]}

        def finish(*ends: int) -> None:
            kernels.descend(self._rows.bins, self._nodes, *routes, *ends)
            kernels.add_leaves(self._nodes, tree["value"], margins, *ends)

        kernels.in_threads(finish, len(margins), 4)
        return tree

    def _histograms(self, routes: tuple[Any, ...], slots: NDArray[np.int16]) -> Integers:
        """Move the rows down, and add up those of the smaller child of each split."""
        bins, shape = self._rows.bins, (slots.max() + 1, 2 * self._offsets[-1])
        about = self._words, slots, self._features, self._offsets

        def add(*ends: int) -> Integers:
            if routes:
                kernels.descend(bins, self._nodes, *routes, *ends)
            kernels.add_rows(bins, self._nodes, *about, sums := np.zeros(shape, np.int64), *ends)
            return sums

        total, *others = kernels.in_threads(add, len(bins), len(self._features))
        for each in others:
            total += each
        return total.ravel()

    def _split(self, summed: Integers, _: Any) -> list[NDArray[Any]]:
        """At the coordinator: each node's feature or -1, which bins each split sends left, the
        values as leaves of the nodes and then of their children, and each split's smaller side.
        """
        rows, offsets = self._rows, self._offsets
        histograms = summed = summed.reshape(-1, 2 * offsets[-1])
        if self._above:
            histograms = np.empty((2 * len(summed), summed.shape[1]), np.int64)
            kernels.find_siblings(summed, *self._above, histograms)
        else:
            self._totals = summed[:, : 2 * offsets[1]].reshape(1, -1, 2).sum(1)
            # A sample that lacks only a few rows would tell of those, so its tree stays empty.
            self._totals *= not is_small(
                rows.count - self._totals[0, 1] % 2**rows.shift, rows.least
            )
        size, totals = len(histograms), self._totals
        chosen, gains = np.full(size, -1, np.int16), np.full(size, max(rows.gamma, _LEAST_GAIN))
        lefts, goes_left = np.zeros((size, 2), np.int64), np.zeros((size, 256), bool)
        limits = float(rows.model.reg_lambda), float(rows.model.min_child_weight), rows.least
        about = offsets, self._features >= rows.numbers, rows.scales, rows.shift, *limits
        kernels.find_splits(histograms, totals, *about, chosen, gains, lefts, goes_left)
        splits = np.flatnonzero(chosen >= 0)
        np.add.at(self.gains, self._features[chosen[splits]], gains[splits])
        self._totals = np.concatenate([lefts, totals - lefts], 1)[splits].reshape(-1, 2)
        smaller = (self._totals[:, 1] % 2**rows.shift).reshape(-1, 2).argmin(1)
        self._above, leaves = (histograms, splits, smaller), np.concatenate([totals, self._totals])
        return [chosen, np.packbits(goes_left[splits]), self._leaves(leaves), smaller]

    def _leaves(self, words: Integers) -> NDArray[np.float32]:
        rows = self._rows
        hessians, counts = np.divmod(words[:, 1], 2**rows.shift)
        weights = np.maximum(hessians, 1) / rows.scales[1] + rows.model.reg_lambda
        values = -rows.rate * words[:, 0] / rows.scales[0] / weights
        return np.asarray(values * (counts >= rows.least), np.float32)

    def _level(self, values: Any, splits: Any, features: Any, lefts: Any, goes_left: Any) -> Trees:
        """A level's nodes as a model has them, in which a split keeps no value of its own."""
        size, rows = len(values), self._rows
        level = {"feature": np.full(size, -1, np.int16), "value": values.astype(np.float32)}
        level |= {"left": np.zeros(size, np.uint16), "missing_left": np.zeros(size, bool)}
        level["feature"][splits], level["left"][splits] = features, lefts
        level["missing_left"][splits] = goes_left[:, -1]
        ends = goes_left.argmin(1).tolist()  # the first bin that goes right
        for node, feature, end in zip(splits.tolist(), features.tolist(), ends, strict=True):
            threshold = rows.lows[feature][end] if end < len(rows.lows[feature]) - 1 else BEYOND
            level["value"][node] = threshold if feature < rows.numbers else 0
        return level | {"categories": np.packbits(goes_left[features >= rows.numbers], 1)}
