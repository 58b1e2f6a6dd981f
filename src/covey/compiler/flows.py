"""Information-flow analysis: by which routes the clients' rows can leave in a plan.

A value is raw (tainted) if it may depend on the rows in any way. Whatever local code computes from
a raw value is raw, and so is every result of Python code at a client. Only the intrinsics named
here turn raw values into ones that are not.

A job that is tested at its clients has more plans there, which share the client's state and its
Python code. A proof about one of them holds for the job only if it is also given the `others`.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from covey.compiler.plan import Plan
from covey.ir import intrinsics as op
from covey.ir.program import Equation, Var
from covey.privacy.accounting import Charge
from covey.types import CLIENTS, SERVER

Unit = Literal["row", "client"]


@dataclass(frozen=True)
class Proof:
    """The result of `prove`, which holds only if there are no `leaks`.

    `charges` has the privacy cost of each noisy intrinsic that the proof relies on.
    """

    leaks: list[str]
    charges: dict[Equation, Charge]
    raw: set[Var]


def unmasked(plan: Plan, is_test: bool = False, others: Sequence[Plan] = ()) -> list[str]:
    """Describe each way in which the server sees a client's raw values outside a secure sum."""
    raw = _follow(plan, lambda equation, raw: equation.intrinsic is op.SECURE_SUM)
    return [*_sent(plan, raw, is_test), *_passed_on(plan, raw, is_test, others)]


def prove(
    plan: Plan,
    unit: Unit,
    trusts_server: bool = False,
    is_test: bool = False,
    others: Sequence[Plan] = (),
) -> Proof:
    """Try to prove that everything that leaves the clients is differentially private.

    With `trusts_server`, the proof is about what leaves the server. Each charge protects a whole
    client, except that of noisy steps, which protects one row.
    """
    program, charges = plan.program, dict[Equation, Charge]()
    uses = Counter([*program.outputs, *(var for e in program.equations for var in e.reads)])
    only_source = {v: e for e in program.equations for v in e.results if uses[v] == 1}

    def is_private(equation: Equation, raw: set[Var]) -> bool:
        intrinsic, settings = equation.intrinsic, equation.settings
        sources = [only_source.get(var) for var in equation.reads if var in raw]
        kinds, found = {source and source.intrinsic for source in sources}, {}
        if intrinsic is op.SECURE_SUM and kinds == {op.NOISY_SHARE}:
            shares = math.sqrt(max(settings["threshold"], 1))
            found = {e: Charge(e.settings["multiplier"] * shares) for e in sources if e}
        elif intrinsic is op.NOISE and trusts_server and kinds == {op.CLIPPED_SUM}:
            (bound,) = (source.settings["bound"] for source in sources if source)
            found = {equation: Charge(settings["deviation"] / bound)}
        elif intrinsic is op.NOISY_STEPS and unit == "row":
            state, rows, context = equation.operands
            if rows == (plan.round.rows,) and raw.isdisjoint(state + context):
                found = {equation: Charge(*(settings[n] for n in ("multiplier", "rate", "steps")))}
        charges.update(found)
        return bool(found)

    raw = _follow(plan, is_private)
    leaks = _released(plan, raw) if trusts_server else _sent(plan, raw, is_test)
    elsewhere = _passed_on(plan, raw, is_test, others)
    return Proof([*dict.fromkeys([*leaks, *_told(plan, raw), *elsewhere])], charges, raw)


def hides_cohort(plan: Plan) -> bool:
    """Whether the results reveal who took part only through values that the server has noised."""
    telling: set[Var] = set()
    for equation in plan.program.equations:
        intrinsic, is_touched = equation.intrinsic, not telling.isdisjoint(equation.reads)
        if is_touched and (intrinsic is op.REQUIRE or intrinsic.route is op.Route.DOWN):
            return False
        if intrinsic.route is op.Route.UP or (is_touched and intrinsic is not op.NOISE):
            telling.update(equation.results)
    has_threshold = any(exchange.masked for exchange in plan.exchanges)
    return telling.isdisjoint(plan.program.outputs) and not has_threshold


def timing_leaks(plan: Plan, raw: set[Var]) -> list[str]:
    """Describe the portable client code whose running time could depend on a raw value."""
    return [
        _at(equation, f"the rows decide a branch or a loop in `{body.name}`, so its time tells")
        for equation in plan.program.equations
        if equation.placement is CLIENTS and not raw.isdisjoint(equation.reads)
        # Where noisy steps are private, their second body gets only noised values.
        for body in equation.bodies[: 1 if raw.isdisjoint(equation.results) else None]
        if body.is_portable and body.is_steered()
    ]


def _follow(plan: Plan, is_private: Callable[[Equation, set[Var]], bool]) -> set[Var]:
    """The raw values of any round, including those that the clients' state brings from the last."""
    program, round = plan.program, plan.round
    given = {round.rows}
    while True:
        raw = set(given)
        for equation in program.equations:
            is_touched = not raw.isdisjoint(equation.reads)
            if _runs_python(equation) or (is_touched and not is_private(equation, raw)):
                raw.update(equation.results)
        states = zip(round.client_state.vars, round.next_client_state.vars, strict=False)
        if given.issuperset(carried := [before for before, after in states if after in raw]):
            return raw
        given.update(carried)


def _sent(plan: Plan, raw: set[Var], is_test: bool) -> Iterator[str]:
    if is_test and not raw.isdisjoint(plan.program.outputs):
        yield "it sends scores of the client's own rows"
    for exchange in plan.exchanges:
        for equation in exchange.secure_sums:
            if not raw.isdisjoint(equation.results):
                yield _at(equation, "a secure sum has values without noise")
        for var in filter(raw.__contains__, exchange.up):
            readers = (e for e in plan.program.equations if var in e.reads)
            senders = [e for e in readers if e.placement is SERVER or e.intrinsic is op.UPLOAD]
            what = f"it sends {var.type.member}, which comes of the rows, as it is"
            yield _at(senders[0], what) if senders else what


def _passed_on(plan: Plan, raw: set[Var], is_test: bool, others: Sequence[Plan]) -> list[str]:
    """Describe how raw values could reach the `others`.

    Those plans may not even read one, since failing on it would reveal something.
    """
    return [way for other in others for way in _passed_to(other, plan, raw, is_test)]


def _passed_to(other: Plan, plan: Plan, raw: set[Var], is_test: bool) -> Iterator[str]:
    ours, theirs = plan.program, other.program
    used = {*theirs.outputs, *(var for equation in theirs.equations for var in equation.reads)}
    states = zip(plan.round.client_state.vars, other.round.client_state.vars, strict=False)
    # A test leaves the state as it found it.
    if not is_test and any(written in raw and read in used for written, read in states):
        yield "its scores depend on a state that comes of these rows"
    is_given_rows = any(_runs_python(e) and not raw.isdisjoint(e.reads) for e in ours.equations)
    if is_given_rows and any(map(_runs_python, theirs.equations)):
        yield "its training and its scoring both run Python code, which could pass these rows on"


def _released(plan: Plan, raw: set[Var]) -> Iterator[str]:
    """Describe each aggregation without noise that a server result or a download depends on."""
    program = plan.program
    wanted = set(program.outputs_at(SERVER))
    wanted.update(v for x in plan.exchanges for e in x.downloads for v in e.reads)
    for equation in reversed(program.equations):
        if not (wanted & raw).isdisjoint(equation.results):
            if equation.intrinsic.route is op.Route.UP or equation.placement is CLIENTS:
                label = equation.settings.get("label", equation.intrinsic)
                yield _at(equation, f"the result of cv.{label} is used without noise")
            else:
                wanted.update(equation.reads)


def _told(plan: Plan, raw: set[Var]) -> Iterator[str]:
    for equation in plan.program.equations:
        if equation.intrinsic is op.REQUIRE and equation.operands[0][0] in raw:
            yield _at(equation, "the rows decide whether a requirement is met, and that shows")


def _runs_python(equation: Equation) -> bool:
    """Whether it runs Python at a client, which could keep a raw value between calls."""
    return equation.placement is CLIENTS and not equation.is_portable


def _at(equation: Equation, what: str) -> str:
    return f"{what} ({equation.source})" if equation.source else what
