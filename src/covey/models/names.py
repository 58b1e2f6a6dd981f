"""Picking weights by name. A weight's name is its path, as in `layers.0.w`."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from covey.errors import mistake
from covey.ir import trees
from covey.ir.trees import Array
from covey.types.analysis import leaves


def names_in(tree: Any) -> list[str]:
    names: dict[str, None] = {}
    for path, _ in leaves(trees.split(tree)[0]):
        name = path or "weights"
        while name in names or name == "__metadata__":  # a key may hold a dot itself
            name += "_"
        names[name] = None
    return list(names)


def matching(patterns: Iterable[str], names: Sequence[str], argument: str) -> set[str]:
    """The names that fit a pattern such as `*.bias`, or that lie in a layer which does."""
    found = set()
    for pattern in map(str, [patterns] if isinstance(patterns, str) else patterns):
        fitting = {n for n in names if fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*")}
        if not fitting:
            shown = ", ".join(names[:20]) + ", ..." * (len(names) > 20)
            raise mistake(
                f"`{argument}` has {pattern!r}, which fits no weight", f"They are {shown}."
            )
        found |= fitting
    return found


def picked(tree: Any, names: Iterable[str]) -> dict[str, Array]:
    """Those of the arrays in `tree` that have these names."""
    wanted, arrays = set(names), zip(names_in(tree), trees.split(tree)[1], strict=True)
    return {name: array for name, array in arrays if name in wanted}


def replaced(tree: Any, arrays: Mapping[str, Array]) -> Any:
    """`tree` with these arrays in place of those of the same names."""
    shell, old = trees.split(tree)
    return trees.unflatten(shell, map(arrays.get, names_in(tree), old))
