"""When each equation runs.

The schedule is part of a program's meaning: a client that fails is left out of the exchange in
which it failed, and of all later ones.
"""

import enum

from covey.ir.intrinsics import REQUIRE, SELECT, UPLOAD, Route
from covey.ir.program import Equation, Program, Var
from covey.types import SERVER


class Phase(enum.IntEnum):
    """The steps of an exchange, in order."""

    SERVER = 0
    DOWN = 1
    CLIENT = 2
    ARRIVAL = 3  # at the server, for each client's upload
    UP = 4


Schedule = dict[Equation, tuple[int, Phase]]


def _phase_of(equation: Equation, arrived: set[Var]) -> Phase:
    if equation.intrinsic.route is not Route.LOCAL:
        return Phase.DOWN if equation.intrinsic.route is Route.DOWN else Phase.UP
    if equation.placement is SERVER:
        return Phase.SERVER
    used = equation.operands[0] if equation.intrinsic is REQUIRE else equation.reads
    is_at_client = equation.intrinsic is not UPLOAD and arrived.isdisjoint(used)
    return Phase.CLIENT if is_at_client else Phase.ARRIVAL


def schedule(program: Program) -> Schedule:
    """The exchange and the phase of each equation, with as few exchanges as there can be.

    Everything runs as early as it can, except that what clients hold is sent or computed only in
    the exchange that first needs it, so that they keep little from one exchange to the next.
    """
    ready = dict.fromkeys(program.inputs, 0)
    slots: Schedule = {}
    arrived: set[Var] = set()
    for equation in program.equations:
        phase = _phase_of(equation, arrived)
        arrived.update(equation.results if phase is Phase.ARRIVAL else ())
        exchange = max((ready[var] + _notice(equation, var) for var in equation.reads), default=0)
        slots[equation] = exchange, phase
        ready.update(dict.fromkeys(equation.results, exchange + (phase is Phase.UP)))

    needed = {var: ready[var] for var in program.outputs}
    for equation in reversed(program.equations):
        exchange, phase = slots[equation]
        if Phase.SERVER < phase < Phase.UP and equation.intrinsic is not REQUIRE:
            uses = (needed[var] for var in equation.results if var in needed)
            exchange = min(uses, default=exchange)
            slots[equation] = exchange, phase
        for var in equation.reads:
            when = exchange - _notice(equation, var)
            needed[var] = min(when, needed.get(var, when))
    return slots


def _notice(equation: Equation, var: Var) -> int:
    """How many exchanges early `var` is needed: 1 for a select's keys, which must go up first."""
    return int(equation.intrinsic is SELECT and var.type.placement is not SERVER)
