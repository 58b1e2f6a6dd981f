"""From a program to a plan."""

from covey.compiler.lowering import lower
from covey.compiler.plan import Plan
from covey.compiler.pruning import prune
from covey.compiler.sharing import share
from covey.compiler.splitting import split
from covey.ir.checker import check
from covey.ir.program import Program
from covey.ir.schedule import schedule


def compile_program(program: Program) -> Plan:
    """Normalise, lower, check and split `program`."""
    lowered = prune(share(lower(prune(share(program)))))
    check(lowered)
    return split(lowered, schedule(lowered))
