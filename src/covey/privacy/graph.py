"""Who masks with whom, and how many must stay. Each party works this out for itself."""

import functools
import math
from dataclasses import dataclass

from covey.errors import CoveyError

MAX_MEMBERS, MAX_COMPLETE = 2**14, 2**11
_ALWAYS_COMPLETE = 64  # members, up to which a sparse graph saves little
_COLLUDING, _DROPPING = 0.1, 0.2  # the shares of the members that a sparse graph is made for
_RISK_TO_PRIVACY, _RISK_TO_FINISH = 2**-40, 2**-20


class Abort(CoveyError):
    """The protocol cannot go on safely. Nothing more is revealed."""


def too_few(threshold: int, count: int) -> str:
    return f"a secure sum needs {threshold} clients, and has {count}"


@dataclass(frozen=True)
class Graph:
    """`size` members on a ring, each with the `degree` nearest as its neighbours.

    `threshold` members must be in the sum. A member's secret is shared among its neighbours and
    itself, and `quorum` of those give it back. Both are majorities.
    """

    size: int
    threshold: int
    degree: int
    quorum: int

    def holders(self, position: int) -> list[int]:
        if self.degree == self.size - 1:
            return list(range(self.size))
        reach = self.degree // 2
        return [other % self.size for other in range(position - reach, position + reach + 1)]


@functools.lru_cache
def graph_of(size: int, least: int, complete: bool) -> Graph:
    """`least` is the threshold that the plan asks for."""
    threshold, limit = max(least, size // 2 + 1, 2), MAX_COMPLETE if complete else MAX_MEMBERS
    if size < threshold:
        raise Abort(too_few(threshold, size))
    if size > limit:
        raise Abort(f"this secure sum may have at most {limit:,} clients, and has {size:,}")
    if not complete and size > _ALWAYS_COMPLETE:
        for degree in range(2, size - 1, 2):
            if _is_safe(graph := Graph(size, threshold, degree, degree // 2 + 1)):
                return graph
    return Graph(size, threshold, size - 1, threshold)


def _is_safe(graph: Graph) -> bool:
    """Bell et al. 2020, for a ring in random order."""
    size, degree = graph.size, graph.degree
    colluding, dropping = math.ceil(_COLLUDING * size), math.ceil(_DROPPING * size)

    def anyone_has(at_least: int, among: int, marked: int) -> float:
        """A bound on the chance that so many of some member's `among` neighbours are marked."""
        counts = range(at_least, min(among, marked) + 1)
        ways = sum(math.comb(marked, n) * math.comb(size - 1 - marked, among - n) for n in counts)
        return size * ways / math.comb(size - 1, among)

    parted = anyone_has(degree // 2, degree // 2, size - graph.threshold + colluding)
    exposed = anyone_has(graph.quorum, degree, colluding)
    lost = anyone_has(degree - graph.quorum + 1, degree, dropping)
    return parted + exposed < _RISK_TO_PRIVACY and lost < _RISK_TO_FINISH
