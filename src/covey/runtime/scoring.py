"""Scoring weights on one party's rows, as totals that can be pooled over parties."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from covey import language as cv
from covey.data import Clients
from covey.data.labels import rows_in
from covey.errors import CoveyError, mistake, warn
from covey.ir import trees
from covey.ir.outcome import reason_for, traceback_of
from covey.ir.trees import Array
from covey.language import Value
from covey.language.values import member_of, placement_of
from covey.models.model import Model, split_batch
from covey.runtime.scores import choose_score, labels_of
from covey.runtime.tally import Tally

_RESERVED = ("loss", "rows")


@dataclass(frozen=True)
class Totalled:
    """Metrics in portable code. `finish` makes them from the sum of `totals(outputs, y)`."""

    names: list[str]
    totals: Callable[[Any, Any], Any]
    finish: Callable[[Any], dict[str, Array]]


Metrics = Mapping[str, Callable[[Any, Any], Any]] | Totalled


class Scoring:
    """Gives `loss`, `accuracy` or `r2` where the labels allow one, and the user's metrics."""

    def __init__(self, model: Model, test: Clients, metrics: Metrics | None) -> None:
        self._totalled = metrics if isinstance(metrics, Totalled) else None
        metrics = {} if metrics is None or isinstance(metrics, Totalled) else metrics
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise mistake("`metrics` must be a dict of functions, each metric(outputs, y)")
        if taken := metrics.keys() & _RESERVED:
            raise mistake(f"`{min(taken)}` is reported already", "Give the metric another name.")
        self._model, self._metrics = model, {str(name): f for name, f in metrics.items()}
        score = choose_score(model, model.output_type(test.row), labels_of(test))
        self._score = score if score and score.name not in metrics else None
        own = self._totalled.names if self._totalled else list(self._metrics)
        self.tally = Tally([self._score.name] if self._score else [], own)
        self._raised: dict[str, Exception] = {}
        self._told: set[str] = set()

    def totals(self, weights: Any, rows: Value, batch_size: int) -> Value:
        """In a program, the totals of `weights` on `rows`, wherever those are."""

        def measure(batch: Any, weights: Any, key: Array, zero: Array) -> Any:
            params, buffers = weights["params"], weights["buffers"]
            result = self._model.forward(params, buffers, batch, key, training=False)
            outputs, y, count = result.outputs, split_batch(batch)[1], zero + rows_in(batch)
            total, weight = result._replace(loss=zero + result.loss).pooled(count)
            sums = {"loss": (total, zero + weight), "rows": count}
            if score := self._score:
                own = result.accuracy if score.name == "accuracy" else None
                sums[score.name] = tuple(zero + x for x in own or score.totals(outputs, y))
            if self._totalled:
                sums["own"] = jax.tree.map(lambda x: zero + x, self._totalled.totals(outputs, y))
            return sums, (outputs, y) if self._metrics else ()

        def add(totals: Any, measured: Any) -> Any:
            return jax.tree.map(lambda a, b: a + b, totals, measured[0])

        key = cv.key(placement_of(rows) or cv.SERVER)
        measured = cv.sequence_map(
            measure, cv.batches(rows, batch_size), weights, key, np.float64(0)
        )
        sums = member_of(measured).parts[0].parts[0]
        totals = cv.reduce(add, trees.unflatten(sums, itertools.repeat(0.0)), measured)
        if totalled := self._totalled:
            own = cv.map(lambda t: {n: (x, 0) for n, x in totalled.finish(t).items()}, totals.own)
            return cv.zip({"loss": totals.loss, "rows": totals.rows, **own})
        if not self._metrics:
            return totals
        returns = trees.type_of({name: np.zeros(2) for name in self._metrics})

        @cv.python(member_of(measured), returns=returns)
        def metrics(measured: list[Any]) -> dict[str, Array]:
            return self._own_metrics(measured)

        return cv.zip({**totals, **cv.map(metrics, measured)})

    def explain_gaps(self, parties: list[dict[str, float]]) -> None:
        """Say once that a metric raised. If it gave a number nowhere, that is an error."""
        while self._raised:
            name, error = self._raised.popitem()
            cause = reason_for(error), traceback_of(error)
            if all(np.isnan(scores[name]) for scores in parties):
                raise mistake(f"the metric `{name}` failed", *cause) from error
            if name not in self._told:
                self._told.add(name)
                warn("\n".join([f"`{name}` is undefined at some clients", *cause]))

    def _own_metrics(self, measured: list[Any]) -> dict[str, Array]:
        """Each metric's mean, and how many numbers that is of, or 0 if the metric gave just one."""
        if not measured:
            return {name: np.zeros(2) for name in self._metrics}
        results = {}
        for name, metric in self._metrics.items():
            outputs, y = jax.tree.map(
                lambda *parts: np.concatenate(parts), *(m[1] for m in measured)
            )
            try:
                values, rows = np.asarray(metric(outputs, y)), rows_in(y)
            except Exception as error:  # as many do at a client that lacks a class
                self._raised.setdefault(name, error)
                results[name] = np.array([np.nan, 0])
                continue
            crossed = values.shape == (rows, rows) != np.shape(y) and rows > 1
            if values.dtype.kind not in "biuf" or values.shape[:1] not in ((), (rows,)) or crossed:
                raise CoveyError(
                    f"the metric `{name}` gave {values.dtype}{list(values.shape)}, and not one "
                    "number or numbers for each example. Shapes (n, 1) and (n,) give (n, n)."
                )
            results[name] = np.array([values.mean(dtype=float), values.size * bool(values.ndim)])
        return results
