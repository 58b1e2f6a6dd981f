"""Programs in the wire format, and their content hash."""

import functools
import hashlib
from pathlib import PurePath
from typing import Any

import jax
import msgspec

from covey import wire
from covey.errors import CoveyError, mistake
from covey.ir.bodies import BACKENDS, Body
from covey.ir.checker import check
from covey.ir.intrinsics import INTRINSICS
from covey.ir.program import Equation, Group, Program, Var
from covey.types import Federated, Placement, Struct, Type, parse

FORMAT = 1


class _Equation(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """A stored equation. It refers to bodies by index, and to variables in order of definition."""

    intrinsic: str
    placement: Placement
    operands: list[list[int]]
    results: list[str]
    bodies: list[int]
    settings: dict[str, Any]


class _Content(msgspec.Struct, forbid_unknown_fields=True):
    """The part of a stored program that its content hash covers."""

    parameters: str
    result: str
    inputs: list[str]
    bodies: list[Any]  # each as its back end saves it
    equations: list[_Equation]
    outputs: list[int]


class _Stored(msgspec.Struct, forbid_unknown_fields=True):
    format: int
    jax: str
    name: str
    sources: list[str]
    body_names: list[str]
    content: _Content


def content_hash(program: Program) -> str:
    """A SHA-256 of what the program does, whichever file and lines it was written in."""
    return _hash(_content(program, [body.saved() for body in program.bodies]))


def identity_hash(program: Program, swap: tuple[str, str] = ("", "")) -> str:
    """As `content_hash`, but of each body's identity. It tells whether a run may resume.

    `swap` has a fingerprint that the identities may hold, and another to stand in its place.
    """
    return _hash(_content(program, [body.identity() for body in program.bodies]), swap)


def _hash(content: _Content, swap: tuple[str, str] = ("", "")) -> str:
    encoded = msgspec.msgpack.encode(content, order="sorted")
    return hashlib.sha256(encoded.replace(swap[0].encode(), swap[1].encode())).hexdigest()


def decompose(program: Program) -> Any:
    for body in program.bodies:
        if (named := body.sendable()) is not body:
            what = f"cannot save `{program.name}`, because it runs {named.name}"
            cause = body.why_not_portable and f"covey {body.why_not_portable}."
            raise mistake(what, cause, "Only code in JAX, or an exported module, is portable.")
    sources = [PurePath(equation.source).name for equation in program.equations]
    names = [body.name for body in program.bodies]
    content = _content(program, [body.saved() for body in program.bodies])
    stored = _Stored(FORMAT, jax.__version__, program.name, sources, names, content)
    return msgspec.to_builtins(stored, builtin_types=[bytes])


def rebuild(simple: Any) -> Program:
    """The program, checked. Bodies that are not portable cannot run until they are supplied."""
    if simple["format"] != FORMAT:
        raise CoveyError(
            f"Its format has version {simple['format']!r:.20}. It needs a newer covey."
        )
    stored = msgspec.convert(simple, _Stored, builtin_types=[bytes])
    content, type_of = stored.content, functools.cache(parse)
    named = enumerate(zip(content.bodies, stored.body_names, strict=True))
    bodies = {i: _body(body, name, stored.jax) for i, (body, name) in named}
    vars: dict[int, Var] = {}

    def define(types: list[str]) -> Group:
        made = tuple(Var(_of_kind(type_of(text), Federated)) for text in types)
        vars.update(enumerate(made, len(vars)))
        return made

    def use(numbers: list[int]) -> Group:
        if not all(number in vars for number in numbers):
            raise CoveyError("A variable is used before it is defined.")
        return tuple(map(vars.__getitem__, numbers))

    def equation(e: _Equation, source: str) -> Equation:
        if e.intrinsic not in INTRINSICS or not all(number in bodies for number in e.bodies):
            raise CoveyError(f"{e.intrinsic!r:.60} is not an operation, or its code is missing.")
        operands = tuple(map(use, e.operands))
        settings = {k: tuple(v) if isinstance(v, list) else v for k, v in e.settings.items()}
        code = tuple(map(bodies.__getitem__, e.bodies))
        intrinsic, results = INTRINSICS[e.intrinsic], define(e.results)
        return Equation(intrinsic, e.placement, operands, results, code, settings, source)

    inputs = define(content.inputs)
    equations = tuple(
        equation(*pair) for pair in zip(content.equations, stored.sources, strict=True)
    )
    parameters, result = _of_kind(parse(content.parameters), Struct), parse(content.result)
    program = Program(stored.name, parameters, result, inputs, equations, use(content.outputs))
    check(program)
    return program


def _content(program: Program, code: list[Any]) -> _Content:
    numbers: dict[Var, int] = {}
    bodies = {body: number for number, body in enumerate(program.bodies)}

    def define(group: Group) -> list[str]:
        numbers.update({var: number for number, var in enumerate(group, len(numbers))})
        return [str(var.type) for var in group]

    inputs = define(program.inputs)
    equations = [
        _Equation(
            e.intrinsic.name,
            e.placement,
            [[numbers[var] for var in group] for group in e.operands],
            define(e.results),
            [bodies[body] for body in e.bodies],
            dict(e.settings),
        )
        for e in program.equations
    ]
    outputs = [numbers[var] for var in program.outputs]
    return _Content(str(program.parameters), str(program.result), inputs, code, equations, outputs)


def _body(saved: Any, name: str, jax_version: str) -> Body:
    tag = saved.get("type") if isinstance(saved, dict) else None
    if not isinstance(tag, str) or tag not in BACKENDS:
        raise CoveyError(f"It has code of the kind {tag!r:.60}, which this covey cannot run.")
    backend = BACKENDS[tag]
    typed = msgspec.convert(saved, backend.saved_as, builtin_types=[bytes])
    return backend.load(typed, name, jax_version)


def _of_kind(type: Type, kind: Any) -> Any:
    if not isinstance(type, kind):
        raise CoveyError(f"{type} stands where a {kind.__name__.lower()} type is expected.")
    return type


wire.register(wire.Decomposer(Program, "covey.program", decompose, rebuild))
