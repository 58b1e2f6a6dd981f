"""Newton's method on masked sums, which ends at the optimum or says why there is none."""

from collections.abc import Callable
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.tabular.expressions import Numbers
from covey.tabular.methods.regression.design import Design, symmetric
from covey.tabular.sums import Steps, summed

MAX_STEPS = 60
_FLAT = 1e-8  # a step's squared length in standard errors, after which the next is rounding
_STILL = 1e-6  # its squared length over all rows' linear predictors

# A site's negative log-likelihood, its gradient, and the upper halves of matrices of which the
# first that is positive definite serves as the Hessian.
Derivatives = Callable[[Numbers], list[Any]]


def minimised(
    design: Design, derivatives: Derivatives, start: Numbers
) -> Steps[tuple[Numbers, float]]:
    """The optimum, and the objective at `start`. Only the coordinator sees the sums."""
    search, vector, is_done = _Search(design, start), start, False
    while not is_done:
        vector, is_done, first = yield from summed(*derivatives(vector), then=search.told)
    return vector, first


def solved(gradient: Numbers, *uppers: Numbers) -> Numbers | None:
    for matrix in map(symmetric, uppers):
        if np.isfinite(matrix).all() and np.linalg.eigvalsh(matrix)[0] > 0:
            return np.asarray(np.linalg.solve(matrix, gradient))
    return None


class _Search:
    """The coordinator's side. It halves a step that does not lower the objective.

    Under separation the objective levels off while the steps stay long. At an optimum both vanish.
    """

    def __init__(self, design: Design, start: Numbers) -> None:
        self._design, self._best, self._step = design, start, 0 * start
        self._objectives, self._tried, self._length = list[float](), 0, np.inf

    def told(self, objective: Any, gradient: Numbers, *uppers: Numbers) -> list[Any]:
        self._tried += 1
        step = solved(-gradient, *uppers) if np.isfinite(objective + gradient).all() else None
        is_flat = step is not None and -gradient @ step < _FLAT
        if step is None and not self._objectives:
            raise CoveyError(
                "the fit cannot start, since an offset or the link gives rows a mean that they "
                "cannot have. Use the usual link, or the logarithm of an exposure as its offset."
            )
        if self._tried > MAX_STEPS:
            raise CoveyError(
                f"the fit did not converge in {MAX_STEPS} steps, and was still moving in "
                f"{self._design.leading(self._step)}. Use fewer terms, or the usual link."
            )
        if step is None or not (is_flat or objective <= min(self._objectives, default=np.inf)):
            self._step = self._step / 2
            return [self._best + self._step, False, self._objectives[0]]
        before, self._length = self._length, float(step @ step) * self._design.cases.count
        if is_flat and self._length > max(_STILL, before / 4):
            raise CoveyError(
                f"the estimate of {self._design.leading(step)} is infinite, since the outcome of "
                "some rows is predicted perfectly. That is separation. Leave that term out, or "
                "merge its levels."
            )
        self._objectives.append(float(objective))
        self._best, self._step = self._best + self._step, step
        return [self._best + step, bool(is_flat and self._length <= _STILL), self._objectives[0]]
