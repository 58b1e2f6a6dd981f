"""Which types may be written and read, and under which tags. Nothing else is ever looked up."""

import builtins
import importlib
import inspect
import pkgutil
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Generic, NoReturn, TypeVar, final

from covey.errors import CoveyError, mistake
from covey.wire.derived import derive

T = TypeVar("T")


@final
class Secret(Generic[T]):
    """A value that is not printed, and makes any message that holds it fail to be written."""

    __slots__ = ("_value",)

    def __init__(self, value: T) -> None:
        self._value = value

    def reveal(self) -> T:
        return self._value

    def __repr__(self) -> str:
        return "Secret(...)"

    def __reduce__(self) -> NoReturn:
        raise CoveyError("a Secret cannot be pickled or copied")


@dataclass(frozen=True)
class Decomposer:
    """How instances of exactly `type` travel under `tag`.

    `decompose` turns one into simpler values, and `rebuild` turns those back. For a dataclass, a
    named tuple or an enum, both may be left out.
    """

    type: builtins.type
    tag: str
    decompose: Callable[[Any], Any] | None = None
    rebuild: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Entry:
    declared: Decomposer
    decompose: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


# Types that the format itself holds, and so cannot be given another meaning.
NATIVE = frozenset({type(None), bool, int, float, str, bytes, list, dict, Secret})

by_type: dict[type, Entry] = {}
by_tag: dict[str, Entry] = {}
_lock = threading.Lock()


def register(*items: Decomposer | ModuleType) -> None:
    """Register decomposers, or every one at the top level of a module or a package's modules.

    Registering one again is harmless. If one clashes with another, none is registered.
    """
    entries = [_entry(decomposer) for item in items for decomposer in _decomposers(item)]
    with _lock:
        types, tags = dict(by_type), dict(by_tag)
        for entry in entries:
            new = entry.declared
            for known in filter(None, (types.get(new.type), tags.get(new.tag))):
                if _identity(old := known.declared) != _identity(new):
                    raise mistake(
                        f"cannot register {new.type.__qualname__} as {new.tag!r}",
                        f"{old.type.__qualname__} is already registered as {old.tag!r}.",
                        "A type has one tag and one pair of functions, and a tag has one type.",
                    )
            types[new.type] = tags[new.tag] = entry
        by_type.update(types)
        by_tag.update(tags)


def _decomposers(item: Decomposer | ModuleType) -> list[Decomposer]:
    if isinstance(item, Decomposer):
        return [item]
    if not isinstance(item, ModuleType):
        advice = 'Write wire.register(wire.Decomposer(MyClass, "myapp.MyClass")).'
        raise mistake(f"register takes decomposers or modules, not {item!r:.60}", advice)
    found = [value for value in vars(item).values() if isinstance(value, Decomposer)]
    for module in pkgutil.iter_modules(getattr(item, "__path__", [])):
        if module.name != "__main__":
            found += _decomposers(importlib.import_module(f"{item.__name__}.{module.name}"))
    return found


def _entry(decomposer: Decomposer) -> Entry:
    cls, tag = decomposer.type, decomposer.tag
    if not isinstance(cls, type) or not isinstance(tag, str) or not 0 < len(tag) <= 200:
        raise mistake("a decomposer takes a class, then a tag of 1 to 200 characters")
    if cls in NATIVE or cls.__module__ == "numpy":
        raise mistake(f"{cls.__name__} cannot be given a decomposer")
    if decomposer.decompose and decomposer.rebuild:
        return Entry(decomposer, decomposer.decompose, decomposer.rebuild)
    derived = None if decomposer.decompose or decomposer.rebuild else derive(cls)
    if derived is None:
        raise mistake(
            f"the decomposer of {cls.__qualname__} needs both `decompose` and `rebuild`",
            "Only for a dataclass, a named tuple or an enum may both be left out.",
        )
    return Entry(decomposer, *derived)


def _identity(decomposer: Decomposer) -> Any:
    return _essence((decomposer.type, decomposer.tag, decomposer.decompose, decomposer.rebuild), 8)


def _essence(value: Any, depth: int) -> Any:
    """What stays the same when a notebook runs the definition of `value` a second time."""
    if isinstance(value, MethodType):
        value = value.__func__
    if isinstance(value, FunctionType):
        value = (
            value.__code__,
            value.__defaults__,
            *inspect.getclosurevars(value).nonlocals.values(),
        )
    elif isinstance(value, CodeType):
        value = value.co_code, value.co_names, *value.co_consts
    if isinstance(value, tuple):
        return [_essence(part, depth - 1) for part in value] if depth else None
    return repr(value)
