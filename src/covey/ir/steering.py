"""Whether portable code's inputs can choose its branches or the lengths of its loops.

If they cannot, the code can neither hang nor take its time on a value that it is looking for.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from covey.ir.allowed import opened, operations_of
from covey.ir.bodies import TracedBody


def is_steered(body: TracedBody) -> bool:
    with opened(body) as (exported, module):
        operations = list(operations_of(module))
        functions = {
            _symbol(op.attributes["sym_name"]): op for op in operations if op.name == "func.func"
        }
        flows = defaultdict(list)
        for operation in operations:
            for source, target in _flows(operation, functions):
                flows[source].append(target)
        pending = _arguments(functions["main"].regions[0])[len(exported.platforms) > 1 :]
        reached = set(pending)  # all but the index of the platform, which comes first
        while pending:
            pending += (new := set(flows[pending.pop()]) - reached)
            reached |= new
        return any(value in reached for op in operations for value in _deciding(op))


def _flows(operation: Any, functions: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Calls and loops pass values by position. In all else, everything reaches everything."""
    operands, results = list(operation.operands), list(operation.results)
    if operation.name == "func.call":
        callee = functions[_symbol(operation.attributes["callee"])].regions[0]
        yield from zip(operands, _arguments(callee), strict=True)
        yield from zip(_returned(callee), results, strict=True)
    elif operation.name == "stablehlo.while":
        condition, step = operation.regions
        for targets in (_arguments(condition), _arguments(step), results):
            yield from zip(operands, targets, strict=True)
            yield from zip(_returned(step), targets, strict=True)
    elif operation.name != "func.func":
        attributes, regions = operation.attributes, list(operation.regions)
        called = [attributes["decomposition"]] if "decomposition" in attributes else []
        if "called_computations" in attributes:
            called += attributes["called_computations"]
        regions += (functions[_symbol(name)].regions[0] for name in called)
        hub = object()
        yield from ((x, hub) for x in operands + [x for r in regions for x in _returned(r)])
        yield from ((hub, x) for x in results + [x for r in regions for x in _arguments(r)])


def _deciding(operation: Any) -> list[Any]:
    if operation.name == "stablehlo.while":
        return _returned(operation.regions[0])
    return list(operation.operands) if operation.name in ("stablehlo.case", "stablehlo.if") else []


def _arguments(region: Any) -> list[Any]:
    return list(region.blocks[0].arguments)


def _returned(region: Any) -> list[Any]:
    *_, last = region.blocks[0].operations
    return list(last.operands)


def _symbol(attribute: Any) -> str:
    return str(attribute.value)
