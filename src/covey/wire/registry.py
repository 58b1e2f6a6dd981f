"""The registry of serializable types, decomposers for the standard ones, and `Secret`."""

import argparse
import builtins
import dataclasses
import datetime as dt
import enum
import functools
import importlib
import inspect
import pkgutil
import threading
import zoneinfo
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, Generic, NoReturn, TypeVar, final
from uuid import UUID

from covey.errors import CoveyError, mistake

Pair = tuple[Callable[[Any], Any], Callable[[Any], Any]]
T = TypeVar("T")


def derive(cls: Any) -> Pair | None:
    """The `decompose` and `rebuild` of an enum, named tuple or dataclass, or None for others."""
    if issubclass(cls, enum.Flag):
        return (lambda member: member.value), cls
    if issubclass(cls, enum.Enum):
        return (lambda member: member.name), cls.__members__.__getitem__
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _items_of, functools.partial(_from_items, cls)
    is_also_data = any(base.__module__ == "builtins" for base in cls.__mro__[:-1])
    if dataclasses.is_dataclass(cls) and not is_also_data:
        return _fields_of, functools.partial(_from_fields, cls)
    return None


def _fields_of(instance: Any) -> dict[str, Any]:
    return _whole(
        instance, {f.name: getattr(instance, f.name) for f in dataclasses.fields(instance)}
    )


def _items_of(instance: Any) -> dict[str, Any]:
    return _whole(instance, instance._asdict())


def _from_items(cls: Any, given: dict[str, Any]) -> Any:
    items = cls._field_defaults | given
    if items.keys() != set(cls._fields):
        raise CoveyError(f"Its fields are not {', '.join(cls._fields)}.")
    return cls._make(items[name] for name in cls._fields)


def _whole(instance: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """`fields`, if they are all that `instance` holds."""
    for name in getattr(instance, "__dict__", {}).keys() - {*fields, "__orig_class__"}:
        if not isinstance(getattr(type(instance), name, None), functools.cached_property):
            raise CoveyError(f"Its attribute `{name}` is not a field, and would be lost.")
    return fields


def _from_fields(cls: Any, given: dict[str, Any]) -> Any:
    """Rebuilds a dataclass without its constructor, which has already processed these values."""
    instance, remaining = object.__new__(cls), dict(given)
    for field in dataclasses.fields(cls):
        if field.name in remaining:
            value = remaining.pop(field.name)
        elif field.default is not dataclasses.MISSING:
            value = field.default
        elif field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        else:
            raise CoveyError(f"It lacks the field `{field.name}`.")
        object.__setattr__(instance, field.name, value)
    if remaining:
        raise CoveyError(f"It has a field {next(iter(remaining))!r:.60} that the class lacks.")
    return instance


@final
class Secret(Generic[T]):
    """Wraps a token or a private field, so that it is not logged or sent by accident.

    It prints as `Secret(...)`. It cannot be pickled or copied, and a message that holds one cannot
    be written. The value is not encrypted.

    Args:
        value: The value to wrap.

    Examples:
        >>> token = cv.wire.Secret("hunter2")
        >>> print({"token": token})
        {'token': Secret(...)}
        >>> token.reveal()
        'hunter2'
    """

    __slots__ = ("_value",)

    def __init__(self, value: T) -> None:
        self._value = value

    def reveal(self) -> T:
        """Returns the wrapped value."""
        return self._value

    def __repr__(self) -> str:
        return "Secret(...)"

    def __reduce__(self) -> NoReturn:
        raise CoveyError("a Secret cannot be pickled or copied")


@dataclass(frozen=True)
class Decomposer:
    """Says how to serialize instances of a class. Pass it to `register`.

    For a dataclass, a named tuple or an enum, leave out both functions. Fields are then stored by
    name, so the class may later gain fields with defaults, and a dataclass is rebuilt without
    running its constructor. Field types are not checked: give both functions to do that.

    Args:
        type: The class. Its subclasses are not covered.
        tag: A stable name for the class in messages, of 1 to 200 characters.
        decompose: Turns an instance into simpler values that can be written.
        rebuild: Turns those values back into an instance.

    Examples:
        >>> from fractions import Fraction
        >>> cv.wire.register(cv.wire.Decomposer(Fraction, "example.Fraction", str, Fraction))
        >>> cv.wire.loads(cv.wire.dumps(Fraction(1, 3)))
        Fraction(1, 3)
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
    """Registers classes, so that their instances can be written and read.

    Registering a decomposer again is harmless, even from a notebook cell that runs twice. Writing a
    value never registers anything.

    Args:
        *items: Decomposers, or modules to search for decomposers at their top level. For a package,
            all its modules are imported and searched.

    Raises:
        CoveyError: If a class or a tag is already registered differently. None of the items is then
            registered.

    Examples:
        >>> from typing import NamedTuple
        >>> class Point(NamedTuple):
        ...     x: int
        ...     y: int
        >>> cv.wire.register(cv.wire.Decomposer(Point, "example.Point"))
        >>> cv.wire.loads(cv.wire.dumps(Point(1, 2)))
        Point(x=1, y=2)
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


def split_items(mapping: Any) -> list[list[Any]]:
    return [list(mapping), list(mapping.values())]


def join_items(cls: Any, items: list[list[Any]]) -> Any:
    keys, values = items
    return cls(zip(keys, values, strict=True))


def _fields(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _zone_key(zone: zoneinfo.ZoneInfo) -> str:
    return _known_zone(zone.key)


def _known_zone(key: str) -> str:
    if key not in _zones():  # any other key would be taken as a path, or as a package to import
        raise CoveyError(f"{key!r:.60} is not a time zone that this machine knows.")
    return key


def _namespace(attributes: dict[str, Any]) -> argparse.Namespace:
    namespace = argparse.Namespace()
    vars(namespace).update(attributes)
    return namespace


_zones = functools.cache(zoneinfo.available_timezones)
_DATE = ("year", "month", "day")
_TIME = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")

STANDARD = (
    Decomposer(tuple, "tuple", list, tuple),
    Decomposer(set, "set", list, set),
    Decomposer(frozenset, "frozenset", list, frozenset),
    Decomposer(
        OrderedDict, "ordered dict", split_items, functools.partial(join_items, OrderedDict)
    ),
    Decomposer(complex, "complex", _fields("real", "imag"), lambda parts: complex(*parts)),
    Decomposer(bytearray, "bytearray", bytes, lambda data: bytearray(memoryview(data))),
    Decomposer(dt.date, "date", _fields(*_DATE), lambda parts: dt.date(*parts)),
    Decomposer(dt.time, "time", _fields(*_TIME), lambda p: dt.time(*p[:5], fold=p[5])),
    Decomposer(
        dt.datetime,
        "datetime",
        _fields(*_DATE, *_TIME),
        lambda p: dt.datetime(*p[:8], fold=p[8]),
    ),
    Decomposer(
        dt.timedelta,
        "timedelta",
        _fields("days", "seconds", "microseconds"),
        lambda p: dt.timedelta(*p),
    ),
    Decomposer(
        dt.timezone, "timezone", lambda z: list(z.__getinitargs__()), lambda p: dt.timezone(*p)
    ),
    Decomposer(
        zoneinfo.ZoneInfo, "zone", _zone_key, lambda key: zoneinfo.ZoneInfo(_known_zone(key))
    ),
    Decomposer(Decimal, "decimal", str, lambda text: Decimal(str.strip(text))),
    Decomposer(UUID, "uuid", lambda uuid: uuid.bytes, lambda data: UUID(bytes=data)),
    Decomposer(type(Path()), "path", Path.as_posix, Path),
    Decomposer(argparse.Namespace, "namespace", vars, _namespace),
)
