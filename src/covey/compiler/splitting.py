"""Cut a program into the stages of a plan."""

from collections import defaultdict
from collections.abc import Iterable

from covey.compiler.plan import Exchange, Plan, Stage
from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir.bodies import TracedBody
from covey.ir.program import Equation, Program, Var
from covey.ir.schedule import Phase, Schedule
from covey.types import CLIENTS, SERVER, Placement, same_placement


def split(program: Program, slots: Schedule) -> Plan:
    """Group the equations by slot. Each runs once, so a value that two stages need is passed on."""
    grouped: dict[tuple[int, Phase], list[Equation]] = defaultdict(list)
    for equation in program.equations:
        grouped[slots[equation]].append(equation)
    count = max((n + (phase is not Phase.SERVER) for n, phase in slots.values()), default=0)
    _rebuild_views(grouped, program, count)

    live = dict.fromkeys(program.outputs)  # what is read later, in a repeatable order
    at_clients = {var: None for var in live if var.type.placement is CLIENTS}
    exchanges: list[Exchange] = []
    for number in reversed(range(count)):
        server = _stage(SERVER, grouped[number + 1, Phase.SERVER], live)
        aggregations, downloads = grouped[number, Phase.UP], grouped[number, Phase.DOWN]
        selects = (e for e in grouped[number + 1, Phase.DOWN] if e.intrinsic is op.SELECT)
        requests = tuple(dict.fromkeys(e.operands[1][0] for e in selects))
        kept = tuple(at_clients)
        at_clients.update(dict.fromkeys([*_reads(aggregations), *requests]))
        task = _stage(CLIENTS, grouped[number, Phase.CLIENT], at_clients)
        exchanges.append(
            Exchange(tuple(downloads), task, tuple(aggregations), requests, kept, server)
        )
        for equation in downloads:
            live.update(dict.fromkeys(equation.operands[0]))
            for var in equation.results:
                at_clients.pop(var, None)
    opening = _stage(SERVER, grouped[0, Phase.SERVER], live)
    return Plan(program, opening, tuple(reversed(exchanges)))


def _stage(placement: Placement, equations: list[Equation], live: dict[Var, None]) -> Stage:
    """The stage that serves `live`, which is updated to what must be live before it."""
    made = {var: None for equation in equations for var in equation.results}
    inputs = tuple(dict.fromkeys(var for var in _reads(equations) if var not in made))
    for equation in equations:
        types = [var.type for var in (*equation.reads, *equation.results)]
        if equation.placement is not placement or not same_placement(*types):
            what = f"cv.{equation.intrinsic} cannot run in a stage at {placement}"
            raise mistake(what, at=equation.source)
    outputs = tuple(var for var in made if var in live)
    for var in outputs:
        del live[var]
    live.update(dict.fromkeys(inputs))
    return Stage(placement, inputs, tuple(equations), outputs)


def _rebuild_views(
    grouped: dict[tuple[int, Phase], list[Equation]], program: Program, count: int
) -> None:
    """Repeat batching in each task that reads the batches, so that no client need keep them.

    A repeat has the same draw as its original, and so gives the same order.
    """
    views = {
        e.results[0]: e
        for e in program.equations
        if e.intrinsic in (op.BATCHES, op.SEQUENCE_MAP)
        and all(isinstance(body, TracedBody) for body in e.bodies)
    }
    position = {equation: i for i, equation in enumerate(program.equations)}
    for number in range(1, count):
        task = set(grouped[number, Phase.CLIENT])
        pending = list(_reads(task))
        while pending:
            if (view := views.get(pending.pop())) and view not in task:
                task.add(view)
                pending += view.reads
        grouped[number, Phase.CLIENT] = sorted(task, key=position.__getitem__)


def _reads(equations: Iterable[Equation]) -> Iterable[Var]:
    return (var for equation in equations for var in equation.reads)
