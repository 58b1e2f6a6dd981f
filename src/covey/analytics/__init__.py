"""Statistics of all the clients' rows together.

Give them to `algorithm` to run them as a job, or call them in a `@cv.federated` function, where
they use plain sums. An array with several columns gives a result for each. NaN stands for a missing
value, and an undefined result is NaN, which the history has as `None`.
"""

from covey.analytics.counts import category_counts, histogram
from covey.analytics.curves import auc, kaplan_meier
from covey.analytics.pools import algorithm
from covey.analytics.ranks import extremes, quantiles
from covey.analytics.sketches import decode, distinct, encode, frequent_strings
from covey.analytics.spread import correlations, count, moments

__all__ = [
    "algorithm",
    "auc",
    "category_counts",
    "correlations",
    "count",
    "decode",
    "distinct",
    "encode",
    "extremes",
    "frequent_strings",
    "histogram",
    "kaplan_meier",
    "moments",
    "quantiles",
]
