"""Whether a table's shared model beat those that the sites trained alone, as far as is known.

Sites send each model's scores, and nothing of how the two models' errors go together. So an
interval takes the two scores as independent. They are of the same rows, so that errs on the wide
side.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from covey.report.runs import RunReport, is_number
from covey.report.scores import has_few_rows
from covey.tabular.findings import Estimate
from covey.tabular.methods.estimates import share

_HIGHER_IS_BETTER = {"auc": True, "accuracy": True, "rmse": False, "loss": False}


@dataclass(frozen=True)
class Difference:
    """One score of both models. `gap` is the shared model's less the other's."""

    score: str
    shared: Estimate
    alone: Estimate
    gap: Estimate

    @property
    def sign(self) -> int:
        """1 if the whole interval favours the shared model, -1 if the other, or else 0."""
        if self.gap.low is None or self.gap.high is None:
            return 0
        sign = (self.gap.low > 0) - (self.gap.high < 0)
        return sign if _HIGHER_IS_BETTER[self.score] else -sign


@dataclass(frozen=True)
class Contrast:
    """The shared model against the sites' own, on the held-out rows of one site or of all."""

    site: str
    differences: list[Difference]

    @property
    def verdict(self) -> str:
        if not any(each.gap.low is not None for each in self.differences):
            return "unknown"
        signs = {each.sign for each in self.differences} - {0}
        return "mixed" if len(signs) > 1 else {1: "helped", -1: "harmed", 0: "unclear"}[sum(signs)]


def contrasts_of(run: RunReport) -> list[Contrast]:
    """That of all rows and then each site's, or none if no site trained alone."""
    if not (run.is_of_table and is_number(run.tested("alone_loss"))):
        return []
    found, summary = run.scores, run.settings.description.summary
    rows = found.rows if found else summary and summary.held_out
    contrasts = [Contrast("", _differences(run.tested, rows, found.estimates if found else {}))]
    for site, own in run.by_client.items():
        known = dict(found.by_site.get(site, {})) if found else {}
        if found and has_few_rows(found, site):
            known.pop("auc", None)  # whose interval is then too narrow
        contrasts.append(Contrast(site, _differences(own.get, own.get("rows"), known)))
    return contrasts


def _differences(
    value_of: Callable[[str], Any], rows: Any, known: Mapping[str, Estimate]
) -> list[Difference]:
    """Those in the two plainest scores that both models have, or in the RMSE alone."""
    found = []
    for name in _HIGHER_IS_BETTER:
        value, other = value_of(name), value_of(f"alone_{name}")
        if is_number(value) and is_number(other):
            shared = known.get(name, Estimate(value))
            if name == "accuracy" and is_number(rows):
                shared, alone = share(value * rows, rows), share(other * rows, rows)
                gap = _newcombe(shared, alone)
            else:
                gap = _gap(name, value, other, shared)
            found.append(Difference(name, shared, Estimate(other), gap))
    return found[: 1 if found and found[0].score == "rmse" else 2]


def _newcombe(first: Any, second: Any) -> Estimate:
    """The difference of two shares, from their Wilson intervals (Newcombe 1998)."""
    gap = first.value - second.value
    below = math.hypot(first.value - first.low, second.high - second.value)
    above = math.hypot(first.high - first.value, second.value - second.low)
    return Estimate(gap, gap - below, gap + above)


def _gap(name: str, value: float, other: float, shared: Estimate) -> Estimate:
    """Only the shared model has an interval. The other's is taken to be as wide, or wider.

    A loss's spread grows in proportion to it, and an AUC's as that of a share.
    """
    gap = value - other
    if shared.low is None or shared.high is None or shared.low == shared.high:
        return Estimate(gap)
    own, others = (math.sqrt(max(x * (1 - x), 0)) if name == "auc" else x for x in (value, other))
    reach = max(value - shared.low, shared.high - value)
    reach *= math.hypot(1, max(others / own, 1) if own else 1)
    return Estimate(gap, gap - reach, gap + reach)
