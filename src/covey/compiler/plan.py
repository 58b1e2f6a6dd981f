"""A plan: a program cut into stages that each run at one placement, and the messages between.

A round takes (state, client_state, rows) and gives (state, client_state, metrics). A job's test
takes the same and gives only metrics. A test at the server has no client state, and its rows are
at the server.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from covey import types
from covey.errors import CoveyError
from covey.ir.intrinsics import REQUIRE, SECURE_SUM
from covey.ir.program import Equation, Group, Program, Var
from covey.privacy.rings import Summand
from covey.types import Federated, Placement, Struct, Type
from covey.types.analysis import bytes_of, leaves, tensors

SERVER, CLIENTS = Placement.SERVER, Placement.CLIENTS


@dataclass(frozen=True)
class Slot:
    """One argument or result of a round. `at` locates its `vars` among the inputs or outputs."""

    type: Type
    vars: Group
    at: slice

    @property
    def names(self) -> list[str | None]:
        """The names of its fields, if it is a struct."""
        return list(self.type.names) if isinstance(self.type, Struct) else []

    @cached_property
    def paths(self) -> list[str]:
        """The path of each variable in the type, such as `params.w`. Two may be the same."""
        return [path for path, _ in leaves(self.type)]

    def var_at(self, path: str) -> Var | None:
        return self.vars[self.paths.index(path)] if path in self.paths else None


_ABSENT = Slot(Struct(()), (), slice(0))


@dataclass(frozen=True)
class Round:
    """The arguments and results of a round's program, by name.

    A test changes no state, so its `next_state` and `next_client_state` are empty.
    """

    state: Slot
    client_state: Slot
    rows: Var
    next_state: Slot
    next_client_state: Slot
    metrics: Slot

    @classmethod
    def of(cls, program: Program) -> "Round":
        """Name the parts of `program`. Its form is checked, since a site cannot trust a plan."""
        taken = _slots(program.parameters.parts, program.inputs)
        match _placements(program.parameters.parts):
            case [Placement.SERVER, Placement.CLIENTS, Placement.CLIENTS]:
                state, client_state, rows = taken
            case [Placement.SERVER, Placement.SERVER]:
                (state, rows), client_state = taken, _ABSENT
            case _:
                rows = _ABSENT
        if not isinstance(rows.type, types.Sequence):
            raise CoveyError("it does not take the server's state, the site's state and its rows")
        if isinstance(program.result, Federated):
            given = [_ABSENT, _ABSENT, *_slots([program.result], program.outputs)]
        elif _placements(program.result.parts) == [SERVER, CLIENTS, SERVER]:
            given = _slots(program.result.parts, program.outputs)
        else:
            raise CoveyError("it does not give back the state that it takes, and its metrics")
        return cls(state, client_state, rows.vars[0], *given)

    @property
    def is_test(self) -> bool:
        return self.next_state is _ABSENT

    def arguments(self, state: Sequence[Any], client_state: Sequence[Any], rows: Any) -> list[Any]:
        """The program's inputs. One at the clients has an item for each member of the cohort."""
        return [*state, *client_state, rows]


def _placements(parts: Sequence[Type]) -> list[Placement | None]:
    """An empty struct, as for no metrics, holds nothing and counts as at the server."""
    unplaced: dict[Type, Placement] = {Struct(()): SERVER}
    return [part.placement if isinstance(part, Federated) else unplaced.get(part) for part in parts]


def _slots(parts: Sequence[Type], vars: Group) -> list[Slot]:
    slots, start = [], 0
    for part in parts:
        member = part.member if isinstance(part, Federated) else part
        at = slice(start, start := start + len(leaves(member)))
        slots.append(Slot(member, vars[at], at))
    return slots


@dataclass(frozen=True, eq=False)
class Stage:
    """Equations at one placement. `inputs` are their free variables; `outputs` are read later."""

    placement: Placement
    inputs: Group
    equations: tuple[Equation, ...]
    outputs: Group


@dataclass(frozen=True, eq=False)
class Exchange:
    """One message to each client, one task there, one message back, and then the server's turn.

    The server runs the stage `arrival` on each client's message. `context` maps each broadcast
    input of that stage to the server's own variable. `requests` are keys that go up so that the
    next exchange can answer a select. `kept` is what a client holds on to afterwards, for a later
    exchange or as a result of the program.
    """

    downloads: tuple[Equation, ...]
    task: Stage
    arrival: Stage
    context: Mapping[Var, Var]
    aggregations: tuple[Equation, ...]
    collections: tuple[Equation, ...]
    requests: Group
    kept: Group
    server: Stage

    @cached_property
    def work(self) -> Stage:
        """The task and the arrival as one stage, for where both run together."""
        task, arrival = self.task, self.arrival
        made = task.outputs + arrival.outputs
        needed = task.inputs + arrival.inputs + self.aggregated + self.collected + self.requests
        inputs = _once(needed, without=made)
        return Stage(task.placement, inputs, task.equations + arrival.equations, made)

    @cached_property
    def remembered(self) -> Group:
        """The outputs of the task that outlive the exchange at the client."""
        needed = {*self.kept, *self.requests}
        return tuple(var for var in self.task.outputs if var in needed)

    @cached_property
    def separate(self) -> Group:
        """The results of `work` that are kept for each client, and not aggregated."""
        return _once(self.remembered + self.collected)

    @cached_property
    def requirements(self) -> tuple[Equation, ...]:
        return tuple(e for e in self.task.equations if e.intrinsic is REQUIRE)

    @cached_property
    def down(self) -> Group:
        return tuple(var for equation in self.downloads for var in equation.results)

    @cached_property
    def aggregated(self) -> Group:
        return _once(var for equation in self.aggregations for var in equation.reads)

    @cached_property
    def collected(self) -> Group:
        return _once(var for equation in self.collections for var in equation.reads)

    @cached_property
    def secure_sums(self) -> tuple[Equation, ...]:
        return tuple(e for e in self.aggregations if e.intrinsic is SECURE_SUM)

    @cached_property
    def masked(self) -> Group:
        """What goes into the secure sums, which one run of the protocol carries."""
        return tuple(var for equation in self.secure_sums for var in equation.reads)

    @cached_property
    def summands(self) -> list[Summand]:
        return [
            Summand(math.prod(tensors(var.type)[0].fixed_shape or ()), bound, e.settings["modular"])
            for e in self.secure_sums
            for var, bound in zip(e.reads, e.settings["bounds"], strict=True)
        ]

    @cached_property
    def threshold(self) -> int:
        """The fewest clients that the secure sums need, or 0 if there are no secure sums."""
        return max((max(e.settings["threshold"], 2) for e in self.secure_sums), default=0)

    @cached_property
    def in_the_clear(self) -> "Exchange":
        """This exchange without its secure sums."""
        others = (e for e in self.aggregations if e.intrinsic is not SECURE_SUM)
        return replace(self, aggregations=tuple(others))

    @cached_property
    def up(self) -> Group:
        """What the server gets to see of each client."""
        sent = _once(self.arrival.inputs, without=self.context)
        aggregated = self.in_the_clear.aggregated
        gathered = _once(sent + aggregated + self.collected, without=self.arrival.outputs)
        return _once(gathered + self.requests)


def known_bytes(vars: Iterable[Var]) -> int:
    """The size of these variables' arrays, as far as their types fix it."""
    return sum(bytes_of(var.type.member) or 0 for var in vars)


def _once(vars: Iterable[Var], without: Iterable[Var] = ()) -> Group:
    others = set(without)
    return tuple(dict.fromkeys(var for var in vars if var not in others))


@dataclass(frozen=True, eq=False)
class Plan:
    """A compiled program. `opening` runs at the server, and then the exchanges follow in order."""

    program: Program
    opening: Stage
    exchanges: tuple[Exchange, ...]

    @cached_property
    def round(self) -> Round:
        """The arguments and results by name, if this is the plan of a job's round or test."""
        return Round.of(self.program)
