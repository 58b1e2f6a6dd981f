"""Newton's method for a linear or logistic model, which gives the fit of the pooled rows."""

import functools
import itertools
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.tabular.expressions import Numbers
from covey.tabular.methods.correlations import LEVERAGE
from covey.tabular.methods.method import Metrics, State
from covey.tabular.methods.scores import Scorer
from covey.tabular.methods.trainer import Trainer
from covey.tabular.network import Params, flat
from covey.tabular.preparation import Examples
from covey.tabular.sums import Steps, summed, together

# A fit has converged when a step promises to lower its objective by less than this share.
_TOLERANCE = 1e-14
# A site's own fit only gives scores, and one of a single class would improve for ever.
_OWN_TOLERANCE, _OWN_STEPS = 1e-6, 25


class Newton(Trainer):
    """Minimises the sum of the rows' losses and l2 / 2 times the squared weights.

    A round scores the weights that the state has as `next`, and finds the step from there. After a
    step that raised the objective, it goes half the way back to the `best` so far. Only a model
    that `is_released` must be free of rows that decide a weight.
    """

    name = "Newton's method"
    rounds, has_steps = 25, True

    def __init__(
        self, scorer: Scorer, examples: Examples, count: int, l2: float, is_released: bool
    ) -> None:
        self._scorer, self._examples, self._count = scorer, examples, count
        self._pool, self._network = scorer.pool, scorer.network
        self._size = (self._network.inputs + 1) * self._network.outputs
        self._penalty = l2 * (np.arange(self._size) < self._size - self._network.outputs)
        self._is_checked = is_released and self._pool.has_rules
        self._start = {"next": np.zeros(self._size)}

    def begin(self) -> Steps[State]:
        """Take the first step, unless one row would decide a weight. Returns the first state."""
        pool, own = self._pool, self._derivatives(self._start["next"])
        self._own_start = self._stepped(self._start, *own)[0]
        if self._is_checked and not pool.is_pooled:
            yield from self._refuse_leverage(self._inverse(own[2]))

        def told(*totals: Any) -> Any:
            inverse = self._inverse(totals[2]) if self._is_checked else None
            return self._stepped(self._start, *totals)[0], inverse

        state, inverse = yield from summed(*own, then=told)
        if self._is_checked and pool.is_pooled:
            yield from self._refuse_leverage(inverse)
        return {"params": self._params(self._start["next"]), **state}

    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]:
        state = {"next": flat({n: state["params"][n] for n in ("weights_0", "bias_0")})} | state
        params = self._params(state["next"])

        def told(loss: Any, *derivatives: Any) -> Any:
            return *self._stepped(state, loss, *derivatives), float(loss) / self._count

        (new, gain, loss), scores = yield from together(
            summed(*self._derivatives(state["next"]), then=told),
            self._scorer.scores(params, self._alone if self._scorer.count else None),
        )
        done = gain <= _TOLERANCE
        state = {"params": params, "done": np.asarray(done)} | ({} if done else new)
        return state, {"train_loss": loss} | scores

    @functools.cached_property
    def _alone(self) -> Params:
        """The fit of this site's rows alone, which never leaves it."""
        state = self._own_start
        for _ in range(_OWN_STEPS):
            state, gain = self._stepped(state, *self._derivatives(state["next"]))
            if gain <= _OWN_TOLERANCE:
                break
        return self._params(state["next"])

    def _params(self, vector: Numbers) -> Params:
        matrix = vector.reshape(-1, self._network.outputs)
        return {"weights_0": matrix[:-1], "bias_0": matrix[-1]}

    def _derivatives(self, vector: Numbers) -> list[Numbers]:
        """The loss of the training rows, its gradient, and the upper half of its Hessian."""
        network, weights = self._network, vector.reshape(-1, self._network.outputs)
        loss, gradient, hessian = np.zeros(()), np.zeros(weights.shape), np.zeros(weights.shape * 2)
        for x, y in self._examples:
            outputs = x @ weights
            loss += network.losses(outputs, y).sum()
            gradient += x.T @ network.slopes(outputs, y)
            p = network.expected(outputs)
            for a, b in itertools.combinations_with_replacement(range(network.outputs), 2):
                bends = p[:, a] * ((a == b) - p[:, b])
                scaled = x * np.sqrt(abs(bends))[:, None] if network.classes else x
                hessian[:, a, :, b] += (scaled.T @ scaled) * (1 if a == b else -1)
                hessian[:, b, :, a] = hessian[:, a, :, b]
        upper = hessian.reshape(self._size, -1)[np.triu_indices(self._size)]
        return [loss, gradient.ravel(), upper]

    def _hessian(self, upper: Numbers) -> Numbers:
        hessian = np.zeros((self._size, self._size))
        hessian[np.triu_indices(self._size)] = upper
        return np.asarray(hessian + np.triu(hessian, 1).T + np.diag(self._penalty))

    def _stepped(self, state: State, loss: Any, gradient: Any, upper: Any) -> tuple[State, float]:
        """The state after one step, and the share by which its objective may yet fall."""
        w, before = state["next"], state.get("objective", np.inf)
        objective = np.asarray(loss + self._penalty @ (w * w) / 2)
        if not objective <= before * (1 + 1e-6):
            best = state.get("best", 0 * w)
            return {"next": (w + best) / 2, "best": best, "objective": np.asarray(before)}, 1.0
        gradient = gradient + self._penalty * w
        step = _inverted(self._hessian(upper)) @ gradient
        gain = float(gradient @ step / 2 / (1 + objective))
        return {"next": w - step, "best": w, "objective": objective}, gain

    def _inverse(self, upper: Numbers) -> Numbers:
        """The matrix A for which x A x is a row's leverage at first, when all weigh the same."""
        every, classes = slice(None, None, self._network.outputs), self._network.classes
        bend = (1 - 1 / classes) / classes if classes else 1
        return bend * _inverted(self._hessian(upper)[every, every])

    def _refuse_leverage(self, inverse: Numbers) -> Steps[None]:
        inputs, scales = self._network.preparation.inputs, np.sqrt(inverse.diagonal().clip(1e-300))
        counts = np.zeros(len(inputs), np.int64)
        for x, _ in self._examples:
            pulls = (pulls := x @ inverse)[(pulls * x).sum(1) > LEVERAGE] / scales
            counts += np.bincount(abs(pulls[:, :-1]).argmax(1), minlength=len(inputs))
        if (decided := (yield from self._pool.judged(counts, lambda counts: counts > 0))).any():
            raise CoveyError(
                f"the model is refused, since a single row would decide the weight of "
                f"`{inputs[decided.argmax()]}`. Leave that column out, transform it with `derive`, "
                "or raise `l2`."
            )


def _inverted(hessian: Numbers) -> Numbers:
    """The pseudo-inverse, found at a unit diagonal so that no column is dropped for its scale."""
    scale = np.where(hessian.diagonal() > 0, hessian.diagonal(), 1) ** -0.5
    outer = scale[:, None] * scale
    return np.asarray(outer * np.linalg.pinv(outer * hessian, 1e-12, hermitian=True))
