"""Decomposers that follow from a class: those of enums, named tuples and dataclasses."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any

from covey.errors import CoveyError

Pair = tuple[Callable[[Any], Any], Callable[[Any], Any]]


def derive(cls: Any) -> Pair | None:
    """Fields travel by name, so a class may later gain ones that have defaults."""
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
    """An instance made without its constructor, whose changes the values have already had."""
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
