"""Simplify a program: give each value one name, and remove what no output depends on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

from covey.ir import intrinsics as op
from covey.ir.bodies import Body
from covey.ir.program import Equation, Group, Program, Var

Mask = list[bool]


def deduplicate(program: Program) -> Program:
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
    """A key for each result. Two results have equal keys only if they always have equal values."""
    if equation.is_random or not equation.is_pure:
        return []  # a Python body may draw random numbers of its own
    what = (equation.intrinsic, equation.placement, equation.bodies, *equation.settings.items())
    if equation.intrinsic in op.ELEMENTWISE and not equation.settings:
        values, *others = equation.operands
        return [(*what, var, *others) for var in values]
    whole = frozenset([(*what, equation.operands)])  # which, unlike a tuple, keeps its hash
    return [(whole, position) for position in range(len(equation.results))]


def prune(program: Program) -> Program:
    """Keep what the outputs and the requirements need. The rest is neither computed nor sent."""
    live = set(program.outputs)
    kept = []
    for equation in reversed(program.equations):
        used = [var in live for var in equation.results]
        if any(used) or equation.intrinsic is op.REQUIRE:
            kept.append(narrowed(equation, used))
            live.update(kept[-1].reads)
    return replace(program, equations=tuple(reversed(kept)))


def narrowed(equation: Equation, used: Mask) -> Equation:
    """`equation` with only the `used` results, and the operands that those need."""
    if equation.intrinsic in op.ELEMENTWISE:
        return _elementwise(equation, used)
    if equation.intrinsic in _WITH_BODIES and all(body.is_prunable for body in equation.bodies):
        return _WITH_BODIES[equation.intrinsic](equation, used, *equation.bodies)
    return equation


def _elementwise(equation: Equation, used: Mask) -> Equation:
    if all(used):
        return equation
    values, *others = equation.operands
    settings = dict(equation.settings)
    if equation.intrinsic is op.SECURE_SUM:
        settings["bounds"] = _only(settings["bounds"], used)
    return _with(replace(equation, settings=settings), [_only(values, used), *others], used)


def _map(equation: Equation, used: Mask, body: Body) -> Equation:
    needs = body.needs(used := body.gives_with(used))
    return _with(equation, [_only(equation.operands[0], needs)], used, body.pruned(needs, used))


def _sequence_map(equation: Equation, used: Mask, body: Body) -> Equation:
    sequence, args = equation.operands
    element, outputs = [True] * (len(body.takes) - len(args)), [True] * len(body.gives)
    needs = body.needs(outputs)[len(element) :]
    pruned = body.pruned(element + needs, outputs)
    return _with(equation, [sequence, _only(args, needs)], used, pruned)


def _reduce(equation: Equation, used: Mask, step: Body) -> Equation:
    initial, sequence, args = equation.operands
    state = _fixed_point(used, lambda mask: step.needs(mask)[: len(initial)])
    element = [True] * (len(step.takes) - len(initial) - len(args))
    needs = step.needs(state)[len(state + element) :]
    operands = [_only(initial, state), sequence, _only(args, needs)]
    return _with(equation, operands, state, step.pruned(state + element + needs, state))


def _aggregate(equation: Equation, used: Mask, *bodies: Body) -> Equation:
    zero, accumulate, merge, report = bodies
    width = len(zero.gives)

    def feeds(total: Mask) -> Mask:
        merged = merge.needs(total)
        return _either(accumulate.needs(total)[:width], merged[:width], merged[width:])

    total = _fixed_point(report.needs(used), feeds)
    values = accumulate.needs(total)[width:]
    return _with(
        equation,
        [_only(equation.operands[0], values)],
        used,
        zero.pruned([], total),
        accumulate.pruned(total + values, total),
        merge.pruned(total + total, total),
        report.pruned(total, used),
    )


_WITH_BODIES: dict[op.Intrinsic, Callable[..., Equation]] = {
    op.MAP: _map,
    op.SEQUENCE_MAP: _sequence_map,
    op.REDUCE: _reduce,
    op.AGGREGATE: _aggregate,
}


def _with(equation: Equation, operands: list[Group], used: Mask, *bodies: Body) -> Equation:
    results = _only(equation.results, used)
    return replace(equation, operands=tuple(operands), results=results, bodies=bodies)


def _fixed_point(mask: Mask, feeds: Callable[[Mask], Mask]) -> Mask:
    """Grow `mask` until it holds every part of a loop's state that feeds a part in it."""
    while (grown := _either(mask, feeds(mask))) != mask:
        mask = grown
    return mask


def _either(*masks: Mask) -> Mask:
    return [any(flags) for flags in zip(*masks, strict=True)]


def _only(items: Sequence[Any], mask: Mask) -> tuple[Any, ...]:
    return tuple(compress(items, mask))
