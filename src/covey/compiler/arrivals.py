"""The stage that the server runs on each upload: what may stand in it, and what must."""

from dataclasses import replace

from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir.program import Equation, Program, Var
from covey.ir.schedule import Phase, Schedule

Grouped = dict[tuple[int, Phase], list[Equation]]


def settle_arrivals(grouped: Grouped, program: Program, slots: Schedule) -> None:
    _check(program, slots)
    _drop_markers(grouped, program)
    _repeat_common_work(grouped, program, slots)


def _check(program: Program, slots: Schedule) -> None:
    """What comes of an upload is at the server, and is gone when its exchange ends."""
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
        fits &= equation.is_portable and equation.intrinsic is not op.SECURE_SUM
        if any(not fits or slots[made[var]][0] != number for var in used if var in made):
            what = f"this cv.{equation.intrinsic} cannot take what comes of cv.upload"
            raise mistake(
                what, advice, "No Python body or secure sum takes it.", at=equation.source
            )


def _drop_markers(grouped: Grouped, program: Program) -> None:
    """Take out what only the schedule needed: uploads, and the values that a check waits for."""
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
    """The server computes for itself what comes of constants and broadcasts alone.

    A client that was asked for it, as for a bound on its own update, could lie.
    """
    known: set[Var] = set()
    common = []
    for e in program.equations:
        is_map = e.intrinsic is op.MAP and slots[e][1] is Phase.CLIENT and e.is_portable
        if e.intrinsic is op.BROADCAST or (is_map and known.issuperset(e.reads)):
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
