"""What all regressions have in common: the checks before a fit, and its result."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

import msgspec
import numpy as np

from covey.tabular.expressions import Numbers
from covey.tabular.findings import Fit, Flow
from covey.tabular.formulas.terms import Formula, Weights, weights_have_site, weights_in_words
from covey.tabular.methods.cases import Cases, complete_cases
from covey.tabular.methods.flow import FLOW, flow_of
from covey.tabular.methods.knots import with_knots
from covey.tabular.methods.method import Answer, Found, Method
from covey.tabular.methods.regression.design import Design, refuse_if_large
from covey.tabular.methods.term_counts import Checked, Outcome, cells_of, check_terms, with_levels
from covey.tabular.methods.weighting import check_weights, refuse_uneven, relative, weights_of
from covey.tabular.pool import Pool
from covey.tabular.selection import Selection
from covey.tabular.sums import Steps, known, together


@dataclass(frozen=True)
class Response:
    """A site's outcomes, of which the fit rests on `used`. `event` says what a 1 is."""

    values: Numbers
    used: int
    outcome: Outcome | None = None
    event: str = ""


@dataclass(frozen=True)
class Surveyed:
    """A regression's rows once all counts have passed. The formula has its levels and knots."""

    cases: Cases
    formula: Formula
    response: Response
    weights: Numbers
    checked: Checked
    flow: Flow

    def fit(self, design: Design, params: Numbers, covariance: Numbers, **measures: float) -> Fit:
        """The result, from the formula's `params` and a covariance in `design`'s basis."""
        scales = abs(design.to_params).max(1)  # so that no product leaves the range of a float
        units = design.to_params / scales[:, None]
        covariance = units @ covariance @ units.T
        whole = (covariance * scales * scales[:, None]).tolist() if self.checked.may_cross else None
        errors, event = np.sqrt(covariance.diagonal()) * scales, self.response.event
        measures = {name: float(value) for name, value in measures.items() if np.isfinite(value)}
        events = self.checked.events if event else None
        return Fit(
            self.flow,
            self.formula,
            params.tolist(),
            errors.tolist(),
            whole,
            measures,
            event,
            events,
        )


class Regression(Method, frozen=True):
    """`weights` are the rows' prior weights, and `cov_type` is HC0 for sandwich errors."""

    has_time: ClassVar[bool] = False
    formula: Formula
    weights: Weights = None
    cov_type: Literal["nonrobust", "HC0"] = "nonrobust"

    def __post_init__(self) -> None:
        if bool(self.formula.time) != self.has_time or len(self.formula.terms) <= self.has_time:
            raise ValueError(f"the formula does not suit `{self.name}`")

    @property
    def by_site(self) -> bool:
        return self.formula.has_site or weights_have_site(self.weights)

    @property
    def title(self) -> str:
        """What kind of model it is, in words."""
        raise NotImplementedError

    def in_words(self, selection: Selection) -> Iterator[str]:
        model = f"{self.title} of {self.formula.in_words}{weights_in_words(self.weights)}"
        yield f"the estimates and errors of a {model}"
        yield FLOW

    def prepare(self, pool: Pool) -> Steps[Answer]:
        fit = yield from self.fitted((yield from self.surveyed(pool)))
        return Found({"statistics": msgspec.to_builtins(fit)})

    def surveyed(self, pool: Pool, is_part: bool = False) -> Steps[Surveyed]:
        """Take the counts. Rows that are only a part of the question's may lack a level."""
        formula, weights = self.formula, self.weights
        cases = yield from complete_cases(pool, formula.columns, weights, formula.has_site)
        formula, response = with_levels(cases, formula, is_part), self.response(cases)
        own, size = weights_of(cases, weights), len(formula.coefficients())
        groups = cells_of(cases, formula) if weights and pool.has_rules else []
        _, _, checked, _, flow = yield from together(
            cases.refuse_faults(),
            refuse_if_large(cases, size, response.used),
            check_terms(cases, formula, response.outcome, not is_part),
            check_weights(cases, weights, groups),
            known(Flow(1, cases.count)) if is_part else flow_of(cases),
        )
        yield from pool.settle()
        if groups:
            yield from refuse_uneven(cases, (yield from relative(cases, own)), groups)
        formula = yield from with_knots(cases, formula)
        return Surveyed(cases, formula, response, own, checked, flow)

    def response(self, cases: Cases) -> Response:
        raise NotImplementedError

    def fitted(self, surveyed: Surveyed) -> Steps[Fit]:
        raise NotImplementedError
