"""Generalised linear models."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.tabular.expressions import Numbers
from covey.tabular.findings import Fit
from covey.tabular.formulas.families import FAMILIES, LINKS, Family, FamilyName, Link
from covey.tabular.formulas.terms import LinkName
from covey.tabular.methods.cases import Cases
from covey.tabular.methods.regression.design import Design, products_of, symmetric, upper_of
from covey.tabular.methods.regression.fitting import minimised, solved
from covey.tabular.methods.regression.model import Regression, Response, Surveyed
from covey.tabular.methods.term_counts import Outcome
from covey.tabular.sums import Steps, summed, together

_EXACT = 1e-14  # of the outcome's variance, below which the residuals are rounding
_TITLES = {("binomial", "logit"): "logistic", ("gaussian", "identity"): "linear"}


class Glm(Regression, frozen=True, tag="glm"):
    about = "the estimates and errors of linear, logistic, Poisson and gamma regressions"
    family: FamilyName = "gaussian"
    link: LinkName = "identity"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.link not in (links := FAMILIES[self.family].links):
            raise ValueError(f"the {self.family} family has the links {', '.join(links)}")

    @property
    def title(self) -> str:
        if name := _TITLES.get((self.family, self.link)):
            return f"{name} regression"
        family = self.family.title() if self.family in ("gaussian", "poisson") else self.family
        return f"{family} regression ({self.link} link)"

    def response(self, cases: Cases) -> Response:
        name, family = self.formula.outcome, FAMILIES[self.family]
        if self.family == "binomial":
            y, event = cases.events(name)
            return Response(y, len(y), Outcome(y > 0, True), event)
        y = cases.outcome(name)
        why = f"the {self.family} family needs {family.support}, and `{name}` has others"
        cases.forbid(family.is_outside(y), why)
        return Response(y, len(y), Outcome(y > 0, False) if self.family == "poisson" else None)

    def fitted(self, surveyed: Surveyed) -> Steps[Fit]:
        cases, y, count = surveyed.cases, surveyed.response.values, surveyed.cases.count
        offset = cases.offset(self.formula)
        design = yield from Design.of(cases, surveyed.formula, surveyed.weights, y, offset)
        null, shift = self._null(design, y, offset)
        model, start = replace(null, blocks=design, size=design.size), np.zeros(design.size)
        if not design.has_intercept:  # so start as near to the null model as the terms can
            model = replace(model, offset=offset)
            own = sum((z @ design.weights[rows] for z, rows in design), start)
            start = (yield from summed(own))[0] / count * shift / model.unit
        (vector, _), (level, _) = yield from together(
            minimised(design, model.derivatives, start),
            minimised(design, null.derivatives, np.zeros(1)),
        )
        slopes, _, expected, pearson, _ = model.by_row(vector)
        (objective, gradient, *halves), (null_objective, chi2), meat = yield from together(
            summed(*model.derivatives(vector)),
            summed(null.derivatives(level)[0], pearson.sum()),
            summed(*[upper_of(design.products(slopes**2))] if self.cov_type == "HC0" else []),
        )
        if model.family.has_scale and chi2 < _EXACT * count:
            raise CoveyError(f"the terms give `{self.formula.outcome}` exactly. Leave a term out.")
        # These sums are of weights that average 1, and in units of the null model's dispersion.
        factor = design.mean_weight * model.dispersion
        scale = factor * chi2 / (count - design.size) if model.family.has_scale else 1.0
        is_linear = (self.family, self.link) == ("gaussian", "identity")
        likeliest = 2 * factor * objective / count if is_linear else scale
        (llf,), *_ = yield from together(
            summed(model.likelihood(vector, surveyed.weights / likeliest)),
            design.refuse_influence(expected, symmetric(halves[-1])),
            *[design.refuse_outliers(pearson)] * model.family.has_scale,
        )
        covariance = np.linalg.inv(symmetric(halves[-1])) * scale / factor
        if meat:
            bread = np.linalg.inv(symmetric(halves[0]))
            covariance = bread @ symmetric(meat[0]) @ bread
        params = design.to_params @ (vector - solved(gradient, *halves)) * model.unit
        params[0] += shift * design.has_intercept
        return surveyed.fit(
            design,
            params,
            covariance * model.unit**2,
            llf=llf,
            scale=scale,
            deviance=2 * factor * objective,
            null_deviance=2 * factor * null_objective if surveyed.checked.may_count else np.nan,
            pearson_chi2=factor * chi2,
        )

    @np.errstate(all="ignore")
    def _null(self, design: Design, y: Numbers, offset: Numbers) -> tuple["_Model", float]:
        """The model with only an intercept, and the value about which that is sought."""
        family, link = FAMILIES[self.family], LINKS[self.link]
        (mean, deviation), (mean_offset, _) = design.moments
        if not deviation:
            raise CoveyError(f"`{self.formula.outcome}` is the same in all of these rows")
        variance, predictor = family.spread(mean, 1 - mean)[0], link.of(mean)
        dispersion = deviation**2 / variance if family.has_scale else 1.0
        unit = (dispersion * variance) ** 0.5 / abs(link.slope(predictor))
        shift, blocks = predictor - mean_offset, [(np.ones((1, len(y))), slice(None))]
        return _Model(
            family, link, y, design.weights, offset + shift, unit, dispersion, blocks, 1
        ), shift


@dataclass(frozen=True)
class _Model:
    """One site's part of a likelihood. The linear predictor is `offset` + `unit` * vector @ block.

    With `unit` and `dispersion`, each row adds about 1 to the sums, whatever the outcome's scale.
    """

    family: Family
    link: Link
    y: Numbers
    weights: Numbers
    offset: Numbers
    unit: float
    dispersion: float
    blocks: Iterable[tuple[Numbers, slice]]
    size: int

    @property
    def is_canonical(self) -> bool:
        return self.link is LINKS[self.family.links[0]]

    def derivatives(self, vector: Numbers) -> list[Any]:
        """Half the deviance, its gradient, the observed information and the expected one."""
        objective, gradient = np.zeros(()), np.zeros(self.size)
        matrices = np.zeros((2 - self.is_canonical, self.size, self.size))
        with np.errstate(all="ignore"):
            for z, rows in self.blocks:
                slopes, *bends, _, halves = self._terms(vector @ z, rows)
                objective, gradient = objective + halves.sum(), gradient + z @ slopes
                for matrix, weights in zip(matrices, bends, strict=False):
                    matrix += products_of(z, weights)
        return [objective, gradient, *map(upper_of, matrices)]

    def by_row(self, vector: Numbers) -> Numbers:
        parts = [self._terms(vector @ z, rows) for z, rows in self.blocks]
        return np.concatenate([np.zeros((5, 0)), *parts], 1)

    def likelihood(self, vector: Numbers, precisions: Numbers) -> Any:
        total = np.zeros(())
        for z, rows in self.blocks:
            predictor = self.offset[rows] + self.unit * (vector @ z)
            with np.errstate(all="ignore"):
                means = self.link.mean(predictor), self.link.rest(predictor)
                total += self.family.likelihood(self.y[rows], *means, precisions[rows]).sum()
        return total

    @np.errstate(all="ignore")
    def _terms(self, linear: Numbers, rows: slice) -> Numbers:
        """Each row's slope, its observed and expected information, its squared Pearson residual,
        and half its deviance.
        """
        link, y, predictor = self.link, self.y[rows], self.offset[rows] + self.unit * linear
        mean, rest, slope = link.mean(predictor), link.rest(predictor), link.slope(predictor)
        variance, rise = self.family.spread(mean, rest)
        variance = np.where(variance == 0, 1e-300, variance)  # where a mean has underflowed
        residual, ratio = (y - mean) * self.unit, slope / variance
        expected = slope * ratio * self.unit**2
        excess = 0
        if not self.is_canonical:
            excess = np.nan_to_num(
                residual * ratio * (link.bend(predictor) - ratio * rise) * self.unit
            )
        terms = (
            -residual * ratio,
            expected - excess,
            expected,
            (y - mean) ** 2 / variance,
            self.family.deviance(y, mean, rest) / 2,
        )
        return np.asarray(np.array(terms) * (self.weights[rows] / self.dispersion))
