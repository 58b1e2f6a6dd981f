"""Finding the rows' labels, and counting them by client."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from covey.data.columns import Columns, inputs_and_labels, opened
from covey.data.datasets import spread
from covey.data.lazy_data import PROBES, LazyData
from covey.errors import CoveyError, mistake

if TYPE_CHECKING:
    import pandas as pd

_MOST_CLASSES = 1000  # numbers with more distinct values are taken for measurements
_INTERVALS = 10
_MOST_COUNTS = 2**28


def labels_in(rows: Columns | LazyData) -> NDArray[Any]:
    """Each row's `y`. Rows that are lazy are read through."""
    if isinstance(rows, Columns):
        return one_a_row(_y_of(rows.nested()), len(rows), "label")
    first = labels_in(rows.example)  # so that any refusal comes before the long read
    return one_a_row(rows.column(_y_of), len(rows), "label") if len(rows) else first[:0]


def some_labels_in(rows: Columns | LazyData) -> NDArray[Any]:
    """The `y` of a few rows from all over, or of none if a row has no single label."""
    some = spread(len(rows), PROBES)
    try:
        return labels_in(rows.at(some)) if isinstance(rows, LazyData) else labels_in(rows)[some]
    except CoveyError:
        return np.empty(0)


def _y_of(data: Any) -> Any:
    if (pair := inputs_and_labels(data)) is None:
        advice = "Give rows as (x, y), or give the partitioner labels=."
        raise mistake("cannot tell which column holds the labels", advice)
    return pair[1]


def one_a_row(values: Any, rows: int, what: str) -> NDArray[Any]:
    values = opened(values)
    array = np.asarray(values, dtype=None if hasattr(values, "dtype") else object)
    if array.shape not in ((rows,), (rows, 1)):
        raise mistake(
            f"expected one {what} for each of {rows} rows, but got an array of shape {array.shape}",
            "For one-hot labels, give the partitioner labels=y.argmax(1)." * (what == "label"),
        )
    array = array.reshape(rows)
    is_missing = array != array
    if array.dtype.kind in "OT":
        is_missing |= np.equal(array.astype(object), np.array(None))
    if len(missing := np.flatnonzero(is_missing)):
        raise mistake(f"row {missing[0]} has no {what}", "Fill it in, or drop the row.")
    return np.array(array.tolist()) if array.dtype.kind in "OT" else array


def are_fractions(labels: NDArray[Any]) -> bool:
    return labels.dtype.kind == "f" and bool((labels != np.round(labels)).any())


def counted(labels: NDArray[Any], sizes: NDArray[Any], names: Sequence[str]) -> "pd.DataFrame":
    """A table of clients by labels. The clients' `labels` come one client after another."""
    import pandas as pd

    columns: Any
    columns, places = np.unique(labels, return_inverse=True)
    is_many = len(columns) > _MOST_CLASSES and labels.dtype.kind in "iuf"
    if is_many or (len(columns) > _INTERVALS and are_fractions(columns)):
        intervals: Any = pd.qcut(labels.astype(np.float64), _INTERVALS, duplicates="drop")
        columns, places = intervals.categories, intervals.codes
    if (cells := len(names) * len(columns)) > _MOST_COUNTS:
        raise mistake(
            f"{len(names):,} clients and {len(columns):,} labels make too large a table",
            "Group the labels, and give the partitioner those as labels=.",
        )
    starts = np.repeat(np.arange(len(names)) * len(columns), sizes)
    counts = np.bincount(starts + places, minlength=cells).reshape(len(names), len(columns))
    index = pd.Index(list(names), name="client")
    return pd.DataFrame(counts, index, pd.Index(columns, name="label"), copy=False)
