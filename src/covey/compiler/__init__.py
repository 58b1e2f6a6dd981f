"""The compiler, which turns a program into a plan of server and client stages."""

from typing import Any

from covey import wire
from covey.compiler.lowering import RUNTIME, lower
from covey.compiler.plan import Plan
from covey.compiler.simplifying import deduplicate, prune
from covey.compiler.splitting import split
from covey.errors import CoveyError
from covey.ir.checker import check
from covey.ir.program import Program
from covey.ir.schedule import schedule
from covey.ir.storage import decompose, rebuild


def normalise(program: Program) -> Program:
    return prune(deduplicate(program))


def compile_program(program: Program) -> Plan:
    """Normalise, lower, check and split `program`."""
    lowered = normalise(lower(normalise(program)))
    check(lowered)
    return split(lowered, schedule(lowered))


def _rebuild_plan(simple: Any) -> Plan:
    """Load a plan. Only its program is stored, so its stages cannot disagree with that."""
    return plan_of(rebuild(simple))


def plan_of(program: Program) -> Plan:
    """The plan of a program that is lowered and checked already."""
    if not RUNTIME.issuperset(equation.intrinsic for equation in program.equations):
        raise CoveyError("Its program has not been lowered.")
    return split(program, schedule(program))


wire.register(
    wire.Decomposer(Plan, "covey.plan", lambda plan: decompose(plan.program), _rebuild_plan)
)
