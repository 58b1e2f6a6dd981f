"""Scoring a job's model: on rows that the server holds, or on each client's own."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from covey import language as cv
from covey import types
from covey.algorithms import Training
from covey.algorithms.algorithm import Algorithm
from covey.compiler import compile_program
from covey.compiler.plan import Plan, known_bytes
from covey.data import Clients, datasets
from covey.data.columns import Columns, read_columns, reading
from covey.data.generators import Generators
from covey.data.lazy_data import PROBES
from covey.data.table import Table
from covey.errors import CoveyError, mistake
from covey.federation.messages import Purpose
from covey.ir import trees
from covey.ir.outcome import Outcome, names_by_reason, reason_for, warn_of_failures
from covey.ir.trees import Array
from covey.job.contract import BY_CLIENT
from covey.job.scoring import ByTheModel, Metrics, Scoring, Tally
from covey.language import Value
from covey.language.tracing import trace
from covey.models import trials
from covey.types import CLIENTS, SERVER, Federated, Tensor, Type
from covey.types.analysis import tensors, with_leaves

_BATCH_AT_SERVER = 500
_BATCH_AT_CLIENTS = 16  # each size up to this may need compiling
Scores = dict[str, float | None]


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores that `cv.evaluate` gives, by name. An undefined score is None.

    `pooled` is over all rows together, `mean` over clients, and `worst_decile` over the worst tenth
    of clients. `clients` has the scores and the `rows` of each client that has test rows.
    """

    pooled: Scores
    mean: Scores
    worst_decile: Scores
    clients: dict[str, Scores]

    def __repr__(self) -> str:
        table = {"pooled": self.pooled, "mean": self.mean, "worst decile": self.worst_decile}
        lines = [f"{f'{len(self.clients)} clients':14}" + "".join(f"{n:>12}" for n in self.pooled)]
        for title, scores in table.items():
            cells = (f"{'-' if x is None else f'{x:.4g}':>12}" for x in scores.values())
            lines.append(f"{title:14}" + "".join(cells))
        return "\n".join(lines)


_ExplainGaps = Callable[[list[dict[str, float]]], None]


@dataclass(frozen=True)
class Request:
    """What to score, and as which `purpose`. `times` is how often, as for `trials.on`'s turns."""

    algorithm: Algorithm
    rows: Clients
    metrics: Metrics | None
    purpose: Purpose = "test"
    with_auc: bool = False
    times: float | None = 1

    def trying(self) -> AbstractContextManager[None]:
        return trials.on(self.rows, turns=self.times and self.times * len(self.rows))

    def scoring(self) -> Scoring | ByTheModel:
        purpose = self.purpose
        if self.algorithm.model is None:
            raise mistake(f"{purpose} data needs a model", "Give the algorithm one, with model=.")
        if not self.rows.table.bounds[-1]:
            advice = f"Leave {purpose}= out to train without it."
            raise mistake(f"the {purpose} data has no rows", advice)
        if self.algorithm.model.scoring:
            return ByTheModel(self.algorithm.model, bool(self.metrics))
        with self.trying():
            return Scoring(self.algorithm.model, self.rows, self.metrics, self.with_auc)


@dataclass(frozen=True, eq=False)
class Evaluator(abc.ABC):
    """A job's validation or test: a plan that runs after a round, as the round's own plan does.

    The plan gives totals, which `tally` turns into scores. `clients` names the clients that take
    part, and is empty for a test at the server.
    """

    plan: Plan
    tally: Tally
    _: KW_ONLY
    purpose: Purpose
    clients: Sequence[str] = ()
    table: Table | None = None  # of the test rows that the server holds
    explain_gaps: _ExplainGaps = lambda parties: None

    def server_inputs(self, state: list[Array]) -> list[Any]:
        return (
            state
            if self.table is None
            else self.plan.round.arguments(state, [], self.table.rows(0))
        )

    @property
    @abc.abstractmethod
    def names(self) -> list[str]:
        """The keys of the scores in the history."""

    @abc.abstractmethod
    def for_history(self, outcome: Outcome) -> dict[str, Any]:
        """What a run of the plan adds to the round's line of the history."""


class AtServer(Evaluator):
    """Scores the server's weights on rows that the server holds."""

    @classmethod
    def of(cls, request: Request, state: Type) -> "AtServer":
        algorithm, test, scoring = request.algorithm, request.rows, request.scoring()

        def totals(state: Value, rows: Value) -> Value:
            with request.trying():
                return scoring.totals(algorithm.weights_in(state), rows, _BATCH_AT_SERVER)

        parameters = [Federated(type, SERVER) for type in (state, types.Sequence(test.row))]
        plan = compile_program(trace(totals, parameters))
        return cls(
            plan,
            scoring.tally,
            purpose=request.purpose,
            table=test.table,
            explain_gaps=scoring.explain_gaps,
        )

    @property
    def names(self) -> list[str]:
        return [f"{self.purpose}_{name}" for name in self.tally.names]

    def for_history(self, outcome: Outcome) -> dict[str, Any]:
        if outcome.void:
            raise outcome.void
        totals = trees.unflatten(self.plan.program.result, map(np.asarray, outcome.outputs))
        scores = self.tally.of_party(totals)
        self.explain_gaps([scores])
        return dict(zip(self.names, scores.values(), strict=True))


class AtClients(Evaluator):
    """Each client scores its own weights on its own rows.

    With `fine_tune`, it first trains them, and the plan takes the rows for that as a last argument.
    """

    @classmethod
    def of(
        cls,
        request: Request,
        states: tuple[Type, Type],
        like: Clients,
        fine_tune: Training | None = None,
    ) -> "AtClients":
        algorithm, test, scoring = request.algorithm, request.rows, request.scoring()

        def totals(state: Value, own: Value, rows: Value, *train: Value) -> Value:
            weights = cv.broadcast(algorithm.weights_in(state))
            if algorithm.own_weights:
                weights = cv.map(algorithm.own_weights, weights, own)
            if (trainer := algorithm.model and algorithm.model.trainer) and trainer.first_state:
                weights |= {name: own[name] for name in trainer.first_state}
            if fine_tune:
                with trials.on(like, turns=len(test)):
                    weights = fine_tune.train(weights | {"round": 1}, train[0])
            with request.trying():
                return scoring.totals(weights, rows, _BATCH_AT_CLIENTS)

        placed = map(Federated, states, (SERVER, CLIENTS))
        parameters = [*placed, test.type, *[like.type] * bool(fine_tune)]
        plan = compile_program(trace(totals, parameters))
        return cls(
            plan,
            scoring.tally,
            purpose=request.purpose,
            clients=test.names,
            explain_gaps=scoring.explain_gaps,
        )

    @property
    def names(self) -> list[str]:
        kinds = ("", "_mean", "_worst_decile")
        return [f"{self.purpose}_{name}{kind}" for kind in kinds for name in self.tally.names]

    def summary(self, outcome: Outcome) -> Evaluation:
        warn_of_failures(outcome, self.clients)
        tally, result = self.tally, self.plan.program.result
        totals = {
            self.clients[position]: trees.unflatten(result, arrays)
            for position, arrays in enumerate(zip(*outcome.outputs, strict=True))
            if position not in outcome.left_out
        }
        totals = {name: party for name, party in totals.items() if party["loss"][1]}
        if not totals:
            raise mistake("no client with labelled rows could be scored")
        each = {name: tally.of_party(party) for name, party in totals.items()}
        self.explain_gaps(list(each.values()))
        columns = {name: np.array([s[name] for s in each.values()]) for name in tally.names}
        by_loss = -np.nan_to_num(columns["loss"], nan=np.inf)
        mean, worst = {}, {}
        for name, column in columns.items():
            # An undefined score is passed over. A loss of NaN is a fault, and shows.
            counts = ~np.isnan(column) | (name == "loss")
            ranks = column if name in tally.scores else by_loss
            order = np.argsort(ranks[counts], kind="stable")
            mean[name] = _mean(column[counts])
            worst[name] = _mean(column[counts][order[: math.ceil(len(order) / 10)]])
        return Evaluation(
            _defined(tally.pooled(list(totals.values()))),
            _defined(mean),
            _defined(worst),
            {
                name: _defined(s) | {"rows": int(np.nan_to_num(totals[name]["rows"]))}
                for name, s in each.items()
            },
        )

    def for_history(self, outcome: Outcome) -> dict[str, Any]:
        """The scores for the history. They are None if no real site gave any."""
        values: list[float | None] = [None] * len(self.names)
        each = {}
        if not outcome.void:
            each = (found := self.summary(outcome)).clients
            values = [*found.pooled.values(), *found.mean.values(), *found.worst_decile.values()]
        failures = ((self.clients[p], reason_for(e)) for p, e in sorted(outcome.left_out.items()))
        missing = {
            f"{self.purpose}_left_out": len(outcome.left_out),
            f"{self.purpose}_reasons": names_by_reason(failures),
        }
        scores = dict(zip(self.names, values, strict=True)) | {BY_CLIENT: each}
        sent = known_bytes(self.plan.program.outputs)
        scores[f"{self.purpose}_bytes_up"] = sent * (len(self.clients) - len(outcome.left_out))
        scores[f"{self.purpose}_bytes_down"] = outcome.bytes_down
        return scores | (missing if outcome.left_out else {})


def _mean(values: Array) -> float:
    return float(values.mean()) if len(values) else math.nan


def _defined(scores: Mapping[str, float]) -> Scores:
    return {name: value if math.isfinite(value) else None for name, value in scores.items()}


def read_test_data(test: Any, like: Clients, purpose: Purpose = "test") -> Clients:
    """Reads `test` as clients, with its fields checked against `like` and put in that order."""
    if not isinstance(test, Clients):
        with reading(what := f"the {purpose} data"):
            test = _collated(test, like.loader and like.loader.collate, purpose)
        read = read_columns(test, what)
        test = Clients(read.row, ["server"], Table.joining([read.arrays]), read.headers)
    test = test.drawn_once()
    try:
        given = Columns(test.row, list(test.table.columns), test.headers)
        columns = given.in_order_of(like.row, like.headers)
        pairs = zip(tensors(columns.row), tensors(like.row), strict=True)
        wanted = with_leaves(like.row, (Tensor(a.dtype, b.shape) for a, b in pairs))
        if len(columns) and (reason := wanted.refusal(columns.row)):
            raise CoveyError(reason)
    except CoveyError as error:
        raise mistake(f"the {purpose} data's rows are not like the clients'", str(error)) from None
    table = Table(tuple(columns.arrays), test.table.bounds)
    clients: Clients = test
    row = wanted if test.loader and test.loader.collate else columns.row
    return replace(clients, row=row, table=table, headers=like.headers)


def _collated(data: Any, collate: Any, purpose: Purpose) -> Any:
    """A data set or list with the clients' `collate`, or a `DataLoader`'s with its own."""
    if (own := datasets.of_loader(data)) is not data or not collate:
        return own
    parts = data.values() if isinstance(data, dict) else data if isinstance(data, tuple) else [data]
    if all(hasattr(part, "dtype") and part.dtype != object for part in parts):
        return data  # which is a batch already
    collated = datasets.Collated(data, collate)
    with Generators(collated).seeded(0):
        items = collated.fetched(datasets.spread(len(collated), PROBES).tolist())
    with Generators(collated).watched() as has_drawn:
        if items and collated.batch(items) is not None and has_drawn():
            raise CoveyError(
                "The clients' `collate` draws random numbers, as mixup does, which would change "
                f"the scores. Say how to batch it: {purpose}=DataLoader(dataset, collate_fn=...)."
            )
    return collated
