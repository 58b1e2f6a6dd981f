"""Questions about a whole type, and rebuilding one."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from covey.types.kinds import COMPLEX, FLOATS, INTEGERS, Federated, Struct, Tensor, Type, subject


@dataclass(frozen=True)
class Constraint:
    """What an operation asks of every tensor in a value."""

    dtypes: frozenset[str]
    wanted: str
    cast: str
    fixed_shape: bool = False

    def refusal(self, type: Type) -> str | None:
        """Which field falls short, why, and the way out; or None if none does."""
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
    """Whether every tensor is numeric and has a known shape."""
    return SUMMABLE.refusal(type) is None


def is_average_compatible(type: Type) -> bool:
    """Whether every tensor is float or complex."""
    return AVERAGEABLE.refusal(type) is None


def is_structure_of_integers(type: Type) -> bool:
    """Whether every tensor is an integer, which `bool` is not."""
    return ALL_INTEGERS.refusal(type) is None


def is_structure_of_floats(type: Type) -> bool:
    """Whether every tensor is a real float."""
    return ALL_FLOATS.refusal(type) is None


def contains_only(type: Type, *kinds: type[Type]) -> bool:
    """Whether `type` and every type inside it is of one of `kinds`."""
    return all(isinstance(part, kinds) for _, part in type.walk())


def same_placement(*types: Type) -> bool:
    """Whether the types hold placed values, however deep in structs, and all at one placement."""
    return len({p.placement for t in types for _, p in t.walk() if isinstance(p, Federated)}) == 1


def transform(type: Type, change: Callable[[Type], Type]) -> Type:
    """Rebuild `type` from the leaves up, passing each rebuilt part through `change`."""
    return change(type.with_parts([transform(part, change) for part in type.parts]))


def leaves(type: Type, path: str = "") -> list[tuple[str, Type]]:
    """What is left when structs are opened, in order, each with its path and its placement."""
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
