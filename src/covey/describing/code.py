"""Hashes of a model's code and of a data set's transforms, which seeds of one experiment share.

They are of code and of the numbers and texts that it reads, and never of weights or rows.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from types import CodeType
from typing import Any

import xxhash

from covey.language import closures

_MOST_SETTINGS = 8  # plain items of a list or a dict, beyond which it holds data
_LAST_STEP = re.compile(r"(.*)(?:\.(\w+)|\['(\w+)'\]|\[[^\[]*\])")
_VARIES = re.compile(r"seed|\.training$", re.IGNORECASE)
_HUGGING_FACE = "_format_kwargs"  # which holds the transform of its data sets
_WRAPPED = "dataset", "datasets", "items"  # by a Subset, a ConcatDataset and covey's Collated


def code_digest(**roots: Any) -> str:
    """It is empty if it cannot be made, since a job must run whether or not it can be described."""
    try:
        return _digest(closures.fingerprint(value) for _, value in _settings_in(roots))
    except Exception:
        return ""


def transforms_digest(datasets: Iterable[Any]) -> str:
    """The same for data sets, whatever their number, order and rows, and wherever they lie."""
    try:
        parts = (part for data in datasets for part in _parts_of(data))
        found = _settings_in({f"{at}:{name}": x for at, (name, x) in enumerate(parts)})
        kept = ((re.sub("^[0-9]+:", "", path), x) for path, x in found if not _is_file_path(x))
        return _digest(sorted({f"{path} {closures.fingerprint(x)}" for path, x in kept}))
    except Exception:
        return ""


def _is_file_path(value: Any) -> bool:
    return isinstance(value, PurePath) or (isinstance(value, str) and "/" in value)


def _parts_of(data: Any) -> Iterator[tuple[str, Any]]:
    """A data set's class and attributes, without those that hold or choose its rows."""
    if isinstance(data, tuple | list | dict):
        for each in filter(_is_data_set, data.values() if isinstance(data, dict) else data):
            yield from _parts_of(each)
        return
    is_own = any(map(closures.is_users, type(data).__mro__))
    if is_own:
        yield "class", type(data)
    for name, value in getattr(data, "__dict__", {}).items():
        if _is_data_set(value) or (name in _WRAPPED and not is_own):
            yield from _parts_of(value)
        elif callable(value) or name == _HUGGING_FACE or (is_own and not _is_of_rows(value, data)):
            yield name, value


def _is_data_set(value: Any) -> bool:
    is_other = closures.is_array(value) or callable(value) or isinstance(value, Mapping)
    return hasattr(value, "__dict__") and hasattr(value, "__getitem__") and not is_other


def _is_of_rows(value: Any, data: Any) -> bool:
    """Whether an attribute looks like a count of rows, their places, or a cache of them."""
    if isinstance(value, list):
        return not all(callable(each) or isinstance(each, float) for each in value)
    if isinstance(value, dict):
        return not (value and all(isinstance(key, str) for key in value))
    return isinstance(value, range) or (type(value) is int and value == len(data))


def _settings_in(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    reached = closures.reachable(roots)
    named = set[str]().union(*(closures.names_in(x) for _, x in reached if isinstance(x, CodeType)))
    holders = dict[str, Any]()
    for path, value in reached:
        holders.setdefault(path, value)
        if closures.is_plain(value):
            step = _LAST_STEP.fullmatch(path)
            holder, name = (holders.get(step[1]), step[2] or step[3]) if step else (None, None)
            if name:  # of a configuration, only the fields that the code reads
                is_read = name in named or callable(holder)
            else:
                is_read = not isinstance(holder, list | tuple | dict) or (
                    len(holder) <= _MOST_SETTINGS
                )
            if is_read and not _VARIES.search(path):
                yield path, value
        elif isinstance(value, CodeType) or callable(value):
            yield path, value


def _digest(texts: Iterable[str]) -> str:
    return xxhash.xxh3_64_hexdigest("\n".join(texts).encode(errors="replace"))
