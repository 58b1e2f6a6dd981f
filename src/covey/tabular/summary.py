"""A table's pooled statistics, as `covey stats --json` prints them. None is undefined."""

import msgspec


class Histogram(msgspec.Struct):
    edges: list[float]
    counts: list[int]
    below: int
    above: int
    hidden: int


class _Counted(msgspec.Struct, tag_field="kind", omit_defaults=True):
    """A column's counts. `count` is of rows with a value, less those `hidden` in small cells."""

    count: int
    missing: int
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

    categories: dict[str, int]
    other: int


class Texts(_Counted, tag="text"):
    distinct: int | None = None


class Survival(msgspec.Struct):
    """A survival curve. `events` and `censored` count from the previous time up to each."""

    times: list[float]
    survival: list[float]
    error: list[float]
    at_risk: list[float]
    events: list[float]
    censored: list[float]
    hidden: int


class Summary(msgspec.Struct, omit_defaults=True):
    """A survey's results. For training, `rows` counts only those labelled and not held out."""

    clients: int
    rows: int
    columns: dict[str, Numbers | Categories | Texts]
    held_out: int = 0
    unlabelled: int = 0
    left_out: dict[str, list[str]] = {}
    correlations: dict[str, dict[str, float | None]] = {}
    survival: Survival | None = None
    epsilon: float | None = None
    privacy: str = ""  # says so if the noise came from a seed
