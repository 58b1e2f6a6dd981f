"""A meta-analysis of the sites' own fits."""

import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy import special

from covey.errors import CoveyError, first_of
from covey.plotting import Drawing, shown_figure
from covey.report.figures import draw_forest
from covey.report.fits import Estimates
from covey.report.results import p_value, table_of
from covey.report.statistics import Table
from covey.tabular import findings
from covey.tabular.methods.regression import meta
from covey.tabular.question import Question

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class MetaAnalysis(Estimates):
    """Each coefficient, combined over the sites. `params` and `bse` are those of random effects.

    Attributes:
        sites: Each site's own `estimate` and `error`, by term and site.
        effects: For each term, the `fixed` and `random` effect with their errors, Cochran's `q`
            with its `q_pvalue`, `tau2`, and `i2` as a share.
        left_out: Why each site without a fit has none.
    """

    def __init__(self, question: Question, found: findings.SiteFits, notes: list[str]) -> None:
        assert isinstance(question.method, meta.MetaAnalysis)
        self._found, self._model, self._formula = found, question.method.model, found.formula
        self.left_out, by_reason = found.left_out, dict[str, list[str]]()
        for site, why in found.left_out.items():
            by_reason.setdefault(why, []).append(site)
        reasons = [
            f"there is no fit at {first_of(sites)}: {why}" for why, sites in by_reason.items()
        ]
        if len(found.rows) < 2:
            raise CoveyError(
                "\n".join(["a meta-analysis needs two sites with a fit", *reasons[:5]])
            )
        self._question, self._event = question, found.event
        super().__init__(found.flow, [*notes, *reasons])
        self.nobs = sum(found.rows.values())
        rows = [
            [name, site, found.rows[site], *own[name]]
            for name, _ in found.formula.coefficients()
            for site, own in found.estimates.items()
            if name in own
        ]
        self.sites = pd.DataFrame(
            rows, columns=["term", "site", "rows", "estimate", "error"]
        ).set_index(["term", "site"])
        combined = {name: _combined(each) for name, each in self.sites.groupby("term", sort=False)}
        self.effects = pd.DataFrame.from_dict(combined, "index").rename_axis("term")
        self.params, self.bse = (
            self.effects[n].rename(None).rename_axis(None) for n in ("random", "random_error")
        )

    def plot(self, term: str | None = None) -> "Figure":
        """Returns a forest plot of the sites' estimates.

        Args:
            term: A name in `params`. The default is the first of the formula.
        """
        return shown_figure(self._forest(term or self._first))

    @property
    def _first(self) -> str:
        first = next((term for term in self._formula.terms if term), [])
        names = (n for n, parts in self._formula.coefficients() if [i for i, _ in parts] == first)
        return next((name for name in names if name in self.params), self.params.index[-1])

    def _forest(self, term: str) -> Drawing:
        if term not in self.params:
            raise CoveyError(
                f"there is no term `{term}`. There are {first_of([*self.params.index])}."
            )
        own, pooled = self.sites.xs(term), self.effects.to_dict("index")[term]
        weights = 1 / (own["error"] ** 2 + pooled["tau2"])
        effects = [
            self._effect(f"{site} (n = {rows:,})", estimate, error)._replace(
                weight=weights[site] / weights.max()
            )
            for site, rows, estimate, error in own.itertuples()
        ]
        for name, label in (("fixed", "Fixed effect"), ("random", "Random effects")):
            effects.append(
                self._effect(label, pooled[name], pooled[f"{name}_error"])._replace(weight=None)
            )
        title = f"{self._figure_label(term)} (I² = {pooled['i2']:.0%})"
        return functools.partial(
            draw_forest, effects=effects, axis=self._axis, is_ratio=bool(self._ratio), title=title
        )

    def _drawings(self) -> dict[str, Drawing]:
        return {"forest": self._forest(self._first)}

    def _headline(self) -> str:
        sites = f"{len(self._found.rows):,} sites with {self.nobs:,} rows"
        return f"A meta-analysis of each site's {self._model_in_words()}, at {sites}"

    def _tables(self) -> Iterator[Table]:
        rows, effects = [], self.effects.to_dict("index")
        for name, label in self._labels.items():
            each = effects[name]
            pooled = (
                self._effect("", each[n], each[f"{n}_error"]).text for n in ("fixed", "random")
            )
            rows.append(
                [label, each["sites"], *pooled, p_value(self.pvalues[name]), f"{each['i2']:.0%}"]
            )
        heading = ["Term", "Sites", "Fixed effect", "Random effects", "p", "I²"]
        remark = f"The p-value is that of random effects. {self._on_units}".strip()
        yield Table("table", heading, rows, self._axis, remark)

    def _opening(self) -> Iterator[str]:
        asked, *found = super()._opening()
        yield asked
        yield "Each site had its own fit, and these are combined with random effects."
        yield from found

    def _flow_table(self) -> Table:
        table = super()._flow_table()
        *steps, _ = table.rows
        steps += [["Left out at sites with no fit", self._flow.analysed - self.nobs]] * bool(
            self.left_out
        )
        return Table(table.name, table.heading, [*steps, ["Analysed", self.nobs]], table.caption)

    def _data(self) -> Iterator[Table]:
        yield table_of("effects", self.effects)
        yield table_of("sites", self.sites)

    def _methods(self) -> Iterator[str]:
        yield (
            f"Each site fitted its own {self._model_for_paper([])}. We "
            "combined the estimates by inverse variance, as a fixed effect and with DerSimonian "
            "and Laird's random effects."
        )


def _combined(sites: pd.DataFrame) -> dict[str, float]:
    """DerSimonian and Laird (1986), with Higgins and Thompson's I² (2002)."""
    estimates, variances = sites["estimate"].to_numpy(), sites["error"].to_numpy() ** 2
    weights, df = 1 / variances, len(sites) - 1
    fixed = np.average(estimates, weights=weights)
    q = weights @ (estimates - fixed) ** 2
    excess = max(q - df, 0) * bool(df)
    tau2 = excess and excess / (weights.sum() - weights @ weights / weights.sum())
    return {
        "sites": len(sites),
        "fixed": fixed,
        "fixed_error": weights.sum() ** -0.5,
        "random": np.average(estimates, weights=1 / (variances + tau2)),
        "random_error": (1 / (variances + tau2)).sum() ** -0.5,
        "q": q,
        "q_pvalue": special.chdtrc(df, q) if df else 1.0,
        "tau2": float(tau2),
        "i2": excess / q if excess else 0.0,
    }
