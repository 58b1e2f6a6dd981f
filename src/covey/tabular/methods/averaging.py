"""Federated averaging of a table's model, by SGD with momentum or by DP-SGD."""

import math
from typing import Any

import numpy as np

from covey.errors import CoveyError
from covey.tabular import spec
from covey.tabular.expressions import Numbers
from covey.tabular.methods.method import Metrics, State
from covey.tabular.methods.scores import Scorer
from covey.tabular.methods.trainer import Trainer
from covey.tabular.network import Params, flat, shaped
from covey.tabular.preparation import Examples
from covey.tabular.sums import Steps, known, summed, together

PRIVATE_STEPS, PRIVATE_RATE = 5, 0.1
_COUNT_REACH = 4  # a sample's size gets this much more noise than it needs, to spare the gradient
_LEAST_SENT, _SHARE_SENT = 4096, 0.3  # of a compressed update's entries


class Averaging(Trainer):
    """FedAvg with the same number of steps at every site, weighted by each one's training rows.

    All sites have `count` training rows together.
    """

    name = "federated averaging"
    rounds = 50

    def __init__(
        self,
        scorer: Scorer,
        examples: Examples,
        count: int,
        params: Params,
        model: spec.ModelEntry,
        train: spec.Train,
    ) -> None:
        self._scorer, self._examples, self._count = scorer, examples, count
        self._pool, self._network = scorer.pool, scorer.network
        self._first, self._l2, self._train = params, model.l2, train
        self._alone = 0, params  # the rounds that this site's own model has had, and its weights

    def begin(self) -> Steps[State]:
        return known({"params": self._first})

    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]:
        start = {name: np.asarray(state["params"][name], float) for name in self._first}
        with np.errstate(all="ignore"):
            trained, weight = self._trained(start, number) if self._is_drawn(number) else (start, 0)
        mean = yield from self._mean(flat(trained) - flat(start), weight, number)
        params = shaped(flat(start) + mean, start)
        return {"params": params}, (yield from self._metrics(params, number))

    def _rng(self, number: int, *labels: int) -> np.random.Generator:
        return np.random.default_rng([self._train.seed or 0, number, *labels])

    @property
    def _position(self) -> int:
        sites, name = self._pool.sites, self._pool.party.name
        return sites.index(name) if name else len(sites)

    def _is_drawn(self, number: int) -> bool:
        order = self._rng(number).permutation(len(self._pool.sites))
        return self._position in order[: self._train.cohort]

    def _trained(self, params: Params, number: int) -> tuple[Params, float]:
        """This site's weights after a round's steps, and how much they count."""
        if not (rows := len(self._examples)):
            return params, 0
        each = (self._count + self._scorer.count) / len(self._pool.sites)
        size = min(32 if each < 5000 else 256, rows)
        steps, rng = int(np.clip(each / size, 20, 100)), self._rng(number, 1, self._position)
        epochs = range(-(-steps * size // rows))
        order = np.concatenate([rng.choice(rows, min(rows, steps * size), False) for _ in epochs])
        rate = (self._train.learning_rate or 0.05) / (1 + number / 10)
        decay = flat({n: np.full(x.shape, x.ndim - 1) for n, x in params.items()}) * self._l2
        weights, velocity = flat(params), np.zeros(len(decay))
        for x, y in self._batches(order[: steps * size].reshape(steps, size)):
            gradient = flat(self._network.gradient(shaped(weights, params), x, y)) / size
            gradient *= 2 / max(math.sqrt(gradient @ gradient), 2)
            velocity = 0.9 * velocity + gradient + decay / self._count * weights
            weights = weights - rate * velocity
        return shaped(weights, params), rows

    def _batches(self, batches: Any) -> Any:
        """Yield each row of positions as examples. As many are fetched at once as fit 128 MB."""
        at_once = max(2**24 // (batches.shape[1] * (self._network.inputs + 1)), 1)
        for start in range(0, len(batches), at_once):
            rows, places = np.unique(batches[start : start + at_once], return_inverse=True)
            x, y = map(np.concatenate, zip(*self._examples.at(rows), strict=True))
            yield from ((x[batch], y[batch]) for batch in places.reshape(-1, batches.shape[1]))

    def _mean(self, update: Numbers, weight: float, number: int) -> Steps[Numbers]:
        """The weighted mean, on a grid that the sum of the sites' largest entries sets."""
        sent: Any = slice(None)
        bits, sites, size = 40, len(self._pool.sites), len(update)
        if self._train.compress:
            bits, count = 8 if self._pool.rules.threshold else 4, round(_SHARE_SENT * size)
            sent = self._rng(number, 2).permutation(size)[: max(count, _LEAST_SENT)]
        own = weight * update[sent]
        (totals,) = yield from summed(np.array([weight, abs(own).max()], float))
        if not np.isfinite(totals).all():
            raise CoveyError("the model's weights grew without bound. Lower `learning_rate`.")
        mean, (mass, reach) = np.zeros(size), totals
        if mass and reach:
            step = 1.001 * reach / (2 ** (bits - 1) * sites)
            codes = np.floor(own / step + self._rng(number, 3, self._position).random(len(own)))
            width = ((2 ** (bits - 1) + 1) * sites).bit_length() + 1
            (total,) = yield from summed(codes.astype(np.int64), bits=width)
            mean[sent] = total * (step / mass * size / len(own))
        return mean

    def _metrics(self, params: Params, number: int) -> Steps[Metrics]:
        done, alone = self._alone
        for later in range(done + 1, (number + 1) * bool(self._scorer.count)):
            self._alone = later, (alone := self._trained(alone, later)[0])
        losses = (
            self._network.losses(self._network.apply(params, x), y) for x, y in self._examples
        )
        (loss,), scores = yield from together(
            summed(np.array(sum(map(np.sum, losses)), float)), self._scorer.scores(params, alone)
        )
        return dict({"train_loss": float(loss) / self._count} | scores)


class PrivateAveraging(Averaging):
    """The same with DP-SGD (Abadi et al. 2016). No count of rows is known, and no loss leaves."""

    name = "federated averaging with DP-SGD"
    rounds = 30

    def _trained(self, params: Params, number: int) -> tuple[Params, float]:
        pool, weights, seen = self._pool, flat(params), 0.0
        noise = pool.rules.noise
        assert noise
        # The less noise there is, the longer the steps that it allows.
        usual = min(max(noise.epsilon, 1), 3) / (4 if len(params) > 2 else 2)
        rate = (self._train.learning_rate or usual) / (1 + number / 10)
        clip = math.sqrt(1 - _COUNT_REACH**-2)
        for step in range(1, PRIVATE_STEPS + 1):
            sample = pool.stream().sample(len(self._examples), PRIVATE_RATE)
            total, now = np.zeros(len(weights)), shaped(weights, params)
            for x, y in self._examples.at(sample):
                total += flat(self._network.gradient(now, x, y, clip))
            both = np.append(total, len(sample) / _COUNT_REACH)  # which one row moves by at most 1
            (both,) = pool.noised([(both, 1)], PRIVATE_RATE)
            seen += both[-1] * _COUNT_REACH
            doubt = noise.multiplier * _COUNT_REACH / math.sqrt(step)  # of the samples' mean size
            weights = weights - rate * both[:-1] / max(seen / step, doubt, 1)
        return shaped(weights, params), max(round(seen), 1)

    def _metrics(self, params: Params, number: int) -> Steps[Metrics]:
        return self._scorer.scores(params, None)
