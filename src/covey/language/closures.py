"""Finding and fingerprinting the variables, objects and code that a user's function can reach."""

import argparse
import contextlib
import dis
import enum
import functools
import importlib.util
import inspect
import itertools
import numbers
import random
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import xxhash

from covey.errors import is_users_file

GENERATORS = np.random.Generator, np.random.RandomState, random.Random

_PLAIN = numbers.Number, str, bytes, PurePath, enum.Enum, range, itertools.count, type(None)
_MAX_ITEMS = 10_000  # per container; a larger one holds data, not settings
# Libraries whose objects and closures hold the user's settings, such as a learning rate.
_HOLD_SETTINGS = "optax.", "torch.optim.", "torch.utils.data.dataloader", "torchvision.transforms."

_Found = list[tuple[str, Any]]


def frozen(function: Any) -> Any:
    """A copy of `function` whose globals and closure are not affected by later assignments."""
    if not inspect.isfunction(function):
        return function
    cells = list(function.__closure__ or ())
    for position, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            cells[position] = CellType(cell.cell_contents)
    scope = dict(function.__globals__)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def reachable(roots: Mapping[str, Any]) -> _Found:
    """Everything that the user's code in `roots` can read, with paths such as `config.rates[0]`.

    The search follows variables, attributes and containers, and gives the code object of each
    user's function. From a library's object it takes only the attributes that the user's code
    names, unless the object is an optimizer, a loader or a transform. It never enters a library's
    code.
    """
    found: _Found = []
    seen, names = set[int](), set[str]()
    pending = list(roots.items())[::-1]
    opaque: list[tuple[str, Any, set[str]]] = []  # with the attributes that have been taken
    while pending:
        path, value = pending.pop()
        found.append((path, value))
        if not (is_plain(value) or is_array(value) or id(value) in seen):
            seen.add(id(value))
            if isinstance(value, CodeType):
                names |= names_in(value)
            elif (parts := _parts_of(path, value)) is not None:
                pending += parts[::-1]
            elif not isinstance(value, ModuleType | type | FunctionType) or is_users(value):
                opaque.append((path, value, set()))
        if pending:
            continue
        for path, value, taken in opaque:
            attributes = getattr(value, "__dict__", {})
            new = sorted(names & attributes.keys() - taken)
            pending += [(f"{path}.{name}", attributes[name]) for name in new]
            taken.update(new)
    return found


def names_in(code: CodeType) -> set[str]:
    """The variables and attributes that `code` names, and its strings, which could name more."""
    texts = (x for x in constants_in(code) if isinstance(x, str))
    inner = (names_in(x) for x in code.co_consts if isinstance(x, CodeType))
    return set(code.co_names).union(texts, *inner)


def constants_in(code: CodeType) -> Iterator[Any]:
    for x in code.co_consts:
        yield from constants_in(x) if isinstance(x, CodeType) else x if type(x) is tuple else [x]


def is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN)


def is_array(value: Any) -> bool:
    """Whether it is an array of any library, or a data frame."""
    return hasattr(type(value), "__array__")


def fingerprint(value: Any) -> str:
    """A text that changes when `value` does. It omits parts that `reachable` lists separately."""
    if isinstance(value, CodeType):
        constants = (
            fingerprint(x) if isinstance(x, CodeType) else _sorted_repr(x) for x in value.co_consts
        )
        return _digest(value.co_code, str((value.co_names, *constants)).encode(errors="replace"))
    if is_plain(value):
        return repr(value)
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return _digest(f"{value.dtype}{value.shape}".encode(), flat.data)
    if isinstance(value, GENERATORS):
        state = value.getstate() if isinstance(value, random.Random) else value.__reduce__()[1:]
        return str(value.bit_generator.state if isinstance(value, np.random.Generator) else state)
    if isinstance(value, set | frozenset):
        return _sorted_repr(frozenset(filter(is_plain, value)))
    return (
        str(getattr(value, "__qualname__", "") if callable(value) else "") or type(value).__name__
    )


def _parts_of(path: str, value: Any) -> _Found | None:
    """The values directly inside `value` with their paths, or None for a library's object."""
    if isinstance(value, dict):
        items = enumerate(itertools.islice(value.items(), _MAX_ITEMS))
        return [(f"{path}[{key if is_plain(key) else i!r}]", part) for i, (key, part) in items]
    if isinstance(value, list | tuple) or type(value).__name__ == "deque":
        return [(f"{path}[{i}]", x) for i, x in enumerate(itertools.islice(value, _MAX_ITEMS))]
    if isinstance(value, functools.partial):
        return [(path, value.func), (path, value.args), (path, value.keywords)]
    if isinstance(value, MethodType):
        return [(path, value.__func__), (path, value.__self__)]
    if isinstance(value, property):
        return [(path, value.fget)]
    if isinstance(value, FunctionType) and is_users(value):
        return _named_by(value)
    if isinstance(value, type):
        own = (item for base in filter(is_users, value.__mro__) for item in vars(base).items())
        return [
            (f"{value.__name__}.{name}", part)
            for name, part in own
            if not name.startswith("__") or isinstance(part, FunctionType)
        ]
    attributes = dict(getattr(value, "__dict__", {}))
    if isinstance(value, ModuleType):
        return None
    if wrapped := attributes.get("__wrapped__") or _wrapped_by_descriptor(value):
        return [(path, wrapped)]
    is_layer = "_modules" in attributes  # of PyTorch, which may hold the user's own
    is_namespace = isinstance(value, SimpleNamespace | argparse.Namespace)
    if not (is_layer or is_namespace or any(map(is_users, type(value).__mro__))):
        if not str(getattr(value, "__module__", "")).startswith(_HOLD_SETTINGS):
            return None
        held = closed_over(value) if isinstance(value, FunctionType) else attributes.items()
        return [(f"{path}.{name}", part) for name, part in held if not name.startswith("_")]
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    attributes |= {name: getattr(value, name, None) for name in slots if name[:2] != "__"}
    attributes |= attributes.pop("_modules", {})
    for name, hooks in attributes.items() if is_layer else ():
        if "_hooks" in name and isinstance(hooks, dict):  # whose keys count all hooks ever made
            attributes[name] = OrderedDict(enumerate(hooks.values()))
    return [*((f"{path}.{name}", part) for name, part in attributes.items()), (path, type(value))]


def _wrapped_by_descriptor(value: Any) -> Any:
    if isinstance(value, functools.cached_property):
        return value.func
    return value.__func__ if isinstance(value, staticmethod | classmethod) else None


def _named_by(function: FunctionType) -> _Found:
    code, scope, name = function.__code__, function.__globals__, function.__name__
    if function.__doc__ and code.co_consts[:1] == (function.__doc__,):
        code = code.replace(co_consts=(None, *code.co_consts[1:]))
    found: _Found = [(name, code), (name, function.__defaults__), (name, function.__kwdefaults__)]
    found += closed_over(function)
    for operation, operand in dict.fromkeys(_instructions(code)):
        if operation in ("LOAD_GLOBAL", "LOAD_NAME") and operand in scope:
            found.append((operand, scope[operand]))
        elif operation == "IMPORT_NAME" and (file := _users_module(operand)):
            found.append((operand, file.read_bytes()))
    return found


def closed_over(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield name, cell.cell_contents


def _instructions(code: CodeType) -> Iterator[tuple[str, str]]:
    yield from ((x.opname, x.argval) for x in dis.get_instructions(code) if x.opcode in dis.hasname)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _users_module(name: str) -> Path | None:
    """The file of a module that a function imports as it runs, if that is the user's."""
    with contextlib.suppress(ImportError, ValueError):
        outermost = importlib.util.find_spec(name.partition(".")[0])
        if outermost and outermost.has_location and is_users_file(str(outermost.origin)):
            return Path(str(getattr(importlib.util.find_spec(name), "origin", outermost.origin)))
    return None


def is_users(value: Any) -> bool:
    """Whether a function, module or class is the user's. A class is judged by its module."""
    if isinstance(value, FunctionType):
        return is_users_file(value.__code__.co_filename)
    if isinstance(value, ModuleType):
        return bool(file := vars(value).get("__file__")) and is_users_file(str(file))
    module = inspect.getmodule(value)
    return module is None or module.__name__ == "__main__" or is_users(module)


def _sorted_repr(value: Any) -> str:
    return str(sorted(map(repr, value))) if isinstance(value, frozenset) else repr(value)


def _digest(*parts: Any) -> str:
    digest = xxhash.xxh3_128()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
