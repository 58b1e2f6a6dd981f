"""A table's pooled statistics, as `covey stats --json` prints them.

None stands for a number that is undefined or suppressed.
"""

import msgspec


class Histogram(msgspec.Struct):
    edges: list[float]
    counts: list[int | None]
    below: int | None
    above: int | None
    hidden: int


class _Counted(msgspec.Struct, tag_field="kind", omit_defaults=True):
    """A column's counts. `count` is of rows with a value, and `hidden` of suppressed ones."""

    count: int | None
    missing: int | None
    hidden: int


class Numbers(_Counted, tag="number"):
    mean: float | None
    variance: float | None
    std: float | None
    min: float | None = None
    max: float | None = None
    quantiles: dict[str, float | None] = {}
    histogram: Histogram | None = None


class Categories(_Counted, tag="category"):
    """The rows in each category. `other` counts those in categories that are not listed."""

    categories: dict[str, int | None]
    other: int | None


class Texts(_Counted, tag="text"):
    distinct: int | None = None


class Survival(msgspec.Struct):
    """A survival curve. `events` and `censored` count from the previous time up to each.

    `hidden` is the number of times at which the curve is suppressed.
    """

    times: list[float]
    survival: list[float | None]
    error: list[float | None]
    at_risk: list[float | None]
    events: list[float | None]
    censored: list[float | None]
    hidden: int


class Summary(msgspec.Struct, omit_defaults=True):
    """A table's statistics. For training, `rows` counts only those labelled and not held out."""

    clients: int
    rows: int
    columns: dict[str, Numbers | Categories | Texts]
    held_out: int | None = 0
    unlabelled: int | None = 0
    left_out: dict[str, list[str]] = {}
    correlations: dict[str, dict[str, float | None]] = {}
    survival: Survival | None = None
    epsilon: float | None = None
    privacy: str = ""  # says so if the noise came from a seed
