"""A plan: a program cut into stages that each run at one placement, and the messages between."""

from dataclasses import dataclass
from functools import cached_property

from covey.ir.intrinsics import REQUIRE
from covey.ir.program import Equation, Group, Program
from covey.types import Placement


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

    `requests` are keys that go up so that the next exchange can answer a select. `kept` is what a
    client holds on to afterwards, for a later exchange or as a result of the program.
    """

    downloads: tuple[Equation, ...]
    task: Stage
    aggregations: tuple[Equation, ...]
    requests: Group
    kept: Group
    server: Stage

    @cached_property
    def reads(self) -> Group:
        """What a client must have, from its data, its memory or the download, before its task."""
        made = set(self.task.outputs)
        return tuple(dict.fromkeys(v for v in self.task.inputs + self.up if v not in made))

    @cached_property
    def remembered(self) -> Group:
        """The outputs of the task that outlive the exchange, apart from aggregates."""
        needed = {*self.kept, *self.requests}
        return tuple(var for var in self.task.outputs if var in needed)

    @cached_property
    def requirements(self) -> tuple[Equation, ...]:
        return tuple(e for e in self.task.equations if e.intrinsic is REQUIRE)

    @cached_property
    def down(self) -> Group:
        return tuple(var for equation in self.downloads for var in equation.results)

    @cached_property
    def aggregated(self) -> Group:
        return tuple(dict.fromkeys(var for e in self.aggregations for var in e.reads))

    @cached_property
    def up(self) -> Group:
        return tuple(dict.fromkeys(self.aggregated + self.requests))


@dataclass(frozen=True, eq=False)
class Plan:
    """`opening` runs at the server, and then the exchanges follow in order."""

    program: Program
    opening: Stage
    exchanges: tuple[Exchange, ...]
