"""The algorithm that trains a table's model, with settings that suit scaled inputs."""

from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from covey import aggregators, algorithms
from covey import language as cv
from covey.algorithms.algorithm import Algorithm
from covey.analytics.pools import MIN_CELL, Pool, checked_delta, masking_for, zeros
from covey.ir.trees import Array
from covey.language import Value
from covey.models import Model, from_jax
from covey.studies.network import Network
from covey.studies.newton import Newton
from covey.studies.scores import scored
from covey.studies.spec import Spec
from covey.tables.splits import USED
from covey.tables.summary import Summary

ALONE = "alone"
_MOST_FOR_NEWTON = 512  # parameters
_NEWTON_WORK = 3e10  # rows times squared parameters


@dataclass(frozen=True)
class Fitting:
    """`method` is in words, and `rounds` is the most that it needs."""

    algorithm: Algorithm
    method: str
    rounds: int


def fitting_for(spec: Spec, network: Network, found: Summary | None) -> Fitting:
    """With no summary of the rows, it is differentially private."""
    hidden = [] if spec.model.kind != "mlp" else spec.model.hidden or [64]
    params = network.first_params(hidden, spec.train.seed or 0)
    model = from_jax(params, network.apply, network.training_losses)
    if found is None:
        return _private(spec, model, bool(hidden))
    size, train = sum(x.size for x in params.values()), spec.train
    is_small = size <= _MOST_FOR_NEWTON and found.rows * size**2 <= _NEWTON_WORK
    if is_small and not (hidden or train.compress or train.learning_rate or train.cohort):
        return _with_scores(spec, network, model, Newton(network, spec.model.l2), 25)
    return _with_scores(spec, network, model, _Averaging(spec, model, found), 50)


class _Averaging:
    """FedAvg with so many steps at every site, and updates weighted by its training rows."""

    name = "federated averaging"

    def __init__(self, spec: Spec, model: Model, found: Summary) -> None:
        each = (found.rows + found.held_out + found.unlabelled) / found.clients
        size = 32 if each < 5000 else 256
        rate = spec.train.learning_rate or 0.05

        def optimizer(round: Array) -> optax.GradientTransformation:
            return optax.chain(
                optax.clip_by_global_norm(2.0),
                optax.add_decayed_weights(spec.model.l2 / (each * found.clients), _is_weight),
                optax.sgd(rate / (1 + round / 10), momentum=0.9),
            )

        self._training = algorithms.Training(
            model,
            optimizer,
            batch_size=size,
            steps=int(np.clip(each / size, 20, 100)),
            aggregator=_aggregator(spec),
        )
        self.first = self.state = {"params": model.params, "round": np.int32(1)}

    def step(self, pool: Pool, shared: Value, alone: Value | None) -> tuple[Value, Value | None]:
        def count(total: Array, batch: Any, is_real: Array) -> Array:
            return total + (is_real & (batch[1]["role"] == USED)).sum()

        def update(fit: Value) -> Value:
            return self._training.train({**fit, "buffers": ()}, pool.rows).params - fit["params"]

        def moved(fit: Any, update: Any) -> Any:
            return {"params": optax.apply_updates(fit["params"], update), "round": fit["round"] + 1}

        mean = self._training.aggregator(update(cv.broadcast(shared)), pool.totals(count, zeros()))
        return cv.map(moved, shared, mean), None if alone is None else cv.map(
            moved, alone, update(alone)
        )


def _with_scores(
    spec: Spec, network: Network, model: Model, method: Newton | _Averaging, rounds: int
) -> Fitting:
    """A round takes a step, and then scores it. A site's model of its own rows never leaves it."""
    secure, has_tests = masking_for(spec.privacy.secure), spec.train.held_out > 0
    by_client = has_tests and (not secure if spec.train.by_client is None else spec.train.by_client)

    def one_round(state: Value, own: Value, rows: Value) -> Any:
        pool = Pool(rows, own[MIN_CELL], secure)
        fit = cv.zip({name: state[name] for name in method.first})
        fit, alone = method.step(pool, fit, own[ALONE] if has_tests else None)
        models = {"": cv.broadcast(fit["params"])}
        if alone is None:
            return fit, own, {"train_loss": scored(network, pool, models, False)["train_loss"]}
        models[f"{ALONE}_"] = alone["params"]
        return fit, {**own, ALONE: alone}, scored(network, pool, models, by_client)

    own = {MIN_CELL: np.int32(spec.privacy.min_cell)} | ({ALONE: method.first} if has_tests else {})
    algorithm = Algorithm(one_round, method.state, client_state=own, model=model)
    return Fitting(algorithm, method.name, rounds)


def _private(spec: Spec, model: Model, is_deep: bool) -> Fitting:
    privacy = spec.privacy
    steps = algorithms.dp_sgd(
        1.0, sample_rate=0.1, epsilon=privacy.epsilon, delta=checked_delta(privacy.delta)
    )
    assert privacy.epsilon
    # The less noise there is, the longer the steps that it allows.
    rate = spec.train.learning_rate or min(max(privacy.epsilon, 1), 3) / (4 if is_deep else 2)
    algorithm = algorithms.fedavg(
        model,
        lambda round: optax.sgd(rate / (1 + round / 10)),
        steps=5,
        privacy=steps,
        aggregator=_aggregator(spec),
    )
    return Fitting(algorithm, "federated averaging with DP-SGD", 30)


def _aggregator(spec: Spec) -> aggregators.Aggregator:
    steps: list[Any] = []
    if spec.train.compress:
        bits = (
            aggregators.quantize(8) if spec.privacy.secure else aggregators.quantize(4, rotate=True)
        )
        steps += [aggregators.sparsify(0.3, at_least=4096), bits]
    if masking := masking_for(spec.privacy.secure):
        steps.append(aggregators.secure(8.0, threshold=masking.least))
    return aggregators.chain(*steps)


def _is_weight(params: Any) -> Any:
    return jax.tree.map(lambda x: x.ndim > 1, params)
