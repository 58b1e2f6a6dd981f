"""Decomposers for the standard library's types."""

import argparse
import datetime as dt
import functools
import zoneinfo
from collections import OrderedDict
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from covey.errors import CoveyError
from covey.wire.registry import Decomposer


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
