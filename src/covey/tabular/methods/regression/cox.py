"""Cox regression with a baseline hazard for each site, so that no time leaves a site."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from covey.tabular.expressions import Numbers
from covey.tabular.findings import Fit
from covey.tabular.methods.cases import Cases
from covey.tabular.methods.regression.design import Design, products_of, symmetric, upper_of
from covey.tabular.methods.regression.fitting import minimised
from covey.tabular.methods.regression.model import Regression, Response, Surveyed
from covey.tabular.methods.terms import Outcome
from covey.tabular.sums import Steps, summed

Places = NDArray[np.int64]


class Cox(Regression, frozen=True, tag="cox"):
    about = "hazard ratios with their errors, from Cox regressions in which no time leaves the site"
    ties: Literal["efron", "breslow"] = "efron"

    @property
    def title(self) -> str:
        return "Cox regression"

    def response(self, cases: Cases) -> Response:
        events, event = cases.events(self.formula.outcome)
        strata = self._strata(cases, cases.times(self.formula.time or ""), events)
        return Response(events, int(np.count_nonzero(strata)), Outcome(events > 0, False), event)

    def fitted(self, surveyed: Surveyed) -> Steps[Fit]:
        cases, events = surveyed.cases, surveyed.response.values
        times = cases.rows.numbers(self.formula.time or "")
        strata = self._strata(cases, times, events)
        design = yield from Design.of(cases, surveyed.formula, surveyed.weights, strata=strata)
        matrix = np.concatenate([np.zeros((design.size, 0)), *(z for z, _ in design)], 1)
        order = np.lexsort((-times, strata))
        each = [
            _Stratum.of(matrix[:, rows], times[rows], events[rows], self.ties == "efron")
            for rows in np.split(order, np.flatnonzero(np.diff(strata[order], prepend=0)))[1:]
        ]
        del matrix

        def derivatives(vector: Numbers) -> list[Any]:
            totals = [np.zeros(()), np.zeros(design.size), np.zeros((design.size,) * 2)]
            for stratum in each:
                totals = [a + b for a, b in zip(totals, stratum.derivatives(vector), strict=True)]
            return [*totals[:2], upper_of(totals[2])]

        vector, null = yield from minimised(design, derivatives, np.zeros(design.size))
        objective, gradient, upper = yield from summed(*derivatives(vector))
        covariance: Numbers = np.linalg.inv(symmetric(upper)).astype(float)
        params = design.to_params @ (vector - covariance @ gradient)
        return surveyed.fit(design, params, covariance, llf=-objective, llnull=-null)

    def _strata(self, cases: Cases, times: Numbers, events: Numbers) -> Places:
        """Each row's stratum from 1 on, or 0 if it is in no risk set with another row."""
        codes = [cases.rows.coded(name).codes for name in self.formula.strata]
        strata = np.zeros(len(times), np.int64)
        for each in codes:
            strata = np.unique(strata * (each.max(initial=0) + 1) + each, return_inverse=True)[1]
        first = np.full(strata.max(initial=0) + 1, np.inf)
        np.minimum.at(first, strata[events > 0], times[events > 0])
        is_at_risk = times >= first[strata]
        is_shared = np.bincount(strata[is_at_risk], minlength=len(first)) > 1
        return np.asarray((strata + 1) * (is_at_risk & is_shared[strata]))


@dataclass(frozen=True)
class _Stratum:
    """The rows of one baseline, from the latest time to the first.

    For each of the `events`, `last` is the last row at risk, `tie` is its place among the
    different times, and `gone` is the share of its tied events that Efron's method takes out.
    """

    z: Numbers
    events: Places
    last: Places
    starts: Places
    tie: Places
    gone: Numbers

    @classmethod
    def of(cls, z: Numbers, times: Numbers, has_event: Numbers, is_efron: bool) -> "_Stratum":
        events = np.flatnonzero(has_event)
        last = np.searchsorted(-times, -times[events], "right") - 1
        _, starts, tie, sizes = np.unique(last, True, True, True)
        gone = (np.arange(len(events)) - starts[tie]) / sizes[tie] * is_efron
        return cls(np.ascontiguousarray(z), events, last, starts, tie, gone)

    @np.errstate(all="ignore")
    def derivatives(self, vector: Numbers) -> tuple[Any, Numbers, Numbers]:
        """The negative partial log-likelihood, its gradient and its Hessian."""
        z, events, gone = self.z, self.events, self.gone
        predictor = vector @ z
        predictor -= predictor.max()
        risks = np.exp(predictor)
        totals = self._at_risk(risks)
        means = self._at_risk(z * risks) / totals
        hazards = np.bincount(self.last, 1 / totals, len(risks))[::-1].cumsum()[::-1]
        hazards[events] -= np.add.reduceat(gone / totals, self.starts)[self.tie]
        return (
            np.log(totals).sum() - predictor[events].sum(),
            (means - z[:, events]).sum(1),
            products_of(z, risks * hazards) - means @ means.T,
        )

    def _at_risk(self, values: Numbers) -> Numbers:
        """For each event, the sum of `values` over its risk set."""
        tied = np.add.reduceat(values[..., self.events], self.starts, -1)[..., self.tie]
        return np.asarray(values.cumsum(-1)[..., self.last] - self.gone * tied)
