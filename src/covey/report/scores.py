"""A table's model's scores as rows of text and as curves, which pages and figures share."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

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
_DASH = "\N{EN DASH}"


class Curve(NamedTuple):
    """Points within `limit` on both axes, and the line of `reference`. `bars` are intervals."""

    title: str
    across: str
    up: str
    points: list[tuple[float, float]]
    reference: list[tuple[float, float]]
    bars: list[tuple[float, float, float]]
    limit: float = 1.0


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


def roc_points(found: Scores) -> Iterator[tuple[float, float, float, float]]:
    """Falling thresholds, each with its sensitivity, specificity and precision."""
    segments = found.segments[::-1]
    false, true = np.cumsum(
        [[x.negatives, x.positives] for x in segments] or [[0, 0]], 0
    ).T.tolist()
    for segment, misses, hits in zip(segments, false, true, strict=False):
        if (misses or hits) and false[-1] and true[-1]:
            yield segment.threshold, hits / true[-1], 1 - misses / false[-1], hits / (hits + misses)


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
    return [
        Curve("ROC curve", "1 \N{MINUS SIGN} specificity", "Sensitivity", roc, diagonal, []),
        Curve(
            "Precision and recall", "Recall", "Precision", precisions, [(0, share), (1, share)], []
        ),
        Curve(
            "Calibration", "Predicted probability", "Observed share", observed, ideal, bars, limit
        ),
    ]
