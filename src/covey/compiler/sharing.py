"""Give one name to each value: drop maps that change nothing, and repeats of an equation."""

from dataclasses import replace
from typing import Any

from covey.ir import intrinsics as op
from covey.ir.program import Equation, Program, Var


def share(program: Program) -> Program:
    """Make every use of a value refer to its first definition. `prune` then drops the others."""
    renamed: dict[Var, Var] = {}
    first: dict[Any, Var] = {}
    equations = []
    for original in program.equations:
        equation = original.reading(renamed)
        equations.append(equation)
        same = _passed_through(equation)
        for position, identity in enumerate(_identities(equation)):
            same.setdefault(position, first.setdefault(identity, equation.results[position]))
        for position, var in same.items():
            if var is not equation.results[position]:
                renamed[equation.results[position]] = var
    outputs = tuple(renamed.get(var, var) for var in program.outputs)
    return replace(program, equations=tuple(equations), outputs=outputs)


def _passed_through(equation: Equation) -> dict[int, Var]:
    """The results of a map that are simply its operands."""
    if equation.intrinsic is op.MAP:
        (body,) = equation.bodies
        return {out: equation.operands[0][i] for out, i in body.passes_through().items()}
    return {}


def _identities(equation: Equation) -> list[Any]:
    """For each result, something that equals another's only if the two always hold one value."""
    if equation.is_random or not equation.is_pure:
        return []  # a Python body may draw random numbers of its own
    what = (equation.intrinsic, equation.placement, equation.bodies, *equation.settings.items())
    if equation.intrinsic in op.ELEMENTWISE and not equation.settings:
        values, *others = equation.operands
        return [(*what, var, *others) for var in values]
    whole = frozenset([(*what, equation.operands)])  # which, unlike a tuple, keeps its hash
    return [(whole, position) for position in range(len(equation.results))]
