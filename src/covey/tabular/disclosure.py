"""Which cells of a table of counts to suppress, so that no small count follows by subtraction.

A table is compared with an earlier one by their *joint* counts: `joint[i, j]` rows are in cell `i`
of the new table and in cell `j` of the old, and index 0 stands for the rows outside a table. Take
the cells as the nodes of a graph, and those counts as its edges. Adding up some cells of one table
and subtracting some of the other leaves the rows on the edges of a cut. So a small count follows
exactly if the graph has a cut that is small, but not empty.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]
Flags = NDArray[np.bool]
Cut = tuple[Flags, Flags]  # which of the new cells and of the old ones are on one side


def is_small(counts: Any, least: int) -> Any:
    return (counts > 0) & (counts < least)


def suppressed(counts: Counts, joints: Sequence[Counts], least: int, common: int) -> Flags:
    """Which cells to hide: the small ones, and enough others that they cannot be worked out.

    The hidden cells' total follows from the table's, so they count as one cell. They must be at
    least two, and have so many rows that any one of them could have `least`. A reader knows that
    the first `common` cells have `least` rows each, and that any other hidden one has a row.
    """
    hidden: Flags = is_small(counts, least)
    known = np.where(np.arange(len(counts)) < common, counts.clip(1, least), 1)

    def is_too_little() -> bool:
        spare = (counts - known)[hidden].sum()
        return bool(hidden.any() and (hidden.sum() < 2 or spare < least - 1))

    while (shown := np.flatnonzero(~hidden & (counts > 0))).size:
        sides: list[Flags] | None = [] if is_too_little() else None
        for joint in joints if sides is None else ():
            if cuts := small_cuts(lumped(joint, hidden), least):
                sides = [new[places_of(hidden)[1:]][shown] for new, _ in cuts]
                break
        if sides is None:
            return hidden
        fewer = [min(filter(np.any, (side, ~side)), key=np.sum) for side in sides]
        hidden[shown[np.any(fewer, 0)] if fewer else shown[counts[shown].argmin()]] = True
    return hidden | is_too_little()


def places_of(hidden: Flags) -> NDArray[np.int64]:
    """Where each index of a table goes, once its hidden cells are joined into a last one."""
    return np.concatenate([[0], np.where(hidden, (~hidden).sum() + 1, (~hidden).cumsum())])


def lumped(joint: Counts, hidden: Flags) -> Counts:
    """`joint` with the new table's hidden cells as one."""
    if not hidden.any():
        return joint
    return np.vstack([joint[0], joint[1:][~hidden], joint[1:][hidden].sum(0)])


def is_same(joint: Counts) -> bool:
    """Whether both tables have the same cells of the same rows, in any order."""
    filled = joint[1:, 1:] > 0
    is_matched = filled.sum(0).max(initial=0) <= 1 and filled.sum(1).max(initial=0) <= 1
    return bool(is_matched and not joint[0, 1:].any() and not joint[1:, 0].any())


def small_cuts(joint: Counts, least: int) -> list[Cut]:
    """Some cuts of fewer than `least` rows but more than none, if there are any such.

    Nodes that no small cut can part are merged, as in Nagamochi and Ibaraki (1992), until some
    node's own edges are such a cut.
    """
    if not is_small(joint.ravel()[1:], least).any():
        return []
    first_old = len(joint)  # the old cell j is the node first_old + j, and 0 is outside of both
    group = np.arange(first_old + joint.shape[1])
    group[first_old] = 0
    edges = [(i, first_old + j, joint[i, j]) for i, j in np.argwhere(joint).tolist()]
    while True:
        graph: dict[int, Counter[int]] = defaultdict(Counter)
        for a, b, rows in edges:
            if (a := int(group[a])) != (b := int(group[b])):
                graph[a][b] += rows
                graph[b][a] += rows
        light = [group == node for node, near in graph.items() if near.total() < least]
        if light or not graph:
            return [(side[:first_old], side[first_old:]) for side in light]
        for a, b in _inseparable(graph, least):
            group[group == group[a]] = group[b]


def _inseparable(graph: dict[int, Counter[int]], least: int) -> list[tuple[int, int]]:
    """Pairs that only `least` rows or more can part, found by a maximum adjacency search."""
    pairs, attached, queue = [], dict.fromkeys(graph, 0), [(0, node) for node in sorted(graph)]
    while queue:
        if attached.pop(node := heapq.heappop(queue)[1], None) is None:
            continue
        for other, rows in graph[node].items():
            if other in attached:
                attached[other] += rows
                heapq.heappush(queue, (-attached[other], other))
                pairs += [(node, other)] * bool(attached[other] >= least)
    return pairs
