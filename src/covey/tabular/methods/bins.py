"""A histogram's bins, for statistics with noise or without."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from covey.tabular.expressions import Numbers
from covey.tabular.summary import Histogram


def edges(low: float, high: float, count: int) -> Numbers:
    high = high if high > low else low + max(abs(low), 1)
    return np.append(low + np.arange(count) * ((high - low) / count), high)


def cells(values: Numbers, edges: Numbers) -> NDArray[np.int64]:
    """Each value's cell: below, a bin, above or missing. Only the last bin has its upper edge."""
    return np.asarray(
        np.searchsorted(edges, values, "right") - (values == edges[-1]) + np.isnan(values)
    )


def histogram(edges: Numbers, counts: Sequence[int | None], hidden: int) -> Histogram:
    below, *inside, above = counts
    return Histogram(edges.tolist(), inside, below, above, hidden)
