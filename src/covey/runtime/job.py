"""A job: an algorithm, its data, and how long and with whom to run it."""

import inspect
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.algorithms import Algorithm
from covey.compiler import compile_program
from covey.data import Clients
from covey.errors import CoveyError, mistake, whole_number
from covey.ir import randomness, trees
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.language import Value
from covey.language.operands import common_placement, conform, gather
from covey.language.tracing import trace
from covey.runtime.evaluation import Evaluation
from covey.types import CLIENTS, SERVER, Federated, Placement, Struct, Type
from covey.types.analysis import ALL_REAL, leaves, tensors

# What the round loop itself writes in a line of the history.
RESERVED = frozenset(
    {"round", "seconds", "clients", "bytes_up", "bytes_down", "left_out", "reasons", "skipped"}
)


class Job:
    """`rounds` rounds of `algorithm`, each with `cohort` clients drawn at random, or with all.

    With `patience`, it stops once so many rounds in a row have not lowered the best loss.
    Building a job traces and compiles its round, so mistakes show before anything runs.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        clients: Clients,
        rounds: int,
        *,
        cohort: int | None = None,
        seed: int = 0,
        test: Any = None,
        patience: int | None = None,
    ) -> None:
        if not isinstance(algorithm, Algorithm):
            raise mistake("a job takes an algorithm first", "Make one with cv.algorithms.fedavg.")
        if not isinstance(clients, Clients):
            advice = "Make them with cv.data.from_clients, cv.data.iid or cv.data.dirichlet."
            raise mistake(f"a job takes clients second, not a {type(clients).__name__}", advice)
        self.algorithm, self.clients = algorithm, clients
        self.rounds = whole_number("rounds", rounds)
        self.seed = whole_number("seed", seed, least=0)
        self.cohort = len(clients) if cohort is None else whole_number("cohort", cohort)
        if self.cohort > len(clients):
            raise mistake(
                f"cannot draw a cohort of {cohort} from {len(clients)} clients",
                "Lower `cohort`, or leave it out to use every client in every round.",
            )
        self.state_type, self.initial_state = _read_state(algorithm.state, "state")
        self.client_state_type, self.initial_client_state = _read_state(
            algorithm.client_state, "client_state"
        )
        if algorithm.model and not (type(algorithm.state) is dict and "params" in algorithm.state):
            raise mistake('an algorithm with a model needs a dict with "params" as its state')
        state, client_state = Federated(self.state_type, SERVER), self.client_state_type
        traced = trace(self._round, [state, Federated(client_state, CLIENTS), clients.type])
        self.program = replace(traced, name="one round")
        self.plan = compile_program(self.program)
        self.evaluation = None
        if test is not None:
            if algorithm.model is None:
                raise mistake("test data needs a model", "Give the algorithm one, with model=.")
            self.evaluation = Evaluation(algorithm.model, self.state_type, test)
        self.patience = None if patience is None else whole_number("patience", patience)
        metrics = dict(leaves(self.program.result.parts[-1]))
        if patience and test is None and "train_loss" not in metrics:
            advice = "Give the job test data, or have the round report `train_loss`."
            raise mistake("`patience` needs a loss to watch", advice)

    def round_seed(self, round: int) -> Seeds:
        return randomness.derive(randomness.root_seed(self.seed), round)

    def sample(self, round: int) -> NDArray[np.int64]:
        """The positions of a round's clients, which depend on the seed and the round alone."""
        rng = np.random.default_rng(int(self.round_seed(round)))
        return np.sort(rng.choice(len(self.clients), self.cohort, replace=False))

    def _round(self, state: Value, client_state: Value, rows: Value) -> Any:
        stateful = self.algorithm.client_state is not None
        names = "state, client_state" if stateful else "state"
        result = _call_round(self.algorithm.round, names, state, *[client_state] * stateful, rows)
        if not isinstance(result, tuple) or len(result) != 2 + stateful:
            raise mistake(f"a round must return ({names}, metrics)", "The metrics may be {}.")
        return (
            _next_state(result[0], self.state_type, SERVER, "state"),
            _next_state(result[1], self.client_state_type, CLIENTS, "client_state")
            if stateful
            else client_state,
            _metrics(result[-1]),
        )


def _call_round(round: Any, names: str, *args: Value) -> Any:
    try:
        inspect.signature(round).bind(*args)
    except TypeError:
        raise mistake(f"this algorithm's round must be a function of ({names}, rows)") from None
    return round(*args)


def _read_state(state: Any, name: str) -> tuple[Type, list[Array]]:
    try:
        type, parts = trees.describe(state, trees.tensor_type)
    except CoveyError as error:
        raise mistake(f"cannot start from this `{name}`", str(error)) from None
    return type, [np.array(x, t.numpy) for x, t in zip(parts, tensors(type), strict=True)]


def _next_state(value: Any, type: Type, placement: Placement, name: str) -> Value:
    what = f"a round must return a `{name}` of the type and placement that it started with"
    if (found := common_placement(value, "return")) not in (None, placement):
        advice = "Move it with cv.broadcast, or with an aggregation such as cv.mean."
        raise mistake(what, f"This one is at the {str(found).lower()}.", advice)
    return conform(value, type, placement, what)


def _metrics(metrics: Any) -> Value:
    if common_placement(metrics, "return") is CLIENTS:
        advice = "Bring them to the server first, with cv.mean or cv.sum."
        raise mistake("a round's metrics are still at the clients", advice)
    value = gather(metrics, SERVER)
    (member,) = value.type.parts
    if not isinstance(member, Struct) or None in member.names:
        raise mistake(f"a round's metrics must be a dict, not {member}")
    if taken := RESERVED.intersection(member.names):
        raise mistake(f"the history already has `{min(taken)}`", "Give the metric another name.")
    if reason := ALL_REAL.refusal(member):
        raise mistake("cannot record these metrics", reason)
    return value
