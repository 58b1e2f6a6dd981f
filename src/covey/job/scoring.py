"""Computing a model's scores as totals that can be pooled."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.data import Clients
from covey.data.columns import rows_in
from covey.errors import CoveyError, mistake, warn
from covey.ir import trees
from covey.ir.checker import batch_of
from covey.ir.outcome import reason_for, traceback_of
from covey.ir.trees import Array
from covey.job.auc import AreaUnderCurve, auc
from covey.job.scores import choose_score, has_ragged_labels, labels_of, logits_in, require_classes
from covey.language import Value
from covey.language.body_tracing import DeclaredFunction
from covey.language.values import member_of, placement_of
from covey.models import trials
from covey.models.client_state import KEPT, unpacked
from covey.models.model import BatchResult, Model, split_batch
from covey.models.on_batches import KEY, after_module

_RESERVED = ("loss", "rows")


@dataclass(frozen=True)
class Totalled:
    """Metrics in portable code. `finish` computes them from the sum of `totals(outputs, y)`."""

    names: list[str]
    totals: Callable[[Any, Any], Any]
    finish: Callable[[Any], dict[str, Array]]


Metrics = Mapping[str, Callable[[Any, Any], Any]] | Totalled


class Scoring:
    """Computes a model's test totals: loss, accuracy or R² if one suits, and the user's metrics."""

    def __init__(
        self, model: Model, test: Clients, metrics: Metrics | None, with_auc: bool
    ) -> None:
        self._totalled = metrics if isinstance(metrics, Totalled) else None
        metrics = {} if metrics is None or isinstance(metrics, Totalled) else metrics
        if not isinstance(metrics, Mapping) or not all(map(callable, metrics.values())):
            raise mistake("`metrics` must be a dict of functions, each metric(outputs, y)")
        if taken := metrics.keys() & _RESERVED:
            raise mistake(f"`{min(taken)}` is reported already", "Give the metric another name.")
        self._model, self._metrics = model, {str(name): f for name, f in metrics.items()}
        score = choose_score(model, model.output_type(trials.concrete(test.row)), labels_of(test))
        seen = model.pytorch and model.pytorch.inspected(trials.example(test.row), False)
        if seen and has_ragged_labels(test.row):  # which only the loss can match with the outputs
            seen.changes_labels = "accuracy" in seen.outputs.type.names
            score = score if seen.changes_labels else None
        is_by_loss = score and score.name == "accuracy" and seen and seen.changes_labels
        self._needs_outputs = bool(
            score and not (is_by_loss and "accuracy" in seen.outputs.type.names)
        )
        self._score = score if score and score.name not in metrics else None
        own = self._totalled.names if self._totalled else list(self._metrics)
        self._has_auc = with_auc and "auc" not in own
        if self._has_auc:
            require_classes(model.output_type(trials.concrete(test.row)), labels_of(test))
            own = [*own, "auc"]
        self.tally = Tally([self._score.name] if self._score else [], own)
        self._raised: dict[str, Exception] = {}
        self._told: set[str] = set()

    def totals(self, weights: Any, rows: Value, batch_size: int) -> Value:
        """In a program, the totals of `weights` on `rows`, wherever those are."""

        def measure(batch: Any, weights: Any, key: Array, zero: Array) -> Any:
            params, buffers = weights["params"], weights["buffers"]
            result = self._model.forward(params, buffers, batch, key, training=False)
            return scored(result, split_batch(batch)[1], zero + rows_in(batch), zero)

        def scoring(result: BatchResult, _: Any, y: Any, rows: Any) -> Any:
            return scored(result, y, (zero := jnp.zeros((), np.float64)) + rows, zero)

        def scored(result: BatchResult, y: Any, count: Array, zero: Array) -> Any:
            outputs = result.outputs
            total, weight = result._replace(loss=zero + result.loss).pooled(count)
            sums = {"loss": (total, zero + weight), "rows": count}
            if score := self._score:
                own = result.accuracy if score.name == "accuracy" else None
                sums[score.name] = tuple(zero + x for x in own or score.totals(outputs, y))
            if self._totalled:
                sums["own"] = jax.tree.map(lambda x: zero + x, self._totalled.totals(outputs, y))
            return sums, (outputs, y) if self._metrics or self._has_auc else ()

        def add(totals: Any, measured: Any) -> Any:
            return jax.tree.map(lambda a, b: a + b, totals, measured[0])

        key = cv.key(placement_of(rows) or cv.SERVER)
        model, (row,), batches = self._model, member_of(rows).parts, cv.batches(rows, batch_size)
        work = trials.work(batch_size)
        if module := model.pytorch and model.pytorch.module_for(row, False, work, whole=True):
            weights = cv.zip({name: weights[name] for name in ("params", "buffers")})
            types = {"batch": batch_of(row), "weights": member_of(weights), "key": KEY}
            needs_outputs = bool(self.tally.own or self._needs_outputs)
            function = after_module(model, module, scoring, row, types, needs_outputs)
            measured = cv.sequence_map(function, batches, weights, key)
        else:
            measured = cv.sequence_map(measure, batches, weights, key, np.float64(0))
        sums = member_of(measured).parts[0].parts[0]
        totals = cv.reduce(add, trees.unflatten(sums, itertools.repeat(0.0)), measured)
        if totalled := self._totalled:
            own = cv.map(lambda t: {n: (x, 0) for n, x in totalled.finish(t).items()}, totals.own)
            return cv.zip({"loss": totals.loss, "rows": totals.rows, **own})
        if self._has_auc:
            pairs = cv.sequence_map(lambda m: (logits_in(m[1][0]), m[1][1]), measured)
            area = DeclaredFunction(auc, AreaUnderCurve.of(member_of(pairs)))
            totals = cv.zip({**totals, "auc": cv.map(area, pairs)})
        if not self._metrics:
            return totals
        returns = trees.type_of({name: np.zeros(2) for name in self._metrics})

        @cv.python(member_of(measured), returns=returns)
        def metrics(measured: list[Any]) -> dict[str, Array]:
            return self._own_metrics(measured)

        return cv.zip({**totals, **cv.map(metrics, measured)})

    def explain_gaps(self, parties: list[dict[str, float]]) -> None:
        """Warns once about each metric that raised, or raises if it gave a number at no party."""
        while self._raised:
            name, error = self._raised.popitem()
            cause = reason_for(error), traceback_of(error)
            if all(np.isnan(scores[name]) for scores in parties):
                raise mistake(f"the metric `{name}` failed", *cause) from error
            if name not in self._told:
                self._told.add(name)
                warn("\n".join([f"`{name}` is undefined at some clients", *cause]))

    def _own_metrics(self, measured: list[Any]) -> dict[str, Array]:
        """Each user metric's mean and count. The count is 0 for a metric that gives one number."""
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


class ByTheModel:
    """As `Scoring`, for a model that scores itself on all of a party's rows at once."""

    def __init__(self, model: Model, has_metrics: bool) -> None:
        assert model.scoring
        if has_metrics:
            raise mistake("this model scores itself", "Name its scores in `evaluate_metrics`.")
        self._model, self._function = model, model.scoring.function
        self.tally = Tally([], model.scoring.names)

    def totals(self, weights: Any, rows: Value, batch_size: int) -> Value:
        weights, batches = cv.zip(weights), cv.batches(rows, None)
        pair, names = np.zeros(2), self.tally.own
        blank = {"loss": tuple(pair), "rows": pair[0], **dict.fromkeys(names, pair)}

        @cv.python(member_of(weights), member_of(batches), returns=trees.type_of(blank))
        def evaluate(own: Any, batches: list[Any]) -> Any:
            if not batches:
                return blank
            given = self._model.weights(own["params"], own["buffers"])
            loss, count, found = self._function(given, batches[0], unpacked(own.get(KEPT, b"")))
            means = {name: np.array([found[name], count], float) for name in names}
            return {"loss": (float(loss) * count, count), "rows": count, **means}

        return cv.map(evaluate, weights, batches)

    def explain_gaps(self, parties: list[dict[str, float]]) -> None:
        """It has none, since a client that lacks a score is left out."""


@dataclass(frozen=True)
class Tally:
    """Turns totals into scores: `loss`, the built-in `scores`, and the user's `own` metrics."""

    scores: list[str]
    own: list[str]

    @property
    def names(self) -> list[str]:
        return ["loss", *self.scores, *self.own]

    def of_party(self, totals: Any) -> dict[str, float]:
        """The scores of one party that has rows."""
        return self._finished(totals) | {name: float(totals[name][0]) for name in self.own}

    def pooled(self, parties: list[Any]) -> dict[str, float]:
        """The scores of all rows together. A metric that gives one number per party is NaN."""
        scores = self._finished(jax.tree.map(lambda *parts: np.sum(parts, 0), *parties))
        for name in self.own:
            means, counts = np.array([party[name] for party in parties]).T
            scores[name] = float(np.average(means, weights=counts)) if counts.all() else np.nan
        return scores

    def _finished(self, totals: Any) -> dict[str, float]:
        return {
            name: float((_r2_of_totals if name == "r2" else _ratio)(*map(np.asarray, totals[name])))
            for name in ("loss", *self.scores)
        }


def _ratio(total: Array, count: Array) -> Array:
    return total / count if count else np.nan


def _r2_of_totals(error: Array, squares: Array, sums: Array, rows: Array) -> Array:
    spread = squares - np.square(sums).sum() / rows
    return 1 - error / spread if spread > 1e-12 * squares else np.nan
