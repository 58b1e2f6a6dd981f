"""A client's training in one round, by an Optax optimizer or by the user's own function.

Both start from `params`, `buffers` and `round`, and call `correct(gradient, params, context)` on
each gradient. Both return new `params` and `buffers`, `metrics`, the counts `rows` and `steps`, and
`gradient`, the mean of the gradients before their correction. If a batch may have no loss, as when
PyTorch ignores all its labels, `scored` counts the rows of the batches that have one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from covey import language as cv
from covey.algorithms.optimizers import Optimizer, in_dtypes_of, scaled, with_new_keys
from covey.backends.python import PythonBody
from covey.data.columns import rows_in
from covey.errors import CoveyError, mistake
from covey.ir.precision import precision_of
from covey.ir.trees import Array, type_of
from covey.language import Value
from covey.language.body_tracing import DeclaredFunction
from covey.language.values import member_of
from covey.models.client_state import KEPT, NoBytes
from covey.models.forms import Trainer
from covey.models.model import Model, split_batch
from covey.types import Struct

Correction = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class Descent:
    """The optimizer's part of a training loop, in local code. Plain training and DP-SGD use it."""

    optimizer: Callable[[Array], Optimizer]
    correct: Correction | None
    max_grad_norm: float | None = None

    def begin(self, start: Any, key: Array) -> Any:
        params = start["params"]
        moments = with_new_keys(self.optimizer(start["round"]).init(params), key)
        weights = {"params": params, "buffers": start["buffers"], "optimizer": moments}
        return weights | {"gradient": jax.tree.map(jnp.zeros_like, params), "steps": 0}

    def stepped(self, state: Any, gradient: Any, round: Array, context: Any, **extra: Any) -> Any:
        params = state["params"]
        corrected = self.correct(gradient, params, context) if self.correct else gradient
        if self.max_grad_norm is not None:  # as torch.nn.utils.clip_grad_norm_ does it
            norm = optax.tree.norm(optax.tree.cast(corrected, "float32"))
            corrected = scaled(corrected, jnp.minimum(self.max_grad_norm / (norm + 1e-6), 1))
        params, moments = self.optimizer(round).step(params, state["optimizer"], corrected, **extra)
        total = jax.tree.map(lambda a, b: a + b, state["gradient"], gradient)
        changed = {"params": params, "optimizer": moments, "gradient": total}
        return state | changed | {"steps": state["steps"] + 1}

    def end(self, state: Any) -> Any:
        steps = jnp.maximum(state["steps"], 1)
        mean = jax.tree.map(lambda total: total / steps, state["gradient"])
        return {name: state[name] for name in ("params", "buffers", "steps")} | {"gradient": mean}


def with_optimizer(
    model: Model, descent: Descent, start: Value, batches: Value, context: Any
) -> Value:
    def begin(start: Any, key: Array) -> Any:
        counts = dict.fromkeys(("rows", "scored") if model.may_lack_loss else ("rows",), 0)
        return descent.begin(start, key) | {"key": key, "loss": 0.0} | counts

    def step(state: Any, batch: Any, round: Array, context: Any) -> Any:
        key, next_key = jax.random.split(state["key"])
        rows = rows_in(batch)

        def objective(params: Any) -> tuple[Array, Any]:
            result = model.forward(params, state["buffers"], batch, key, training=True)
            return result.loss, (result.loss * (1 if result.is_sum else rows), result.buffers)

        (loss, (total, buffers)), gradient = jax.value_and_grad(objective, has_aux=True)(
            state["params"]
        )

        def value_fn(params: Any, **_: Any) -> Array:
            with precision_of(params, batch):  # as the optimizer's own is that of `params` alone
                return objective(params)[0]

        extra = {"value": loss, "value_fn": value_fn}
        new = descent.stepped(state, gradient, round, context, **extra)
        if model.may_lack_loss:  # a NaN from any other cause shows in the gradient too
            has_none = jnp.isnan(loss) & ~_has_gaps(split_batch(batch)[1])
            total = jnp.where(has_none, 0, total)
            new["scored"] = state["scored"] + jnp.where(has_none, 0, rows)
        totals = {"loss": state["loss"] + total, "rows": state["rows"] + rows}
        return in_dtypes_of(state, new | totals | {"buffers": buffers, "key": next_key})

    def end(state: Any) -> Any:
        counts = {name: state[name] for name in ("rows", "scored") if name in state}
        loss = state["loss"] / jnp.maximum(counts.get("scored", state["rows"]), 1)
        return descent.end(state) | counts | {"metrics": {"loss": loss}}

    first = cv.map(begin, start, cv.key(cv.CLIENTS))
    return cv.map(end, cv.reduce(step, first, batches, start["round"], context))


def _has_gaps(labels: Any) -> Array:
    """Whether some labels, but not all, are NaN. A loss that masks NaN labels would be finite."""
    missing = [jnp.isnan(part) for part in jax.tree.leaves(labels)]
    return jnp.array([part.any() & ~part.all() for part in missing], bool).any()


def weight_of_metrics(trained: Value) -> Value:
    return trained["scored" if "scored" in trained.keys() else "rows"]  # noqa: SIM118


def with_function(
    trainer: Trainer, start: Value, batches: Value, correct: Correction | None, context: Any
) -> Value:
    """Train with the user's function. `batches` has all of a client's rows as one batch, if any."""
    if correct and not trainer.takes("correct"):
        raise mistake(
            f"this algorithm works on each gradient, but `{trainer.name}` keeps those to itself",
            "Give it the argument `correct`, and step with correct(gradients, weights).",
            "Or use fedavg, and have it add the algorithm's term to its own loss.",
        )

    def untrained(start: Any) -> Any:
        gradient = jax.tree.map(np.zeros_like, start["params"])
        metrics = dict.fromkeys(trainer.metrics, 0.0)
        weights = {"params": start["params"], "buffers": start["buffers"]}
        weights |= {KEPT: start.get(KEPT, NoBytes())} if trainer.takes("state") else {}
        return weights | {"rows": 0, "steps": 0, "gradient": gradient, "metrics": metrics}

    def train(start: Any, batches: list[Any], key: Array, context: Any) -> Any:
        result = untrained(start)

        def corrected(gradient: Any, params: Any) -> Any:
            if correct is None:
                return gradient
            result["steps"] += 1
            result["gradient"] = jax.tree.map(np.add, result["gradient"], gradient)
            return correct(gradient, params, context)

        for data in batches:
            trained = trainer(start, data, int(key[1]) >> 1, corrected)
            if correct and not (steps := result["steps"]):
                raise CoveyError(f"`{trainer.name}` never called `correct`, which this needs")
            if correct:
                result["gradient"] = jax.tree.map(lambda total: total / steps, result["gradient"])
            result |= trained
        return result

    arguments = start, batches, cv.key(cv.CLIENTS), context
    result = type_of(untrained({"params": trainer.form.params, "buffers": trainer.form.buffers}))
    body = PythonBody(
        trainer.name, Struct.of(member_of(cv.zip(arguments)).parts), result, train, trainer.frozen
    )
    return cv.map(DeclaredFunction(train, body), *arguments)
