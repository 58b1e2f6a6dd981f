"""A table's model's scores as rows of text and as curves, which pages and figures share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from covey.report.charts import Stop, csv_link
from covey.report.runs import number
from covey.tabular.findings import Estimate, Scores

_NAMES = {
    "auc": "AUC",
    "r2": "R²",
    "rmse": "RMSE",
    "mae": "Mean absolute error",
    "brier": "Brier score",
    "accuracy": "Accuracy of the likeliest class",
    "loss": "Log loss",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
}
_AT_THRESHOLD = "sensitivity", "specificity", "ppv", "npv"
_BY_SITE = "auc", "brier", "rmse", "r2", "calibration_slope", "calibration_intercept"
ON_COARSE = "Points are merged, so this is coarser than the scores."
_FEW_ROWS, _FEW_OF_A_CLASS = 30, 10  # below which normal intervals are too narrow
_GROUPS = 10  # of a calibration curve, unless some are merged
_VISIBLE = 0.005  # a gap between two areas that shows in their second decimal
_DASH = "\N{EN DASH}"


class Curve(NamedTuple):
    """Points within `limit` on both axes, and the line of `reference`. `bars` are intervals.

    `rows` has the values of the last points, under `heading`.
    """

    title: str
    across: str
    up: str
    points: list[tuple[float, float]]
    reference: list[tuple[float, float]]
    heading: list[str]
    rows: Sequence[Sequence[float]]
    remark: str
    bars: Sequence[tuple[float, float, float]] = ()
    limit: float = 1.0
    is_coarse: bool = False

    def place(self, x: float, y: float) -> tuple[float, float]:
        """Where a page draws a point."""
        return round(58 + 250 * x / self.limit, 1), round(260 - 250 * y / self.limit, 1)

    @property
    def stops(self) -> list[Stop]:
        pairs = zip(self.points[-len(self.rows) :], self.rows, strict=True)
        return [
            Stop(*self.place(*point), f"{self.heading[0]} {number(x)}", [*map(number, rest)])
            for point, (x, *rest) in pairs
        ]

    @property
    def link(self) -> str:
        return csv_link([self.heading, *self.rows])


def headline_of(found: Scores) -> str:
    rows = f"about {found.rows:,}" if found.has_noise else f"{found.rows:,}"
    event = f" = {found.classes[1]}" * (len(found.classes) == 2) if found.classes else ""
    sites = f"{found.sites:,} site{'s' * (found.sites != 1)}"
    return f"Predictions of {found.label}{event} at {sites}, scored on {rows} {found.of}"


def score_name(name: str, threshold: float | None = None) -> str:
    text = _NAMES.get(name) or name.replace("auc of", "AUC of", 1)
    text = text if name.startswith("auc of") else text.replace("_", " ")
    at = f" at {threshold:g}" if threshold and name in _AT_THRESHOLD else ""
    return text[0].upper() + text[1:] + at


def in_text(estimate: Estimate | None) -> str:
    if estimate is None or estimate.value is None:
        return _DASH
    size = max(abs(x) for x in (estimate.value, estimate.low or 0, estimate.high or 0))
    form = "z.3f" if 0.01 <= size < 10 else "z,.0f" if 1000 <= size < 1e15 else "z.4g"
    value, low, high = (
        x is not None and f"{x:{form}}".replace("-", "\N{MINUS SIGN}")
        for x in (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} ({low} to {high})" if low else str(value)


def score_rows(found: Scores) -> list[list[str]]:
    """With a heading."""
    rows = ([score_name(n, found.threshold), in_text(x)] for n, x in found.estimates.items())
    return [
        ["Score", "Value (95% range of the noise)" if found.has_noise else "Value (95% CI)"],
        *rows,
    ]


def site_rows(found: Scores) -> list[list[str]]:
    """With a heading, or else none."""
    sites = found.by_site
    names = [name for name in _BY_SITE if any(name in each for each in sites.values())]
    rows = [
        [site, f"{each['rows'].value:,.0f}" if each else _DASH, *map(in_text, map(each.get, names))]
        for site, each in sites.items()
    ]
    return [["Site", "Rows", *map(score_name, names)], *rows] if names else []


def defined(estimates: Mapping[str, Estimate]) -> dict[str, Estimate]:
    return {name: each for name, each in estimates.items() if each.value is not None}


def main_score(found: Scores) -> str:
    return {0: "rmse", 2: "auc"}.get(len(found.classes), "accuracy")


def ranked_sites(found: Scores, score: str) -> list[tuple[str, float]]:
    """The sites that have this score, each with its value, from the lowest."""
    values = ((site, each[score].value) for site, each in found.by_site.items() if score in each)
    return sorted(((site, x) for site, x in values if x is not None), key=lambda pair: pair[1])


def class_rows(found: Scores) -> list[int]:
    """The rows of each of two classes at all sites, if the curves tell them."""
    return [*map(sum, zip(*((x.negatives, x.positives) for x in found.segments), strict=True))]


def has_few_rows(found: Scores, site: str) -> bool:
    """Whether a site's scores rest on too little for their intervals to hold."""
    rows = found.by_site.get(site, {}).get("rows", Estimate(0)).value or 0
    sizes = found.classes_by_site.get(site, []) if len(found.classes) == 2 else []
    return 0 < rows < _FEW_ROWS or min(sizes, default=_FEW_OF_A_CLASS) < _FEW_OF_A_CLASS


def roc_points(found: Scores) -> Iterator[tuple[float, float, float, float]]:
    """Falling thresholds, each with its sensitivity, specificity and precision."""
    segments = found.segments[::-1]
    false, true = np.cumsum(
        [[x.negatives, x.positives] for x in segments] or [[0, 0]], 0
    ).T.tolist()
    for segment, misses, hits in zip(segments, false, true, strict=False):
        if (misses or hits) and false[-1] and true[-1]:
            yield segment.threshold, hits / true[-1], 1 - misses / false[-1], hits / (hits + misses)


def _coarse_area(found: Scores) -> float | None:
    """The area under the ROC curve as it is drawn, if merged points have cost it detail.

    This reads only what is shown anyway, so it tells of no count. Tied predictions also give few
    points, but those lose no area.
    """
    auc, points = found.estimates.get("auc"), [*roc_points(found)]
    if not (points and auc and auc.value is not None):
        return None
    up, across = np.array([(0, 0), *((x[1], 1 - x[2]) for x in points)]).T
    area = float(np.diff(across) @ (up[1:] + up[:-1]) / 2)
    has_few_groups = found.least > 1 and len(found.calibration) < _GROUPS
    return (
        area if abs(area - auc.value) > auc.error + (1e-9 if has_few_groups else _VISIBLE) else None
    )


def notes_on(found: Scores) -> list[str]:
    """The scores' own notes, after one on curves that are coarser than the scores."""
    if (area := _coarse_area(found)) is None:
        return found.notes
    why = "neighbouring points are merged"
    if found.least > 1:
        few = f"fewer than {found.least} rows"
        why += f" so that none, alone or with an earlier result, tells of {few}"
    note = (
        f"the curves are coarse, since {why}. The area under the drawn ROC curve is {area:.3f}. Go "
        f"by the AUC of {found.estimates['auc'].value:.3f} and the other scores, which do not "
        "depend on that merging"
    )
    return [note if curves_of(found) else f"there are no curves, since {why}", *found.notes]


def curves_of(found: Scores) -> list[Curve]:
    if len(points := [*roc_points(found)]) < 2:
        return []
    diagonal, share = [(0.0, 0.0), (1.0, 1.0)], points[-1][3]
    roc = [(0.0, 0.0), *((1 - specificity, recall) for _, recall, specificity, _ in points)]
    precisions = [(recall, precision) for _, recall, _, precision in points]
    groups = found.calibration
    observed = [(x.predicted, x.observed.value or 0) for x in groups]
    bars = [(x.predicted, x.observed.low or 0, x.observed.high or 0) for x in groups]
    most = max(max(bar) for bar in bars)
    limit = next(x for x in (0.02, 0.04, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0) if most <= x)
    ideal = [(0.0, 0.0), (limit, limit)]
    of_cuts = ["Threshold", "Sensitivity", "Specificity", "Precision"]
    curves = [
        Curve(
            "ROC curve",
            across="1 \N{MINUS SIGN} specificity",
            up="Sensitivity",
            points=roc,
            reference=diagonal,
            heading=of_cuts,
            rows=points,
            remark="The nearer the top left, the better. Chance gives the dashes.",
        ),
        Curve(
            "Precision and recall",
            across="Recall",
            up="Precision",
            points=precisions,
            reference=[(0, share), (1, share)],
            heading=of_cuts,
            rows=points,
            remark="The nearer the top right, the better. Chance gives the dashes.",
        ),
        Curve(
            "Calibration",
            across="Predicted probability",
            up="Observed share",
            points=observed,
            reference=ideal,
            heading=["Predicted", "Observed", "Lower limit", "Upper limit", "Rows"],
            rows=[(*a, *b[1:], x.rows) for a, b, x in zip(observed, bars, groups, strict=True)],
            remark="On the dashes, risks are as predicted. Bars are 95% intervals.",
            bars=bars,
            limit=limit,
        ),
    ]
    if _coarse_area(found) is None:
        return curves
    return [x._replace(remark=f"{x.remark} {ON_COARSE}", is_coarse=True) for x in curves]
