"""Programs in the wire format, and their content hash."""

import functools
import hashlib
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import jax
import msgspec
import numpy as np

from covey import wire
from covey.errors import CoveyError, mistake
from covey.ir.bodies import Body, PythonBody, TracedBody
from covey.ir.checker import check
from covey.ir.exports import export_bytes, import_body
from covey.ir.intrinsics import INTRINSICS
from covey.ir.program import Equation, Group, Program, Var
from covey.types import Federated, Placement, Struct, Type, parse

FORMAT = 1


class _Portable(msgspec.Struct, tag="portable", forbid_unknown_fields=True):
    export: bytes


class _Python(msgspec.Struct, tag="python", forbid_unknown_fields=True):
    name: str
    parameters: str
    result: str


class _Equation(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    """Operands and bodies are positions. Variables are numbered as they are defined."""

    intrinsic: str
    placement: Placement
    operands: list[list[int]]
    results: list[str]
    bodies: list[int]
    settings: dict[str, Any]


class _Content(msgspec.Struct, forbid_unknown_fields=True):
    """All that the hash covers."""

    parameters: str
    result: str
    inputs: list[str]
    bodies: list[_Portable | _Python]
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
    return hashlib.sha256(msgspec.msgpack.encode(_content(program), order="sorted")).hexdigest()


def decompose(program: Program) -> Any:
    for body in bodies_of(program):
        if isinstance(body, TracedBody) and body.calls:
            what = f"cannot save `{program.name}`, because it runs {body.calls[0].name}"
            raise mistake(what, "Only a model in JAX, or one that covey converts, is portable.")
    sources = [PurePath(equation.source).name for equation in program.equations]
    names = [body.name for body in bodies_of(program)]
    stored = _Stored(FORMAT, jax.__version__, program.name, sources, names, _content(program))
    return msgspec.to_builtins(stored, builtin_types=[bytes])


def rebuild(simple: Any) -> Program:
    """The program, checked. Its Python bodies cannot run until `with_python` supplies them."""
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


def with_python(program: Program, given: Mapping[str, PythonBody]) -> Program:
    """`program` with each of its Python bodies taken, by name, from `given`."""

    def supplied(body: Body) -> Body:
        if isinstance(body, TracedBody):
            return body
        found = given.get(body.name)
        if found is None or (found.parameters, found.result) != (body.parameters, body.result):
            raise mistake(
                f"`{program.name}` calls the Python body `{body.name}`, stored only by name",
                f"Pass a @cv.python function of that name from {body.parameters} to {body.result}, "
                f"as python=[{body.name}].",
            )
        return found

    return with_bodies(program, {body: supplied(body) for body in bodies_of(program)})


def with_bodies(program: Program, new: Mapping[Body, Body]) -> Program:
    equations = (
        replace(e, bodies=tuple(new.get(body, body) for body in e.bodies))
        for e in program.equations
    )
    return replace(program, equations=tuple(equations))


def by_name(body: Body) -> Body:
    """`body` as it can be stored. Code that calls Python becomes a name, such as `PyTorch#1f2e`."""
    if isinstance(body, PythonBody) or not body.calls:
        return body
    digest = hashlib.sha256(msgspec.msgpack.encode(_code(body))).hexdigest()[:16]
    name = f"{body.calls[0].name.strip('`')}#{digest}"
    return PythonBody(name, Struct.of(body.takes), Struct.of(body.gives), body)


def _content(program: Program) -> _Content:
    numbers: dict[Var, int] = {}
    bodies = {body: number for number, body in enumerate(bodies_of(program))}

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
    code = list(map(_code, bodies))
    outputs = [numbers[var] for var in program.outputs]
    return _Content(str(program.parameters), str(program.result), inputs, code, equations, outputs)


def _code(body: Body) -> _Portable | _Python:
    if isinstance(body, PythonBody):
        return _Python(body.name, str(body.parameters), str(body.result))
    if not body.calls:
        return _Portable(export_bytes(body))
    # It has no export, and is only ever hashed. Its text holds the addresses of some objects.
    text = re.sub(r"0x[0-9a-f]+", "", body.jaxpr.pretty_print(use_color=False))
    return _Portable(b"".join([text.encode(), *(np.array(x).tobytes() for x in body.jaxpr.consts)]))


def bodies_of(program: Program) -> list[Body]:
    return list(dict.fromkeys(body for e in program.equations for body in e.bodies))


def _body(stored: _Portable | _Python, name: str, jax_version: str) -> Body:
    if isinstance(stored, _Portable):
        return import_body(name, stored.export, jax_version)

    def absent(*args: Any) -> None:
        raise CoveyError(f"the Python body `{stored.name}` was stored only by name")

    parameters = _of_kind(parse(stored.parameters), Struct)
    return PythonBody(stored.name, parameters, parse(stored.result), absent)


def _of_kind(type: Type, kind: Any) -> Any:
    if not isinstance(type, kind):
        raise CoveyError(f"{type} stands where a {kind.__name__.lower()} type is expected.")
    return type


wire.register(wire.Decomposer(Program, "covey.program", decompose, rebuild))
