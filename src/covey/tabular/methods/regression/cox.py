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
from covey.tabular.methods.term_counts import Outcome
from covey.tabular.sums import Steps, summed

Places = NDArray[np.int64]


class Cox(Regression, frozen=True, tag="cox"):
    about = "hazard ratios with their errors, from Cox regressions in which no time leaves the site"
    has_time = True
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
            _Stratum.of(
                matrix[:, rows],
                times[rows],
                events[rows],
                design.weights[rows],
                self.ties == "efron",
            )
            for rows in np.split(order, np.flatnonzero(np.diff(strata[order], prepend=0)))[1:]
        ]
        del matrix

        def derivatives(vector: Numbers) -> list[Any]:
            totals = [np.zeros(()), np.zeros(design.size), np.zeros((design.size,) * 2)]
            for stratum in each:
                totals = [a + b for a, b in zip(totals, stratum.derivatives(vector), strict=True)]
            return [*totals[:2], upper_of(totals[2])]

        vector, null = yield from minimised(design, derivatives, np.zeros(design.size))
        meats = (stratum.scores(vector) for stratum in each if self.cov_type == "HC0")
        meat = sum((scores @ scores.T for scores in meats), np.zeros((design.size,) * 2))
        own = (
            upper_of(meat)[: None if self.cov_type == "HC0" else 0],
            (design.weights @ (events * (strata > 0))),
        )
        objective, gradient, upper, meat, deaths = yield from summed(*derivatives(vector), *own)
        inverse: Numbers = np.linalg.inv(symmetric(upper)).astype(float)
        params = design.to_params @ (vector - inverse @ gradient)
        # These sums are of weights that average 1.
        unit = design.mean_weight
        covariance = inverse @ symmetric(meat) @ inverse if len(meat) else inverse / unit
        llf, llnull = -unit * (np.array([objective, null]) + deaths * np.log(unit))
        return surveyed.fit(design, params, covariance, llf=llf, llnull=llnull)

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
    `counts` is the mean weight of those.
    """

    z: Numbers
    events: Places
    last: Places
    starts: Places
    tie: Places
    gone: Numbers
    weights: Numbers
    counts: Numbers

    @classmethod
    def of(
        cls, z: Numbers, times: Numbers, has_event: Numbers, weights: Numbers, is_efron: bool
    ) -> "_Stratum":
        events = np.flatnonzero(has_event)
        last = np.searchsorted(-times, -times[events], "right") - 1
        _, starts, tie, sizes = np.unique(last, True, True, True)
        gone = (np.arange(len(events)) - starts[tie]) / sizes[tie] * is_efron
        counts = (np.add.reduceat(weights[events], starts) / sizes)[tie]
        return cls(np.ascontiguousarray(z), events, last, starts, tie, gone, weights, counts)

    @np.errstate(all="ignore")
    def derivatives(self, vector: Numbers) -> tuple[Any, Numbers, Numbers]:
        """The negative partial log-likelihood, its gradient and its Hessian."""
        z, events, counts = self.z, self.events, self.counts
        predictor, risks, totals, means = self._risks(vector)
        return (
            counts @ np.log(totals) - self.weights[events] @ predictor[events],
            means @ counts - z[:, events] @ self.weights[events],
            products_of(z, risks * self._exposed(counts / totals)) - products_of(means, counts),
        )

    def scores(self, vector: Numbers) -> Numbers:
        """Each row's part in the gradient, as in Lin and Wei (1989)."""
        _, risks, totals, means = self._risks(vector)
        hazards, events = self.counts / totals, self.events
        scores = risks * (self._exposed(means * hazards) - self.z * self._exposed(hazards))
        expected = self._tied(means) / self._tied(np.ones(len(events)))
        scores[:, events] += self.weights[events] * (self.z[:, events] - expected)
        return np.asarray(scores)

    def _risks(self, vector: Numbers) -> tuple[Numbers, Numbers, Numbers, Numbers]:
        """Each row's predictor and risk, and each event's total risk and mean of the columns."""
        predictor = vector @ self.z
        predictor -= predictor.max()
        totals = self._at_risk(risks := self.weights * np.exp(predictor))
        return predictor, risks, totals, self._at_risk(self.z * risks) / totals

    def _at_risk(self, values: Numbers) -> Numbers:
        """For each event, the sum of rows' `values` over its risk set."""
        tied = self._tied(values[..., self.events])
        return np.asarray(values.cumsum(-1)[..., self.last] - self.gone * tied)

    def _exposed(self, values: Numbers) -> Numbers:
        """For each row, the sum of events' `values` over those in whose risk set it is."""
        sums = np.zeros((*values.shape[:-1], len(self.weights)))
        sums[..., self.last] = self._tied(values)
        sums = sums[..., ::-1].cumsum(-1)[..., ::-1]
        sums[..., self.events] -= self._tied(self.gone * values)
        return sums

    def _tied(self, values: Numbers) -> Numbers:
        """For each event, the sum of events' `values` over those at its time."""
        return np.add.reduceat(values, self.starts, -1)[..., self.tie]
