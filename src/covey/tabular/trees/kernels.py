"""The loops of boosting that Numba compiles. Importing it is slow, so only trees do.

Gradients are integers, so that their sums do not depend on the order of the rows or on their sites.
A row has two words: its gradient, and its Hessian above `shift` bits that count the row itself.
No loop checks its bounds.
"""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numba
import numpy as np

T = TypeVar("T")
_BLOCK = 4096  # rows
_MOST_LOSS = 2.0**14  # of a row with classes, so that the total fits
_CELLS_A_THREAD = 2**20  # below which starting it takes longer than its work


def _compiled(function: Any) -> Any:
    try:
        return numba.njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # no folder for the cache can be written, as in a site's sandbox
        return numba.njit(function, nogil=True, error_model="numpy")


def in_threads(work: Callable[[int, int], T], rows: int, columns: int) -> list[T]:
    """Call `work` with the start and the end of each thread's rows."""
    count = min(numba.config.NUMBA_NUM_THREADS, 1 + rows * columns // _CELLS_A_THREAD)  # type: ignore[attr-defined]
    if count == 1:
        return [work(0, rows)]
    first, *others = itertools.pairwise(rows * i // count for i in range(count + 1))
    with ThreadPoolExecutor(count - 1) as threads:
        futures = [threads.submit(work, *ends) for ends in others]
        return [work(*first), *(future.result() for future in futures)]


@_compiled
def find_bins(values: Any, edges: Any, missing: int, bins: Any, start: int, stop: int) -> None:
    """How many of the 255 rising `edges` each value reaches, by a search with no branches."""
    for row in range(start, stop):
        value, found = values[row], 0
        for step in (128, 64, 32, 16, 8, 4, 2, 1):
            found += step * (edges[np.uint64(found + step - 1)] <= value)
        bins[row] = found if value == value else missing


@_compiled
def descend(
    bins: Any, nodes: Any, first: int, features: Any, children: Any, start: int, stop: int
) -> None:
    """Move rows down a level, whose nodes begin at `first`.

    `features` and `children` have a line for each of those, after one for all earlier nodes.
    `children` has the next node by a row's bin, or 0 at a leaf.
    """
    for row in range(np.uint64(start), np.uint64(stop)):
        line = np.uint64(max(int(nodes[row]) - first + 1, 0))
        nodes[row] = max(children[line, bins[row, features[line]]], nodes[row])


@_compiled
def add_rows(
    bins: Any,
    nodes: Any,
    words: Any,
    slots: Any,
    features: Any,
    offsets: Any,
    histograms: Any,
    start: int,
    stop: int,
) -> None:
    """Add each row's words to the histogram in its node's slot, unless that is -1."""
    chosen = np.empty(_BLOCK, np.uint64)
    for block in range(start, stop, _BLOCK):
        count = np.uint64(0)
        for row in range(np.uint64(block), np.uint64(min(block + _BLOCK, stop))):
            chosen[count] = row
            count += np.uint64((slots[nodes[row]] >= 0) & (words[row, 1] != 0))
        for i in range(count):
            row = chosen[i]
            gradient, weight, own = words[row, 0], words[row, 1], bins[row]
            histogram = histograms[np.uint64(slots[nodes[row]])]
            for j in range(np.uint64(len(features))):
                cell = np.uint64(2) * (np.uint64(offsets[j]) + own[features[j]])
                first, second = histogram[cell], histogram[cell + np.uint64(1)]
                histogram[cell], histogram[cell + np.uint64(1)] = first + gradient, second + weight


@_compiled
def add_leaves(nodes: Any, values: Any, margins: Any, start: int, stop: int) -> None:
    for row in range(np.uint64(start), np.uint64(stop)):
        margins[row] += values[nodes[row]]


@_compiled
def _weight(hessian: float, shift: int) -> int:
    return (max(int(hessian + 0.5), 1) << shift) + 1


@_compiled
def find_gradients(
    margins: Any,
    labels: Any,
    is_validation: Any,
    draws: Any,
    sampling: Any,
    classes: int,
    weight: float,
    scales: Any,
    shift: int,
    words: Any,
    start: int,
    stop: int,
) -> tuple[int, int]:
    """Fill in each output's `words`, and return the losses of the training and validation rows.

    A row is in the sample if its draw times `sampling[0]` is at most `sampling[1]`. `weight` is
    that of class 1. `scales` turn a gradient, a Hessian and a loss into integers.
    """
    outputs, training, validation = np.uint64(len(margins)), 0, 0
    odds, of_slope, of_bend, of_loss = np.empty(outputs), scales[0], scales[1], scales[2]
    for row in range(np.uint64(start), np.uint64(stop)):
        y, z, factor = labels[row], margins[0, row], 1.0
        is_used = (not is_validation[row]) & (draws[row] * sampling[0] <= sampling[1])
        if classes > 2:
            total = 0.0
            for k in range(outputs):
                z = max(z, margins[k, row])
            for k in range(outputs):
                odds[k] = np.exp(margins[k, row] - z)
                total += odds[k]
            loss = min(np.log(total) + z - margins[int(y), row], _MOST_LOSS)
            for k in range(outputs):
                p = odds[k] / total
                words[k, row, 0] = int((p - (y == k)) * of_slope)
                words[k, row, 1] = _weight(2 * p * (1 - p) * of_bend, shift) * is_used
        else:
            loss, slope, bend = (z - y) ** 2 / 2, z - y, 1.0
            if classes:
                small, factor = np.exp(-abs(z)), 1 + y * (weight - 1)
                loss = min(np.log(1 + small) + max(z * (1 - 2 * y), 0.0), _MOST_LOSS)
                p = max(small, 1.0 * (z > 0)) / (1 + small)
                slope, bend = p - y, p - p * p
            words[0, row, 0] = int(factor * slope * of_slope)
            words[0, row, 1] = _weight(factor * bend * of_bend, shift) * is_used
        part = int(factor * loss * of_loss + 0.5)
        validation += part * is_validation[row]
        training += part * (not is_validation[row])
    return training, validation


@_compiled
def find_siblings(smaller: Any, parents: Any, splits: Any, sides: Any, level: Any) -> None:
    """Fill in a level's histograms, from each split's own and that of its `smaller` child."""
    for i in range(len(splits)):
        own, parent = smaller[i], parents[splits[i]]
        first, second = level[2 * i + sides[i]], level[2 * i + 1 - sides[i]]
        for cell in range(np.uint64(len(own))):
            first[cell], second[cell] = own[cell], parent[cell] - own[cell]


@_compiled
def find_splits(
    histograms: Any,
    totals: Any,
    offsets: Any,
    is_category: Any,
    scales: Any,
    shift: int,
    l2: float,
    min_weight: float,
    least: int,
    features: Any,
    gains: Any,
    lefts: Any,
    goes_left: Any,
) -> None:
    """For each node, the split with the greatest gain above `gains`, if any has one.

    It fills in the split's feature, its gain, the words of its left side, and which bins go left.
    A feature's last bin has its missing values. Each side has `least` rows. Fewer rows than that,
    of a category or with no value, never choose a side by their own gradients.
    """
    order, keys, mask = np.empty(256, np.uint32), np.empty(256), (1 << shift) - 1
    unit, per_hessian = 1 / scales[0], 1 / scales[1]
    for node in range(len(histograms)):
        cells, all_g, all_w = histograms[node].reshape(-1, 2), totals[node, 0], totals[node, 1]
        whole = (all_g * unit) ** 2 / ((all_w >> shift) * per_hessian + l2)
        best = whole + gains[node]
        for feature in range(len(is_category) * ((all_w & mask) >= 2 * least)):
            first, last = offsets[feature], offsets[feature + 1] - 1
            rest_g, rest_w, size = cells[last, 0], cells[last, 1], 0
            for cell in range(np.uint32(first), np.uint32(first if is_category[feature] else last)):
                order[np.uint32(size)], size = cell, size + (cells[cell, 1] != 0)
            for cell in range(first, last if is_category[feature] else first):
                g, w = cells[cell, 0], cells[cell, 1]
                if w & mask < least:
                    rest_g, rest_w = rest_g + g, rest_w + w
                else:  # by insertion, in the order of the value that its own leaf would have
                    key, i = g * unit / ((w >> shift) * per_hessian + l2), size
                    while i and keys[i - 1] > key:
                        order[i], keys[i], i = order[i - 1], keys[i - 1], i - 1
                    order[i], keys[i], size = cell, key, size + 1
            is_free, known = rest_w & mask >= least, (all_w - rest_w) & mask
            found, rest_left, sum_g, sum_w = -1, False, 0, 0
            for i in range(max(size - (not is_free), 0)):
                sum_g, sum_w = sum_g + cells[order[i], 0], sum_w + cells[order[i], 1]
                for choice in range(1 + is_free):
                    side = choice == 1 if is_free else 2 * (sum_w & mask) > known
                    g, w = sum_g + side * rest_g, sum_w + side * rest_w
                    left = (w >> shift) * per_hessian
                    right = ((all_w - w) >> shift) * per_hessian
                    if min(left, right) < min_weight or min(w & mask, (all_w - w) & mask) < least:
                        continue
                    a, b, left, right = g * unit, (all_g - g) * unit, left + l2, right + l2
                    above, below = a * a * right + b * b * left, left * right
                    if above > best * below * (1 + 1e-14):  # so that the first of equals stays
                        best, found, rest_left = above / below, i, side
                        lefts[node, 0], lefts[node, 1] = g, w
            if found < 0:
                continue
            features[node], gains[node] = feature, best - whole
            for cell in range(256):
                goes_left[node, cell] = rest_left
            if is_category[feature]:
                for i in range(size):
                    goes_left[node, order[i] - first] = i <= found
            else:  # halfway across the bins that are empty in this node
                end = (
                    (int(order[found]) + int(order[found + 1]) + 1) // 2
                    if found + 1 < size
                    else last
                )
                for cell in range(first, last):
                    goes_left[node, cell - first] = cell < end


@_compiled
def add_trees(
    x: Any,
    starts: Any,
    feature: Any,
    value: Any,
    left: Any,
    missing_left: Any,
    lines: Any,
    categories: Any,
    margins: Any,
) -> None:
    """Add each tree's leaf to its output's margin. `lines` has a node's `categories`, or -1."""
    for tree in range(len(starts) - 1):
        root, output = starts[tree], tree % len(margins)
        for row in range(len(x)):
            node = root
            while feature[node] >= 0:
                cell = x[row, feature[node]]
                if cell != cell:
                    is_left = missing_left[node]
                elif lines[node] >= 0:
                    is_left = categories[lines[node], int(cell)]
                else:
                    is_left = cell < value[node]
                node = root + left[node] + (not is_left)
            margins[output, row] += value[node]
