"""Rewriting a program so that its sums and means are secure sums."""

import itertools
from dataclasses import replace

from covey.compiler import normalise
from covey.compiler.secure_sums import SecureSum
from covey.ir import intrinsics as op
from covey.ir.program import Builder, Equation, Group, Program, Var
from covey.ir.schedule import schedule
from covey.language.values import Value, inside, vars_of
from covey.types import CLIENTS, Federated, Struct
from covey.types.analysis import ALL_REAL


def can_mask(equation: Equation) -> bool:
    is_sum = equation.intrinsic in (op.SUM, op.MEAN)
    return is_sum and not any(ALL_REAL.refusal(var.type) for var in equation.operands[0])


def masked(program: Program, threshold: int) -> Program:
    """`program` with each sum and mean of real numbers in a secure sum of `threshold` clients.

    What the server did to each upload, the client now does before it masks the result.
    """
    program = normalise(_without_uploads(program))
    slots, builder, renamed = schedule(program), Builder(), dict[Var, Var]()
    for _, group in itertools.groupby(sorted(slots, key=slots.__getitem__), slots.__getitem__):
        equations = [equation.reading(renamed) for equation in group]
        builder.equations += [equation for equation in equations if not can_mask(equation)]
        renamed |= _add_secure_sums(list(filter(can_mask, equations)), threshold, builder)
    outputs = tuple(renamed.get(var, var) for var in program.outputs)
    return replace(program, equations=tuple(builder.equations), outputs=outputs)


def with_threshold(program: Program, least: int) -> Program:
    """`program` with no secure sum over fewer than `least` clients."""

    def raised(equation: Equation) -> Equation:
        threshold = max(equation.settings["threshold"], least)
        return replace(equation, settings={**equation.settings, "threshold": threshold})

    equations = (raised(e) if e.intrinsic is op.SECURE_SUM else e for e in program.equations)
    return replace(program, equations=tuple(equations))


def _add_secure_sums(equations: list[Equation], threshold: int, builder: Builder) -> dict[Var, Var]:
    """Add secure sums in place of one exchange's `equations`. Returns each result's replacement."""

    def cite(equation: Equation, start: int) -> None:
        added = builder.equations[start:]
        builder.equations[start:] = [replace(e, source=equation.source) for e in added]

    sums, renamed = {}, dict[Var, Var]()
    with inside(builder):
        for equation in equations:
            start, (values, *weights) = len(builder.equations), map(_zipped, equation.operands)
            weight = weights[0][0] if weights else None
            sums[equation] = SecureSum(equation.intrinsic, values, weight, threshold)
            cite(equation, start)
        steps = next((each.steps for each in sums.values() if each.steps is not None), None)
        for equation, each in sums.items():
            start = len(builder.equations)
            renamed.update(zip(equation.results, vars_of(each.result(steps)), strict=True))
            cite(equation, start)
    return renamed


def _without_uploads(program: Program) -> Program:
    renamed, equations = dict[Var, Var](), []
    for equation in (original.reading(renamed) for original in program.equations):
        if equation.intrinsic is op.UPLOAD:
            renamed.update(zip(equation.results, equation.reads, strict=True))
        else:
            equations.append(equation)
    return replace(program, equations=tuple(equations))


def _zipped(group: Group) -> Value:
    return Value(Federated(Struct.of(var.type.member for var in group), CLIENTS), group)
