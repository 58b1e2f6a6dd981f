"""Cut a program into the stages of a plan, including the one that the server runs on uploads."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from covey.compiler.plan import Exchange, Plan, Stage
from covey.compiler.simplifying import narrowed
from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir.program import Equation, Program, Var
from covey.ir.schedule import Phase, Schedule
from covey.types import CLIENTS, SERVER, Placement, same_placement

Grouped = dict[tuple[int, Phase], list[Equation]]


def settle_arrivals(grouped: Grouped, program: Program, slots: Schedule) -> None:
    _check(program, slots)
    _drop_markers(grouped, program)
    _repeat_common_work(grouped, program, slots)


def _check(program: Program, slots: Schedule) -> None:
    """Refuse a program that keeps or misuses an upload, which lasts one exchange at the server."""
    advice = (
        "An upload, as a step of an aggregator gets it, goes through cv.map and cv.require, "
        "and into an aggregation of the same exchange."
    )
    made = {var: e for e in program.equations if slots[e][1] is Phase.ARRIVAL for var in e.results}
    for var in made.keys() & set(program.outputs):
        what = "a client cannot keep what comes of cv.upload, which is at the server"
        raise mistake(what, advice, at=made[var].source)
    for equation in program.equations:
        number, phase = slots[equation]
        used = equation.operands[0] if equation.intrinsic is op.REQUIRE else equation.reads
        fits = equation.intrinsic in (op.MAP, op.REQUIRE, op.UPLOAD) or phase is Phase.UP
        exchanges = {slots[made[var]][0] for var in used if var in made}
        fits &= equation.intrinsic is not op.SECURE_SUM
        if exchanges and not (fits and equation.is_portable and exchanges == {number}):
            what = f"this cv.{equation.intrinsic} cannot take what comes of cv.upload"
            raise mistake(
                what, advice, "No Python body or secure sum takes it.", at=equation.source
            )


def _drop_markers(grouped: Grouped, program: Program) -> None:
    """Remove what only scheduling needed: `upload` equations, and `require`'s second operands."""
    sent: dict[Var, Var] = {}
    for equation in program.equations:
        if equation.intrinsic is op.UPLOAD:
            sent.update(zip(equation.results, equation.reading(sent).reads, strict=True))
    for slot, equations in grouped.items():
        grouped[slot] = [
            (replace(e, operands=e.operands[:1]) if e.intrinsic is op.REQUIRE else e).reading(sent)
            for e in equations
            if e.intrinsic is not op.UPLOAD
        ]


def _repeat_common_work(grouped: Grouped, program: Program, slots: Schedule) -> None:
    """Have the server recompute the arrival's inputs that depend only on constants and broadcasts.

    A client that was asked for such a value, say a bound on its own update, could lie.
    """
    known: set[Var] = set()
    common = []
    for e in program.equations:
        is_map = e.intrinsic is op.MAP and slots[e][1] is Phase.CLIENT
        is_map = is_map and known.issuperset(e.reads) and e.is_portable
        if e.intrinsic is op.BROADCAST or is_map:
            known.update(e.results)
            common += [e] * is_map
    for arrival in (
        equations for (_, phase), equations in grouped.items() if phase is Phase.ARRIVAL
    ):
        needed = {var for equation in arrival for var in equation.reads}
        for equation in reversed(common):
            if not needed.isdisjoint(equation.results):
                arrival.insert(0, equation)
                needed.update(equation.reads)


def split(program: Program, slots: Schedule) -> Plan:
    """Group the equations by slot. Each runs once, so a value that two stages need is passed on."""
    grouped: dict[tuple[int, Phase], list[Equation]] = defaultdict(list)
    for equation in program.equations:
        grouped[slots[equation]].append(equation)
    count = max((n + (phase is not Phase.SERVER) for n, phase in slots.values()), default=0)
    _rebuild_views(grouped, program, count)
    settle_arrivals(grouped, program, slots)
    broadcast = {
        var: source
        for e in program.equations
        if e.intrinsic is op.BROADCAST
        for var, source in zip(e.results, e.reads, strict=True)
    }

    live = dict.fromkeys(program.outputs)  # what is read later, in a repeatable order
    at_clients = dict.fromkeys(program.outputs_at(CLIENTS))
    exchanges: list[Exchange] = []
    for number in reversed(range(count)):
        server = _stage(SERVER, grouped[number + 1, Phase.SERVER], live)
        gathering = grouped[number, Phase.UP]
        aggregations = tuple(e for e in gathering if e.intrinsic is not op.COLLECT)
        collections = tuple(e for e in gathering if e.intrinsic is op.COLLECT)
        selects = (e for e in grouped[number + 1, Phase.DOWN] if e.intrinsic is op.SELECT)
        requests = tuple(dict.fromkeys(e.operands[1][0] for e in selects))
        up = dict.fromkeys(_reads(gathering))
        gathered = set(up)
        arrival = _stage(CLIENTS, grouped[number, Phase.ARRIVAL], up)
        context = {var: broadcast[var] for var in arrival.inputs if var in broadcast}
        kept = tuple(at_clients)
        at_clients.update({var: None for var in up if var in gathered or var not in context})
        at_clients.update(dict.fromkeys(requests))
        task = _stage(CLIENTS, _serving(grouped[number, Phase.CLIENT], at_clients), at_clients)
        downloads = tuple(_for_clients(grouped[number, Phase.DOWN], at_clients))
        exchanges.append(
            Exchange(
                downloads, task, arrival, context, aggregations, collections, requests, kept, server
            )
        )
        live.update(dict.fromkeys(context.values()))
        for equation in downloads:
            live.update(dict.fromkeys(equation.operands[0]))
            for var in equation.results:
                del at_clients[var]
    opening = _stage(SERVER, grouped[0, Phase.SERVER], live)
    return Plan(program, opening, tuple(reversed(exchanges)))


def _serving(task: list[Equation], needed: Iterable[Var]) -> list[Equation]:
    """The equations of `task` that a `needed` variable or a requirement depends on."""
    live, kept = set(needed), []
    for equation in reversed(task):
        if equation.intrinsic is op.REQUIRE or not live.isdisjoint(equation.results):
            kept.append(equation)
            live.update(equation.reads)
    return kept[::-1]


def _for_clients(downloads: list[Equation], needed: Container[Var]) -> Iterator[Equation]:
    """The downloads, cut to what clients need. What only the arrival reads need not travel."""
    for equation in downloads:
        if any(used := [var in needed for var in equation.results]):
            yield narrowed(equation, used)


def _stage(placement: Placement, equations: list[Equation], live: dict[Var, None]) -> Stage:
    """Make a stage that outputs what is `live`, and update `live` to what is live before it."""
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
        if e.intrinsic in (op.BATCHES, op.SEQUENCE_MAP) and e.is_pure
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
