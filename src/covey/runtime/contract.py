"""What an algorithm's round must take and return, checked as it is traced."""

import inspect
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from covey import language as cv
from covey.algorithms import Algorithm
from covey.data import Clients
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.program import Program
from covey.ir.trees import Array
from covey.language import Value, totals
from covey.language.operands import common_placement, conform, gather
from covey.language.tracing import trace
from covey.types import CLIENTS, SERVER, Federated, Placement, Struct, Type
from covey.types.analysis import ALL_REAL, tensors

# What the round loop itself writes in a line of the history.
_RESERVED = frozenset(
    {"round", "seconds", "clients", "bytes_up", "bytes_down", "left_out", "reasons", "skipped"}
)


def read_state(state: Any, name: str) -> tuple[Type, list[Array]]:
    try:
        type, parts = trees.describe(state, trees.tensor_type)
    except CoveyError as error:
        raise mistake(f"cannot start from this `{name}`", str(error)) from None
    return type, [
        np.array(x, t.numpy, order="C") for x, t in zip(parts, tensors(type), strict=True)
    ]


def trace_round(algorithm: Algorithm, state: Type, client_state: Type, clients: Clients) -> Program:
    """The program from (state, client_state, rows) to (state, client_state, metrics)."""
    stateful = algorithm.client_state is not None
    names = "state, client_state" if stateful else "state"

    def one_round(server: Value, own: Value, rows: Value) -> Any:
        args = (server, own, rows) if stateful else (server, rows)
        signature = inspect.signature(algorithm.round)
        facts = {"population": len(clients) or 1} if "population" in signature.parameters else {}
        try:
            signature.bind(*args, **facts)
        except TypeError:
            raise mistake(f"this algorithm's round must be a function of ({names}, rows)") from None
        result = algorithm.round(*args, **facts)
        if not isinstance(result, tuple) or len(result) != len(args):
            raise mistake(f"a round must return ({names}, metrics)", "The metrics may be {}.")
        server = _next_state(result[0], state, SERVER, "state")
        if algorithm.model:
            finite = cv.map(lambda p: totals.all_finite(jax.tree.leaves(p)), server["params"])
            cv.require(finite, "the server's own step made parameters that are not finite")
        own = _next_state(result[1], client_state, CLIENTS, "client_state") if stateful else own
        return server, own, _metrics(result[-1])

    parameters = [Federated(state, SERVER), Federated(client_state, CLIENTS), clients.type]
    return replace(trace(one_round, parameters), name="one round")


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
    if taken := _RESERVED.intersection(member.names):
        raise mistake(f"the history already has `{min(taken)}`", "Give the metric another name.")
    if reason := ALL_REAL.refusal(member):
        raise mistake("cannot record these metrics", reason)
    return value
