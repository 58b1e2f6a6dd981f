"""What an algorithm's round must take and return, checked as it is traced."""

import inspect
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np

from covey import language as cv
from covey.aggregators.faulty import FLAG, Faults
from covey.aggregators.memory import Memory
from covey.algorithms.algorithm import Algorithm
from covey.compiler.plan import Slot
from covey.data import Clients
from covey.data.columns import opened
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.program import Program, Var
from covey.ir.random_rows import refuse_reused_draws
from covey.ir.read_only import read_only
from covey.ir.trees import Array
from covey.language import Value, totals
from covey.language.operands import common_placement, conform, gather
from covey.language.tracing import trace
from covey.language.values import member_of
from covey.models import trials
from covey.types import CLIENTS, SERVER, Federated, Placement, Struct, Tensor, Type
from covey.types.analysis import ALL_REAL, tensors

BY_CLIENT = "by_client"  # the metric that has each client's scores, and is not in the history
MEMORY = "aggregator"  # the key in either state for what aggregators remember

DONE = "done"  # the key in the server's state, and in the history, of a run that has ended itself
_NAMES = {SERVER: "state", CLIENTS: "client_state"}
SCORING_BYTES = {way: (f"validation_bytes_{way}", f"test_bytes_{way}") for way in ("up", "down")}
# What the round loop itself writes in a line of the history.
_RESERVED = frozenset(
    {"round", "seconds", "clients", "bytes_up", "bytes_down", "left_out", "reasons", "skipped"}
    | {"validation_left_out", "validation_reasons", *SCORING_BYTES["up"], *SCORING_BYTES["down"]}
    | {"test_left_out", "test_reasons", "epsilon", "masked", "clock", "staleness"}
)


def done_in(state: Slot) -> Var | None:
    """The variable for the server's `state["done"]`, if that is one boolean."""
    var = state.var_at(DONE)
    return var if var and var.type.member == Tensor("bool", ()) else None


class FirstState(NamedTuple):
    """A state's type, and its arrays before the first round."""

    type: Type
    first: list[Array]


def trace_round(
    algorithm: Algorithm,
    clients: Clients,
    rounds: int,
    faults: Faults | None,
    cohort: int | None,
    noise: float,
    is_buffered: bool,
    turns: float | None,
) -> tuple[Program, FirstState, FirstState, Memory]:
    """Traces the program from (state, client_state, rows) to (state, client_state, metrics).

    Returns the program, the first server and client states, and the aggregators' `Memory`. The
    states include what aggregators keep between rounds. `noise` is the noise multiplier for a
    privacy budget that does not give one. `turns` is as for `trials.on`.
    """
    given = {SERVER: algorithm.state, CLIENTS: algorithm.client_state}
    plain = states = {at: _read(state, at) for at, state in given.items()}
    memories: list[Memory] = []

    def one_round(server: Value, own: Value, rows: Value) -> Any:
        values = {SERVER: server, CLIENTS: own}
        grown = [at for at in values if states[at] is not plain[at]]
        held = {at: values[at][MEMORY] for at in grown}
        tamper, has_room = faults.tampering() if faults else None, type(algorithm.state) is dict
        memory = Memory(held, tamper, cohort, noise, is_buffered, has_room)
        for at in grown:
            fields = {name: values[at][name] for name in values[at].keys()[:-1]}
            values[at] = _next_state(fields, plain[at].type, at)
        with memory.in_use(), trials.on(clients, rounds, turns):
            *new, metrics = _run(
                algorithm, values[SERVER], values[CLIENTS], rows, len(clients) or 1
            )
        memories.append(memory)
        values = dict(zip(values, new, strict=True))
        for at in grown:
            values[at] = _next_state({**values[at], MEMORY: memory.kept[at]}, states[at].type, at)
        return *values.values(), _metrics(metrics, memory.metrics)

    def traced() -> Program:
        parameters = [Federated(state.type, at) for at, state in states.items()]
        return replace(trace(one_round, [*parameters, clients.type]), name="one round")

    program = traced()
    remembered = {at: first for at, first in memories[0].first.items() if first}
    if faults and FLAG not in remembered.get(CLIENTS, {}):
        raise mistake(
            "`faults` change what clients give an aggregator, and this round calls none",
            "In place of cv.mean, call cv.aggregators.chain() or another chain.",
        )
    if remembered:  # only tracing reveals the aggregators' state, so trace again to include it
        states = plain | {at: _with_memory(given[at], x, at) for at, x in remembered.items()}
        program = traced()
    if clients.is_random:
        refuse_reused_draws(program)
    return program, states[SERVER], states[CLIENTS], memories[-1]


def _read(state: Any, at: Placement) -> FirstState:
    try:
        type, parts = trees.describe(state, trees.tensor_type)
    except CoveyError as error:
        raise mistake(f"cannot start from this `{_NAMES[at]}`", str(error)) from None
    arrays = [read_only(x, t.numpy) for x, t in zip(parts, tensors(type), strict=True)]
    return FirstState(type, arrays)


def _with_memory(state: Any, first: dict[str, Any], at: Placement) -> FirstState:
    state = {} if state is None else state
    if type(state) is not dict or MEMORY in state:
        raise mistake(
            f"{next(iter(first))} remembers from round to round, in `{_NAMES[at]}[{MEMORY!r}]`",
            f"Make the algorithm's `{_NAMES[at]}` a dict, and leave that key free.",
        )
    return _read(state | {MEMORY: first}, at)


def _run(algorithm: Algorithm, server: Value, own: Value, rows: Value, population: int) -> Any:
    """The round's three results, whether or not its clients have a state."""
    stateful = algorithm.client_state is not None
    names = "state, client_state" if stateful else "state"
    args = (server, own, rows) if stateful else (server, rows)
    signature = inspect.signature(algorithm.round)
    facts = {"population": population} if "population" in signature.parameters else {}
    try:
        signature.bind(*args, **facts)
    except TypeError:
        raise mistake(f"this algorithm's round must be a function of ({names}, rows)") from None
    result = algorithm.round(*args, **facts)
    if not isinstance(result, tuple) or len(result) != len(args):
        raise mistake(f"a round must return ({names}, metrics)", "The metrics may be {}.")
    server = _next_state(result[0], member_of(server), SERVER)
    if algorithm.model:
        finite = cv.map(lambda p: totals.all_finite(jax.tree.leaves(p)), server["params"])
        cv.require(finite, "the server's own step made parameters that are not finite")
    return server, _next_state(result[1], member_of(own), CLIENTS) if stateful else own, result[-1]


def _next_state(value: Any, type: Type, placement: Placement) -> Value:
    name = _NAMES[placement]
    what = f"a round must return a `{name}` of the type and placement that it started with"
    if (found := common_placement(value, "return")) not in (None, placement):
        advice = "Move it with cv.broadcast, or with an aggregation such as cv.mean."
        raise mistake(what, f"This one is at the {str(found).lower()}.", advice)
    return conform(value, type, placement, what)


def _metrics(metrics: Any, of_steps: dict[str, Value]) -> Value:
    if CLIENTS in (common_placement(part, "return") for part in (metrics, of_steps)):
        advice = "Bring them to the server first, with cv.mean or cv.sum."
        raise mistake("a round's metrics are still at the clients", advice)
    value = gather(metrics, SERVER)
    (member,) = value.type.parts
    if not isinstance(member, Struct) or None in member.names:
        raise mistake(f"a round's metrics must be a dict, not {member}")
    if taken := (_RESERVED & of_steps.keys()) | (_RESERVED | of_steps.keys()) & set(member.names):
        raise mistake(f"the history already has `{min(taken)}`", "Give the metric another name.")
    if BY_CLIENT in member.names and not _is_collected(member_of(value[BY_CLIENT])):
        advice = 'Give it as cv.collect({"accuracy": accuracy}), with one number for each name.'
        raise mistake(f"the metric `{BY_CLIENT}` is for each client's scores", advice)
    if of_steps:
        value = gather({**value, **of_steps}, SERVER)
    if reason := ALL_REAL.refusal(member_of(value)):
        ending = f'To end the run, set "{DONE}" in the state instead.' * (DONE in member.names)
        raise mistake("cannot record these metrics", reason, ending)
    return value


def _is_collected(scores: Type) -> bool:
    is_dict = isinstance(scores, Struct) and None not in scores.names
    return is_dict and all(getattr(part, "shape", ()) == (None,) for part in scores.parts)


def plain(tree: Any) -> Any:
    """`tree` in NumPy arrays, dicts, lists and tuples alone."""
    node = trees.open_node(tree)
    if node is None or tree is None:
        return None if tree is None else np.asarray(opened(tree))
    names, children = [name for name, _ in node[0]], [plain(child) for _, child in node[0]]
    if type(tree) is dict:
        keys = [key if type(key) is int else str(key) for key in tree]
        return dict(zip(keys, children, strict=True))
    if names and None not in names:
        return dict(zip(names, children, strict=True))
    return children if type(tree) is list else tuple(children)
