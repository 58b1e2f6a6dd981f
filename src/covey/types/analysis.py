"""Predicates on types, rebuilding a type, and binding a generic type's variables."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from covey.errors import CoveyError
from covey.types.kinds import (
    COMPLEX,
    FLOATS,
    INTEGERS,
    Abstract,
    Federated,
    Struct,
    Tensor,
    Type,
    subject,
)


@dataclass(frozen=True)
class Constraint:
    """What an operation asks of every tensor in a value."""

    dtypes: frozenset[str]
    wanted: str
    cast: str
    fixed_shape: bool = False

    def refusal(self, type: Type) -> str | None:
        """Says which field breaks the constraint, why, and how to fix it. None if none does."""
        for path, part in type.walk():
            if isinstance(part, Struct | Federated):
                continue
            fact = f"{subject(path)} is {part}"
            if not isinstance(part, Tensor):
                return f"{fact}, which is not a tensor.\nReduce it to one first, with cv.reduce."
            if part.dtype not in self.dtypes:
                cast = f"Convert it with .astype('{self.cast}') inside cv.map"
                return f"{fact}, which does not hold {self.wanted}.\n{cast}, or leave it out."
            if self.fixed_shape and part.fixed_shape is None:
                return (
                    f"{fact}, so its length may differ between clients.\n"
                    "Pad or reduce it to a fixed length inside cv.map, or leave it out."
                )
        return None


SUMMABLE = Constraint(INTEGERS | FLOATS | COMPLEX, "numbers", "int32", fixed_shape=True)
AVERAGEABLE = Constraint(FLOATS | COMPLEX, "floats", "float32")
ALL_INTEGERS = Constraint(INTEGERS, "integers", "int32")
ALL_FLOATS = Constraint(FLOATS, "real floats", "float32")
ALL_REAL = Constraint(INTEGERS | FLOATS, "real numbers", "float32")


def is_sum_compatible(type: Type) -> bool:
    """Whether a type holds only numeric tensors of known shape, as `cv.sum` needs.

    Args:
        type: The type to test. Structs and placements are looked into.

    Examples:
        >>> from covey.types import is_sum_compatible, parse
        >>> is_sum_compatible(parse("<int32,float32[3]>")), is_sum_compatible(parse("float32[?]"))
        (True, False)
    """
    return SUMMABLE.refusal(type) is None


def is_average_compatible(type: Type) -> bool:
    """Whether a type holds only float or complex tensors, as `cv.mean` needs.

    Args:
        type: The type to test. Structs and placements are looked into, and shapes are ignored.

    Examples:
        >>> from covey.types import is_average_compatible, parse
        >>> is_average_compatible(parse("float32[3]")), is_average_compatible(parse("int32"))
        (True, False)
    """
    return AVERAGEABLE.refusal(type) is None


def is_structure_of_integers(type: Type) -> bool:
    """Whether a type holds only integer tensors. `bool` does not count as an integer.

    Args:
        type: The type to test. Structs and placements are looked into.

    Examples:
        >>> cv.types.is_structure_of_integers(cv.types.parse("<int32,uint8[?]>"))
        True
        >>> cv.types.is_structure_of_integers(cv.types.parse("<int32,bool>"))
        False
    """
    return ALL_INTEGERS.refusal(type) is None


def is_structure_of_floats(type: Type) -> bool:
    """Whether a type holds only tensors of real floats.

    Args:
        type: The type to test. Structs and placements are looked into.

    Examples:
        >>> cv.types.is_structure_of_floats(cv.types.parse("<float32,bfloat16[?]>"))
        True
        >>> cv.types.is_structure_of_floats(cv.types.parse("complex64"))
        False
    """
    return ALL_FLOATS.refusal(type) is None


def contains_only(type: Type, *kinds: type[Type]) -> bool:
    """Whether a type, and every type inside it at any depth, is of the given kinds.

    Args:
        type: The type to test.
        *kinds: The allowed subclasses of `Type`.

    Examples:
        >>> from covey.types import Struct, Tensor, contains_only, parse
        >>> contains_only(parse("<int32,<bool>>"), Struct, Tensor)
        True
        >>> contains_only(parse("<int32,bool*>"), Struct, Tensor)
        False
    """
    return all(isinstance(part, kinds) for _, part in type.walk())


def same_placement(*types: Type) -> bool:
    """Whether the federated types in `types`, at any depth, all have one placement.

    The answer is false if there is no federated type among them.

    Args:
        *types: The types to compare.

    Examples:
        >>> from covey.types import parse, same_placement
        >>> same_placement(parse("{int32}@CLIENTS"), parse("<bool@CLIENTS>"))
        True
        >>> same_placement(parse("{int32}@CLIENTS"), parse("int32@SERVER"))
        False
    """
    return len({p.placement for t in types for _, p in t.walk() if isinstance(p, Federated)}) == 1


def transform(type: Type, change: Callable[[Type], Type]) -> Type:
    """Rebuilds a type from the leaves up.

    Args:
        type: The type to start from.
        change: Called on every part, after that part's own parts, and last on the whole. It returns
            the type to put in that place.

    Examples:
        >>> from covey.types import Tensor, parse, transform
        >>> def halved(part):
        ...     return Tensor("float16", part.shape) if isinstance(part, Tensor) else part
        >>> transform(parse("{<w=float32[3],b=float32>}@CLIENTS"), halved)
        {<w=float16[3],b=float16>}@CLIENTS
    """
    return change(type.with_parts([transform(part, change) for part in type.parts]))


def leaves(type: Type, path: str = "") -> list[tuple[str, Type]]:
    """The non-struct types inside `type`, in order, each with its path. They keep any placement."""
    if isinstance(type, Struct):
        inside = zip(type.parts, type.paths(path), strict=True)
        return [leaf for part, where in inside for leaf in leaves(part, where)]
    if isinstance(type, Federated):
        return [(where, type.with_parts([leaf])) for where, leaf in leaves(type.member, path)]
    return [(path, type)]


def with_leaves(type: Type, parts: Iterable[Type]) -> Type:
    """`type` with its tensors replaced, in order, by `parts`."""
    remaining = iter(parts)
    return transform(type, lambda part: next(remaining) if isinstance(part, Tensor) else part)


def tensors(type: Type) -> list[Tensor]:
    """Every tensor type inside `type`, in order."""
    return [part for _, part in type.walk() if isinstance(part, Tensor)]


def bytes_of(type: Type) -> int | None:
    """The bytes of a value, if it is a tensor whose type decides them."""
    return type.nbytes if isinstance(type, Tensor) else None


def bind(pattern: Type, concrete: Type) -> dict[str, Type]:
    """Finds a type for each variable in `pattern`, so that the pattern accepts `concrete`.

    Args:
        pattern: A type with variables, such as `{T}@CLIENTS`.
        concrete: The type to match.

    Returns:
        A dict from each variable's name to its type.

    Raises:
        CoveyError: If no choice of types fits.

    Examples:
        >>> from covey.types import bind, parse
        >>> bind(parse("{<T,U>}@CLIENTS"), parse("{<float32[3],int32>}@CLIENTS"))
        {'T': float32[3], 'U': int32}
    """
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
    """The first use whose type accepts all the values given, and is accepted by all parameters."""
    for _, candidate, _ in uses:
        if all(t.accepts(candidate) if takes else candidate.accepts(t) for _, t, takes in uses):
            return candidate
    found = " and ".join(f"{t} in field `{path}`" if path else str(t) for path, t, _ in uses)
    raise CoveyError(f"{name} cannot be at once {found}.")
