"""A linear model with a random intercept for each site, by restricted maximum likelihood.

Let r be the ratio of the intercepts' variance to the residuals'. A site with n rows, whose columns
and outcome have the means m, adds its products about m and n / (1 + r n) times m m'. The criterion
follows from that sum and from the sum of log(1 + r n), so the search is for r alone.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.tabular.disclosure import is_small
from covey.tabular.expressions import Numbers
from covey.tabular.findings import Fit
from covey.tabular.methods.cases import Cases
from covey.tabular.methods.regression.design import Design, symmetric, upper_of
from covey.tabular.methods.regression.fitting import MAX_STEPS
from covey.tabular.methods.regression.model import Regression, Response, Surveyed
from covey.tabular.selection import Selection
from covey.tabular.sums import Steps, summed

MANY_SITES = 12  # among which the estimates and their covariance do not give one site's means
# The criterion can have several minima, so these ratios are tried first.
_RATIOS = [0.0, *4.0 ** np.arange(-6, 6)]
_LARGEST, _CLOSE = 1e12, 1e-6  # a ratio, and a step in its logarithm
_MEANS = (
    "from which the coordinator, and among a few sites the analyst, can work out this site's means"
)


class Mixed(Regression, frozen=True, tag="mixed"):
    about = f"linear models with a random intercept for each site, by sums {_MEANS}"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights or self.formula.offsets or self.cov_type != "nonrobust":
            raise ValueError("a mixed model has no weights, offset or sandwich errors")

    @property
    def title(self) -> str:
        return "linear mixed model"

    def in_words(self, selection: Selection) -> Iterator[str]:
        yield from super().in_words(selection)
        yield f"sums {_MEANS}"

    def response(self, cases: Cases) -> Response:
        y, pool = cases.outcome(self.formula.outcome), cases.pool
        if not 1 < cases.sites < cases.count:
            raise CoveyError(
                "a random intercept needs two sites with rows, and more rows than sites"
            )
        cases.forbid(
            np.array(cases.sites < MANY_SITES and is_small(len(y), pool.least)),
            f"the model is refused, since a site has fewer than {pool.least} of its rows. Among "
            f"fewer than {MANY_SITES} sites, their means could follow. Use `glm`, or more rows.",
        )
        return Response(y, len(y))

    def fitted(self, surveyed: Surveyed) -> Steps[Fit]:
        cases, y = surveyed.cases, surveyed.response.values
        design = yield from Design.of(cases, surveyed.formula, surveyed.weights, y)
        ((mean, deviation),) = design.moments
        if not deviation:
            raise CoveyError(f"`{self.formula.outcome}` is the same in all of these rows")
        centre = mean * design.has_intercept
        unit = math.hypot(mean - centre, deviation)
        site = _Site.of(design, (y - centre) / unit)
        search = _Search(cases.count - design.size, self.formula.outcome)
        products, *_, logs = zip(*(site.sums(ratio, 0) for ratio in _RATIOS), strict=True)
        ratio = yield from summed(np.array(products), np.array(logs)[:, 0], then=search.begun)
        found = None
        while found is None:
            ratio, found = yield from summed(
                *site.sums(ratio, ratio or 1 / cases.count), then=search.told
            )
        vector, inverse, scale, criterion = found
        residuals = ((y[rows] - centre) / unit - vector @ z for z, rows in design)
        yield from design.refuse_outliers(np.concatenate([*residuals, []]) ** 2)
        params, scale = design.to_params @ vector * unit, scale * unit**2
        params[0] += centre
        # The criterion has the determinant of the products in the formula's own columns.
        volume = np.log(abs(design.to_params.diagonal())).sum()
        llf = volume - (criterion + search.df * (1 + math.log(2 * math.pi * scale))) / 2
        if not ratio:
            cases.pool.notes.append(
                "the sites' intercepts have a variance of 0, so the fit is that of `glm`"
            )
        return surveyed.fit(
            design, params, inverse * scale, llf=llf, scale=scale, variance=ratio * scale
        )


@dataclass(frozen=True)
class _Site:
    rows: int
    within: Numbers
    between: Numbers

    @classmethod
    def of(cls, design: Design, y: Numbers) -> "_Site":
        means, within = np.zeros(design.size + 1), np.zeros((design.size + 1,) * 2)
        for z, rows in design:
            means += np.append(z.sum(1), y[rows].sum()) / len(y)
        for z, rows in design:
            within += (centred := np.vstack([z, y[rows]]) - means[:, None]) @ centred.T
        return cls(len(y), upper_of(within), upper_of(np.outer(means, means)))

    def sums(self, ratio: float, unit: float) -> list[Numbers]:
        """The products and log(1 + r n), each with its first two derivatives by r / `unit`."""
        weight = self.rows / (1 + ratio * self.rows)
        products = np.outer([weight, -(weight**2) * unit, 2 * weight**3 * unit**2], self.between)
        products[0] += self.within
        logs = [math.log1p(ratio * self.rows), weight * unit, -((weight * unit) ** 2)]
        return [*products, np.array(logs)]


class _Search:
    """Newton's method on the ratio's logarithm, within the bounds that earlier slopes give.

    It begins at the best of `_RATIOS`, and ends at 0 if that is the best and the criterion rises.
    """

    def __init__(self, df: int, outcome: str) -> None:
        self.df, self._outcome, self._tried = df, outcome, 0
        self._ratio, self._low, self._high, self._is_last = 0.0, -math.inf, math.inf, False

    @np.errstate(all="ignore")
    def begun(self, uppers: Numbers, logs: Numbers) -> float:
        products = np.array(list(map(symmetric, uppers)))
        both, own = (np.linalg.slogdet(x)[1] for x in (products, products[:, :-1, :-1]))
        best = int(np.argmin(logs + self.df * (both - own) + own))
        ends = np.log([0, *_RATIOS, math.inf])
        self._ratio, self._low, self._high = float(_RATIOS[best]), ends[best], ends[best + 2]
        return self._ratio

    def told(self, *sums: Numbers) -> list[Any]:
        *products, logs = *map(symmetric, sums[:3]), sums[3]
        fixed = [each[:-1, :-1] for each in products]
        inverse = np.linalg.inv(fixed[0])
        vector = inverse @ products[0][:-1, -1]
        squares = products[0][-1, -1] - vector @ products[0][:-1, -1]
        if not squares > 1e-13 * self.df or self._ratio > _LARGEST:
            raise CoveyError(f"the terms and the site give `{self._outcome}` exactly")
        both, own = _log_determinant(*products), _log_determinant(*fixed)
        _, slope, bend = logs + self.df * (both - own) + own
        if self._is_last or (slope >= 0 and not self._ratio):
            return [
                self._ratio,
                [vector, inverse, float(squares / self.df), float(logs[0] + own[0])],
            ]
        self._tried += 1
        if self._tried > MAX_STEPS:
            raise CoveyError(
                f"the variance of the sites' intercepts did not converge in {MAX_STEPS} steps"
            )
        self._ratio = self._next(slope, bend) if self._ratio else _RATIOS[1] / 4
        return [self._ratio, None]

    def _next(self, slope: float, bend: float) -> float:
        at, bend = math.log(self._ratio), slope + bend
        self._low, self._high = (at, self._high) if slope < 0 else (self._low, at)
        step = float(np.clip(-slope / bend, -2, 2)) if bend > 0 else math.copysign(2, -slope)
        if not self._low <= at + step <= self._high:
            step = (self._low + self._high) / 2 - at
        self._is_last = abs(step) < _CLOSE
        return math.exp(at + step)


def _log_determinant(matrix: Numbers, slope: Numbers, bend: Numbers) -> Numbers:
    """With its first two derivatives, from those of the matrix."""
    first, second = np.linalg.solve(matrix, slope), np.linalg.solve(matrix, bend)
    return np.array([np.linalg.slogdet(matrix)[1], first.trace(), (second - first @ first).trace()])
