"""The algorithms that train a table's model.

A small linear or logistic model is fitted by Newton's method. Other models use federated averaging,
with settings that suit scaled inputs, and with DP-SGD if the job has an epsilon.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import aggregators, algorithms
from covey import language as cv
from covey.algorithms.algorithm import Algorithm
from covey.algorithms.newton import solved
from covey.analytics.pools import MIN_CELL, Pool, checked_delta, masking_for, zeros
from covey.ir.trees import Array
from covey.job.contract import DONE
from covey.language import Value
from covey.models import Model, from_jax
from covey.tabular.cells import USED
from covey.tabular.network import Network, Params, scored
from covey.tabular.spec import Spec
from covey.tabular.summary import Summary

ALONE = "alone"
_MOST_FOR_NEWTON = 512  # parameters
_NEWTON_WORK = 3e10  # rows times squared parameters
# The pooled fit has converged when a step promises to lower its objective by less than this share.
# That step is still taken, and leaves an error below what float32 can hold.
_TOLERANCE = 1e-9
# The sites' own fits only give scores, and one of a single class would improve for ever.
_OWN_TOLERANCE = 1e-3


class Newton:
    """Newton's method for a linear or logistic model, which gives the fit of the pooled rows.

    It minimises the sum of the rows' losses and l2 / 2 times the squared weights. After a step that
    raised that, it goes half the way back. If rows are held out, each site also fits a model to its
    own rows alone. The run ends when all of these fits have converged.

    A fit is a dict of `params`, and of the `best` so far with their `objective`. `first` is a fit
    before any step, and `state` the server's first state.
    """

    name = "Newton's method"

    def __init__(self, network: Network, l2: float) -> None:
        self._network, self._size = network, (network.inputs + 1) * network.outputs
        self._penalty = l2 * (np.arange(self._size) < self._size - network.outputs)
        params = network.first_params([], 0)
        self.first = {
            "params": params,
            "best": np.zeros(self._size),
            "objective": np.float64(np.inf),
        }
        self.state = self.first | {DONE: np.False_}

    def step(self, pool: Pool, shared: Value, alone: Value | None) -> tuple[Any, Value | None]:
        own = self._derivatives(pool, cv.broadcast(shared["params"]))
        own_gain = cv.value(np.float64(0), cv.CLIENTS)
        if alone is not None:
            derivatives = self._derivatives(pool, alone["params"])
            alone, own_gain = cv.map(self._stepped, alone, derivatives)
        derivatives, own_gains = pool.sum(cv.zip((own, own_gain)))
        shared, gain = cv.map(self._stepped, shared, derivatives)
        done = cv.map(_has_converged, gain, own_gains)
        return {**shared, DONE: done}, alone

    def _derivatives(self, pool: Pool, params: Value) -> Value:
        """The loss of the training rows, its gradient, and the upper half of its Hessian."""
        network, size = self._network, self._size

        def add(total: Any, batch: Any, is_real: Array, params: Params) -> Any:
            (x, y), ones = batch, jnp.ones((len(is_real), 1), np.float32)
            outputs, x = network.apply(params, x), jnp.concatenate([network.encoded(x), ones], 1)
            counts = (is_real & (y["role"] == USED)).astype(np.float32)
            loss, slopes = jax.vmap(jax.value_and_grad(network.losses))(outputs, y["value"])
            bends = (
                jax.vmap(jax.hessian(network.losses))(outputs, y["value"]) * counts[:, None, None]
            )
            weighted = bends[..., None] * x[:, None, None]
            hessian = jnp.einsum("ni,nabj->iajb", x, weighted).reshape(size, size)
            terms = (
                (loss.astype(np.float64) * counts).sum(),
                (x.T @ (slopes * counts[:, None])).ravel(),
            )
            return jax.tree.map(jnp.add, total, (*terms, hessian))

        zero = tuple(zeros(*[size] * rank, dtype=np.float64) for rank in range(3))
        halved = lambda total: (*total[:2], total[2][np.triu_indices(size)])  # noqa: E731
        return cv.map(halved, pool.totals(add, zero, params))

    def _stepped(self, fit: Any, derivatives: Any) -> Any:
        """The fit after one step, and the share by which its objective may yet fall."""
        (loss, gradient, upper), params = derivatives, fit["params"]
        w = jnp.append(params["weights_0"], params["bias_0"]).astype(np.float64)
        hessian = jnp.zeros((self._size, self._size)).at[np.triu_indices(self._size)].set(upper)
        hessian += jnp.triu(hessian, 1).T + np.diag(self._penalty)
        objective = loss + (self._penalty * w * w).sum() / 2
        is_better = objective <= fit["objective"] * (1 + 1e-6)
        ahead = w - solved(hessian, gradient + self._penalty * w, np.float32)
        promised = (gradient + self._penalty * w) @ (w - ahead) / 2
        gain = jnp.nan_to_num(jnp.where(is_better, promised / (1 + objective), 1), nan=1.0)
        new = jnp.where(is_better, ahead, (w + fit["best"]) / 2).astype(np.float32)
        new = new.reshape(-1, self._network.outputs)
        return {
            "params": {"weights_0": new[:-1], "bias_0": new[-1]},
            "best": jnp.where(is_better, w, fit["best"]),
            "objective": jnp.where(is_better, objective, fit["objective"]),
        }, gain


def _has_converged(gain: Array, own_gains: Array) -> Array:
    return (gain <= _TOLERANCE) & (own_gains <= _OWN_TOLERANCE)


@dataclass(frozen=True)
class Fitting:
    """A chosen algorithm, with its name for reports and its default number of rounds."""

    algorithm: Algorithm
    method: str
    rounds: int


def fitting_for(spec: Spec, network: Network, found: Summary | None) -> Fitting:
    """Choose how to train the model. With no summary of the rows, training is by DP-SGD."""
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
    """FedAvg with the same number of steps at every site, weighted by each one's training rows."""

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
    """Wrap `method` so that each round takes a step and scores the result.

    With held-out rows, each site also trains a model alone, and sends only that model's scores.
    """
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
