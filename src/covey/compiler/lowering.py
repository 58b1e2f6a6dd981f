"""Replace the intrinsics that a back end lacks by bodies written in the language."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from covey.compiler.reductions import REDUCTIONS, screen_secure_sum
from covey.errors import mistake
from covey.ir import intrinsics as op
from covey.ir.intrinsics import Intrinsic
from covey.ir.program import Builder, Equation, Program, Var
from covey.language.tracing import trace
from covey.types import Federated, Struct

# Takes a value for each group of an equation's operands, and returns its results.
Replacement = Callable[..., Any]

RUNTIME = frozenset(op.INTRINSICS.values()) - REDUCTIONS.keys()


def lower(
    program: Program,
    supported: Collection[Intrinsic] = RUNTIME,
    replacements: Mapping[Intrinsic, Replacement] = REDUCTIONS,
) -> Program:
    """`program` with only `supported` intrinsics, or an error that lists each line with another.

    A replacement may use intrinsics that are replaced in turn. A secure sum is never replaced: it
    only gains the check of its range, unless it adds noisy shares, of which nothing may be told.
    """
    if op.SECURE_SUM in replacements:
        raise mistake("a secure sum cannot be replaced, since that would drop its guarantee")
    draws = [e.settings["draw"] for e in program.equations if e.is_random]
    builder = Builder(first_draw=max(draws, default=-1) + 1)
    traced: dict[Any, Program] = {}
    refused = []
    shares = {e.results[0] for e in program.equations if e.intrinsic is op.NOISY_SHARE}

    def expand(equation: Equation, body: Replacement, left: Mapping[Intrinsic, Any]) -> list[Var]:
        groups = tuple(_zipped(group) for group in equation.operands)
        identity = (equation.intrinsic, groups, *equation.settings.items())
        if identity not in traced:
            inner = trace(lambda *values: body(*values, **equation.settings), groups)
            traced[identity] = lower(inner, supported, left)
        return list(builder.inline(traced[identity], equation.reads, equation.source))

    renamed: dict[Var, Var] = {}
    for original in program.equations:
        equation = original.reading(renamed)
        intrinsic = equation.intrinsic
        others = {i: body for i, body in replacements.items() if i is not intrinsic}
        if intrinsic in supported:
            if intrinsic is op.SECURE_SUM and not shares.issuperset(original.reads):
                expand(equation, screen_secure_sum, others)
            builder.equations.append(equation)
        elif intrinsic in replacements:
            results = expand(equation, replacements[intrinsic], others)
            old, new = (Struct.of(v.type for v in group) for group in (equation.results, results))
            if reason := old.refusal(new):
                what = f"the replacement for cv.{intrinsic} has the wrong type"
                raise mistake(what, reason, at=equation.source)
            renamed.update(zip(equation.results, results, strict=True))
        else:
            refused.append(f"{equation.source}: cv.{intrinsic}")
    if refused:
        raise mistake(f"this back end cannot run all of `{program.name}`", *refused, at="")
    outputs = tuple(renamed.get(var, var) for var in program.outputs)
    return replace(program, equations=tuple(builder.equations), outputs=outputs)


def _zipped(group: tuple[Var, ...]) -> Federated:
    return Federated(Struct.of(var.type.member for var in group), group[0].type.placement)
