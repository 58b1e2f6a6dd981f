"""The parts of a round's program, by name. No other module knows the order that they are in.

A round takes (state, client_state, rows) and gives (state, client_state, metrics). A job's test
takes the same and gives only metrics. A test at the server has no client state, and its rows are
at the server.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from covey import types
from covey.errors import CoveyError
from covey.ir.program import Group, Program, Var
from covey.types import Federated, Placement, Struct, Type
from covey.types.analysis import leaves

SERVER, CLIENTS = Placement.SERVER, Placement.CLIENTS


@dataclass(frozen=True)
class Slot:
    """One argument or result. `at` is where its `vars` lie among the inputs or the outputs."""

    type: Type
    vars: Group
    at: slice

    @property
    def names(self) -> list[str | None]:
        """The names of its fields, if it is a struct."""
        return list(self.type.names) if isinstance(self.type, Struct) else []

    @property
    def paths(self) -> dict[str, Var]:
        """Each variable by its path in the type, such as `params.w`."""
        return {path: var for (path, _), var in zip(leaves(self.type), self.vars, strict=True)}


_ABSENT = Slot(Struct(()), (), slice(0))


@dataclass(frozen=True)
class Round:
    """A test changes no state, so its `next_state` and `next_client_state` are empty."""

    state: Slot
    client_state: Slot
    rows: Var
    next_state: Slot
    next_client_state: Slot
    metrics: Slot

    @classmethod
    def of(cls, program: Program) -> "Round":
        """Refuses a program of any other form, since a site reads this from a stranger's plan."""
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
            raise CoveyError("it does not give back the states that it takes, and its metrics")
        return cls(state, client_state, rows.vars[0], *given)

    @property
    def is_test(self) -> bool:
        return self.next_state is _ABSENT

    def arguments(self, state: Sequence[Any], client_state: Sequence[Any], rows: Any) -> list[Any]:
        """The program's inputs. One at the clients has an item for each member of the cohort."""
        return [*state, *client_state, rows]


def _placements(parts: Sequence[Type]) -> list[Placement | None]:
    return [part.placement if isinstance(part, Federated) else None for part in parts]


def _slots(parts: Sequence[Type], vars: Group) -> list[Slot]:
    slots, start = [], 0
    for part in parts:
        member = part.member if isinstance(part, Federated) else part
        at = slice(start, start := start + len(leaves(member)))
        slots.append(Slot(member, vars[at], at))
    return slots
