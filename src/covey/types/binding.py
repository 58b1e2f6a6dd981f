"""Matching a generic type against a concrete one."""

from collections.abc import Iterator

from covey.errors import CoveyError
from covey.types.analysis import transform
from covey.types.kinds import Abstract, Type, subject


def bind(pattern: Type, concrete: Type) -> dict[str, Type]:
    """A type for each variable of `pattern`, such that the filled pattern accepts `concrete`."""
    uses: dict[str, list[tuple[str, Type, bool]]] = {}
    for name, path, found, is_parameter in _uses(pattern, concrete, "", is_parameter=False):
        uses.setdefault(name, []).append((path, found, is_parameter))
    bound = {name: _choose(name, found) for name, found in uses.items()}
    if reason := fill(pattern, bound).refusal(concrete):
        raise CoveyError(reason)
    return bound


def fill(pattern: Type, bound: dict[str, Type]) -> Type:
    """`pattern` with each bound variable replaced by its type."""
    return transform(pattern, lambda t: bound.get(t.name, t) if isinstance(t, Abstract) else t)


def _uses(
    pattern: Type, concrete: Type, path: str, is_parameter: bool
) -> Iterator[tuple[str, str, Type, bool]]:
    if isinstance(pattern, Abstract):
        yield pattern.name, path, concrete, is_parameter
        return
    if type(pattern) is not type(concrete) or len(pattern.parts) != len(concrete.parts):
        raise CoveyError(f"{subject(path)} is {concrete}, where {pattern} is expected.")
    parts = zip(pattern.parts, concrete.parts, pattern.paths(path), strict=True)
    for index, (mine, theirs, where) in enumerate(parts):
        yield from _uses(mine, theirs, where, is_parameter != pattern.is_parameter(index))


def _choose(name: str, uses: list[tuple[str, Type, bool]]) -> Type:
    """The first use that can hold every value given for a variable, and suits every taker."""
    for _, candidate, _ in uses:
        if all(t.accepts(candidate) if takes else candidate.accepts(t) for _, t, takes in uses):
            return candidate
    found = " and ".join(f"{t} in field `{path}`" if path else str(t) for path, t, _ in uses)
    raise CoveyError(f"{name} cannot be at once {found}.")
