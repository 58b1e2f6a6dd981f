"""Tracing a Python function into a program, and calling one program from another."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from covey import types
from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.ir.checker import placed
from covey.ir.program import Builder, Program, Var
from covey.language.body_tracing import name_of
from covey.language.operands import common_placement, conform, gather
from covey.language.values import Value, current_builder, explaining_misuse, inside, vars_of
from covey.types import SERVER, Federated, Struct, Tensor, Type, contains_only
from covey.types.analysis import leaves, with_leaves


def trace(function: Callable[..., Any], parameters: Sequence[Type]) -> Program:
    """The program that `function` describes when it is given values of these types."""
    name = name_of(function)
    named = Struct(tuple(zip(_names(function, len(parameters)), parameters, strict=True)))
    if not contains_only(named, Struct, Tensor, types.Sequence, Federated):
        raise mistake(
            f"`{name}` cannot take {named}",
            "A program takes data. Give it functions and placements from Python, by closure.",
        )
    builder = Builder()
    inputs = tuple(map(Var, placed(named)))
    with inside(builder), explaining_misuse():
        remaining = iter(inputs)
        returned = function(*(_values(parameter, remaining) for parameter in parameters))
        if returned is None:
            raise mistake(f"`{name}` returns nothing", "End it with `return` and its result.")
        shell, found = trees.split(returned)
        values = [x if isinstance(x, Value) else gather(x, SERVER) for x in found]
        outputs = tuple(var for value in values for var in vars_of(value))
    result = with_leaves(shell, (value.type for value in values))
    return Program(name, named, result, inputs, tuple(builder.equations), outputs)


def call(program: Program, args: Sequence[Any]) -> Any:
    """Call `program` from the program being traced, by copying its equations in."""
    inputs: list[Var] = []
    for (name, type), arg in zip(program.parameters.fields, args, strict=True):
        what = f"`{program.name}` takes {type} as `{name}`"
        try:
            parts = list(placed_parts(arg, type))
        except CoveyError as error:
            raise mistake(what, str(error)) from None
        inputs += (var for part in parts for var in vars_of(_argument(*part[:2], what)))
    return _values(program.result, iter(current_builder().inline(program, inputs)))


def placed_parts(value: Any, type: Type, path: str = "") -> Iterator[tuple[Any, Type, str]]:
    """Splits `value` into its federated parts, and yields each with its type and path."""
    if not isinstance(type, Struct) or not _holds_placed(type):
        yield value, type, path
        return
    inside = zip(trees.fields(value, type, path), type.parts, type.paths(path), strict=True)
    for child, part, where in inside:
        yield from placed_parts(child, part, where)


def _argument(arg: Any, type: Type, what: str) -> Value:
    wanted = type.placement if isinstance(type, Federated) else None
    found = common_placement(arg, "pass")
    if found not in (None, wanted):
        raise mistake(
            what,
            f"It is given {gather(arg, found).type}, which is at the {found.name.lower()}.",
            "Move it with cv.broadcast or an aggregation, or declare another placement.",
        )
    value = conform(arg, type.member if isinstance(type, Federated) else type, wanted, what)
    if reason := type.refusal(value.type):
        raise mistake(what, reason)
    return value


def _holds_placed(type: Type) -> bool:
    return any(isinstance(part, Federated) for _, part in type.walk())


def _values(type: Type, vars: Iterator[Var]) -> Any:
    """A value of `type`, or Python containers of values for a struct of placed ones."""
    if isinstance(type, Struct) and _holds_placed(type):
        return trees.assemble(type, [_values(part, vars) for part in type.parts])
    return Value(type, tuple(next(vars) for _ in leaves(type)))


def _names(function: Callable[..., Any], count: int) -> list[str | None]:
    signature = inspect.signature(function)
    try:
        signature.bind(*range(count))
    except TypeError:
        raise mistake(
            f"`{name_of(function)}{signature}` cannot take {count} argument{'s' * (count != 1)}",
            "Give one type for each parameter, in order.",
        ) from None
    positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names: list[str | None] = [
        p.name for p in signature.parameters.values() if p.kind in positional
    ]
    return (names + [None] * count)[:count]
