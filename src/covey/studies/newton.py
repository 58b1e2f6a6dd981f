"""Newton's method for a table's linear or logistic model, which gives the pooled fit itself.

It minimises the sum of the rows' losses and l2 / 2 times the squared weights. After a step that
raised that, it goes half the way back. Each site also fits a model of its own rows alone. The run
ends when the pooled fit and all of those have converged.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.algorithms.newton import solved
from covey.analytics.pools import Pool, zeros
from covey.ir.trees import Array
from covey.language import Value
from covey.runtime.contract import DONE
from covey.studies.network import Network, Params
from covey.tables.splits import USED

# A fit has converged when a step promises to lower its objective by less than this share. That step
# is still taken, and leaves an error below what float32 can hold.
_TOLERANCE = 1e-9


class Newton:
    """A fit is a dict of `params`, and of the `best` so far with their `objective`.

    `first` is a fit before any step, and `state` the server's first state.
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
        is_moving = cv.value(np.False_, cv.CLIENTS)
        if alone is not None:
            derivatives = self._derivatives(pool, alone["params"])
            alone, is_moving = cv.map(self._stepped, alone, derivatives)
        derivatives, moving = pool.sum(
            cv.map(lambda d, m: (d, m.astype(np.float64)), own, is_moving)
        )
        shared, is_moving = cv.map(self._stepped, shared, derivatives)
        done = cv.map(lambda pooled, sites: ~pooled & (sites < 0.5), is_moving, moving)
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
        """The fit after one step, and whether it has yet to converge."""
        (loss, gradient, upper), params = derivatives, fit["params"]
        w = jnp.append(params["weights_0"], params["bias_0"]).astype(np.float64)
        hessian = jnp.zeros((self._size, self._size)).at[np.triu_indices(self._size)].set(upper)
        hessian += jnp.triu(hessian, 1).T + np.diag(self._penalty)
        objective = loss + (self._penalty * w * w).sum() / 2
        is_better = objective <= fit["objective"] * (1 + 1e-6)
        ahead = w - solved(hessian, gradient + self._penalty * w, np.float32)
        promised = (gradient + self._penalty * w) @ (w - ahead) / 2
        is_moving = ~(is_better & (promised <= _TOLERANCE * (1 + objective)))
        new = jnp.where(is_better, ahead, (w + fit["best"]) / 2).astype(np.float32)
        new = new.reshape(-1, self._network.outputs)
        return {
            "params": {"weights_0": new[:-1], "bias_0": new[-1]},
            "best": jnp.where(is_better, w, fit["best"]),
            "objective": jnp.where(is_better, objective, fit["objective"]),
        }, is_moving
