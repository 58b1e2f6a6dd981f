"""Picking weights by name. A weight's name is its path, as in `layers.0.w`."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from covey.errors import first_of, mistake
from covey.ir import trees
from covey.ir.trees import Array
from covey.types.analysis import leaves


def by_name(tree: Any) -> dict[str, Array]:
    shell, arrays = trees.split(tree)
    named: dict[str, Array] = {}
    for (path, _), array in zip(leaves(shell), arrays, strict=True):
        name = path or "weights"
        while name in named or name == "__metadata__":  # a key may hold a dot itself
            name += "_"
        named[name] = array
    return named


def names_in(tree: Any) -> list[str]:
    return list(by_name(tree))


def matching(patterns: Iterable[str], names: Sequence[str], argument: str) -> set[str]:
    """The names that fit a pattern such as `*.bias`, or that lie in a layer which does."""
    found = set()
    for pattern in map(str, [patterns] if isinstance(patterns, str) else patterns):
        fitting = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not fitting:
            what = f"`{argument}` has {pattern!r}, which fits no weight"
            raise mistake(what, f"They are {first_of(names, 20)}.")
        found |= fitting
    return found


def picked(tree: Any, names: Iterable[str]) -> dict[str, Array]:
    """Those of the arrays in `tree` that have these names."""
    wanted = set(names)
    return {name: array for name, array in by_name(tree).items() if name in wanted}


def replaced(tree: Any, arrays: Mapping[str, Array]) -> Any:
    """`tree` with these arrays in place of those of the same names."""
    shell, old = trees.split(tree)
    return trees.unflatten(shell, map(arrays.get, names_in(tree), old))
