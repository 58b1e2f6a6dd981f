"""What a study's statistical methods give the analyst, as it is stored in a run's history.

None stands for a number that is suppressed or undefined.
"""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from covey.tabular.formulas.terms import Formula

OTHER = "(other)"  # the level of rows whose own is not listed, or too rare to name
Range = tuple[float, float]
Count = Annotated[int, Meta(ge=0)] | None


class Flow(Struct):
    """From `all` rows to those `analysed`, at `sites` that have any.

    A row that is left out counts once: under the first filter that it fails, or else under the
    first column that it lacks.
    """

    sites: int
    analysed: int
    all: Count = None
    filtered: dict[str, Count] = {}
    missing: dict[str, Count] = {}
    least: int = 0  # the `min_cell` in force


class Test(Struct):
    """`bounds` has the least and the greatest that the exact p-value can be, if it is not this."""

    name: str
    statistic: float | None
    pvalue: float
    df: int | float | None = None
    bounds: Range | None = None


class Fit(Struct):
    """A regression. `formula` has its levels and knots, and `event` says what a row of 1 is."""

    flow: Flow
    formula: Formula
    params: list[float]
    errors: list[float]
    covariance: list[list[float]] | None
    measures: dict[str, float]
    event: str = ""
    events: Count = None


class SiteFits(Struct):
    """Each site's own fit, with its estimates and errors by name, or why it has none."""

    flow: Flow
    formula: Formula
    event: str
    rows: dict[str, int]
    estimates: dict[str, dict[str, Range]]
    left_out: dict[str, str]


class Described(Struct):
    """A column in one group. Its `levels` are counts, or with weights their shares."""

    missing: Count = None
    count: Count = None
    mean: float | None = None
    variance: float | None = None
    quartiles: list[float | None] = []
    levels: dict[str, int | float | None] | None = None


class Description(Struct):
    """`groups` has their sizes. Each column is described over all rows, and then in each group."""

    flow: Flow
    groups: dict[str, int]
    columns: dict[str, list[Described]]
    rank_tests: dict[str, Test] = {}
    weighted: dict[str, list[Described]] = {}
    effective: list[float] = []


class Point(Struct, array_like=True):
    """`at_risk` counts the rows with this time or a later one, and `events` those up to it."""

    time: float
    at_risk: Count
    events: Count
    survival: float | None
    error: float | None


class Curve(Struct):
    """A group's curve, which may be too high by `bound`.

    `median` has the estimate and its limits, and `reached` says which of them exist.
    """

    rows: int
    events: Count
    points: list[Point]
    median: list[float | None]
    reached: list[bool]
    bound: float = 0.0


class Curves(Struct):
    """`ticks` are the times for a table. Unless it `is_whole`, a curve has only some points."""

    flow: Flow
    event: str
    groups: dict[str, Curve]
    ticks: list[float]
    is_whole: bool
    logrank: Test | None = None


class Estimate(Struct, frozen=True, omit_defaults=True):
    """A score with its 95% interval. It is within `error` of the exact score of the same rows."""

    value: float | None
    low: float | None = None
    high: float | None = None
    error: float = 0.0

    def within(self, error: float) -> "Estimate":
        return Estimate(self.value, self.low, self.high, float(error))

    def mapped(self, rising: Callable[[float], float]) -> "Estimate":
        value, low, high = (x and float(rising(x)) for x in (self.value, self.low, self.high))
        return Estimate(value, low, high, self.error)


class Segment(Struct):
    """The rows whose predicted probability lies from `threshold` up to the next segment's."""

    threshold: float
    negatives: int
    positives: int


class CalibrationGroup(Struct):
    rows: int
    predicted: float
    observed: Estimate


class Scores(Struct):
    """How well a model predicts `label`. `of` says in words which rows were scored.

    `classes_by_site` has the rows of each class at each site that shows its own scores.
    """

    of: str
    label: str
    classes: list[str]
    sites: int
    rows: int = 0
    estimates: dict[str, Estimate] = {}
    threshold: float | None = None
    segments: list[Segment] = []
    calibration: list[CalibrationGroup] = []
    by_site: dict[str, dict[str, Estimate]] = {}
    notes: list[str] = []
    least: int = 0
    has_noise: bool = False
    classes_by_site: dict[str, list[int]] = {}
