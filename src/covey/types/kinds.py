"""The seven kinds of type: how each prints, what it holds and what it accepts."""

import enum
import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from covey.errors import CoveyError, mistake

INTEGERS = frozenset(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
COMPLEX = frozenset({"complex64", "complex128"})
DTYPES = INTEGERS | FLOATS | COMPLEX | {"bool", "str"}
PLAIN_NAME = r"[A-Za-z0-9_][A-Za-z0-9_./]*"  # other field names are written in quotes


class Placement(enum.Enum):
    """Where a value lives."""

    SERVER = "SERVER"
    CLIENTS = "CLIENTS"

    def __str__(self) -> str:
        return self.value


SERVER, CLIENTS = Placement.SERVER, Placement.CLIENTS


class Type:
    """A type. Types are immutable, and `str` gives the notation that `parse` reads."""

    @property
    def parts(self) -> tuple["Type", ...]:
        """The types directly inside this one."""
        return ()

    def with_parts(self, parts: Iterable["Type"]) -> Self:
        return self

    def walk(self, path: str = "") -> Iterator[tuple[str, "Type"]]:
        """This type and every type inside it, outermost first, each with its field's path."""
        yield path, self
        for part, where in zip(self.parts, self.paths(path), strict=True):
            yield from part.walk(where)

    def paths(self, path: str) -> list[str]:
        """The paths of `parts`, given this type's own."""
        return [path] * len(self.parts)

    def accepts(self, source: "Type") -> bool:
        """Whether a value of type `source` may be used where this type is expected."""
        return self.refusal(source) is None

    def refusal(self, source: "Type", path: str = "") -> str | None:
        """A sentence on why this type does not accept `source`, or None if it does."""
        if isinstance(self, Abstract):
            raise CoveyError(f"the type variable {self} accepts nothing until it is bound")
        if type(source) is not type(self) or not self.fits(source):
            return f"{subject(path)} is {source}, where {self} is expected."
        pairs = zip(self.parts, source.parts, self.paths(path), strict=True)
        for index, (mine, theirs, where) in enumerate(pairs):
            if self.is_parameter(index):
                mine, theirs = theirs, mine
            if reason := mine.refusal(theirs, where):
                return reason
        return None

    def fits(self, source: Self) -> bool:
        """Whether `source`, a type of the same kind, is acceptable apart from its parts."""
        return True

    def is_parameter(self, index: int) -> bool:
        """Whether values flow into part `index`, which turns assignability round."""
        return False

    def __repr__(self) -> str:
        return str(self)

    def _forbid(self, *kinds: type["Type"]) -> None:
        for part in self.parts:
            for path, inner in part.walk():
                if isinstance(inner, kinds):
                    raise mistake(
                        f"{self} is not a valid type",
                        f"{subject(path)} is {inner}, and a {type(inner).__name__.lower()} type "
                        f"cannot stand inside a {type(self).__name__.lower()} type.",
                    )


def subject(path: str) -> str:
    """How a sentence about the field at `path` begins."""
    return f"Field `{path}`" if path else "The value"


@dataclass(frozen=True, repr=False)
class Tensor(Type):
    """An array. None stands for a dimension of unknown size, or as `shape` for an unknown rank."""

    dtype: str
    shape: tuple[int | None, ...] | None = ()

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise mistake(f"{self.dtype!r} is not a dtype", f"Use {', '.join(sorted(DTYPES))}.")
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))
            if any(size is not None and size < 0 for size in self.shape):
                raise mistake(f"{self} has a negative size", "Write None for an unknown size.")

    @property
    def numpy(self) -> np.dtype[Any]:
        if self.dtype != "bfloat16":
            return np.dtype(self.dtype)
        import ml_dtypes  # which takes most of a second

        return np.dtype(ml_dtypes.bfloat16)  # type: ignore[no-any-return]

    @property
    def fixed_shape(self) -> tuple[int, ...] | None:
        """The shape, if all of it is known."""
        if self.shape is None or None in self.shape:
            return None
        return tuple(size for size in self.shape if size is not None)

    @property
    def nbytes(self) -> int | None:
        """The bytes of a value, if the type decides them."""
        if self.fixed_shape is None or self.dtype == "str":
            return None
        return math.prod(self.fixed_shape) * self.numpy.itemsize

    def fits(self, source: Self) -> bool:
        if self.dtype != source.dtype or self.shape is None:
            return self.dtype == source.dtype
        if source.shape is None or len(source.shape) != len(self.shape):
            return False
        return all(a in (None, b) for a, b in zip(self.shape, source.shape, strict=True))

    def __str__(self) -> str:
        if self.shape is None:
            return f"{self.dtype}[...]"
        sizes = ",".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]" if sizes else self.dtype


@dataclass(frozen=True, repr=False)
class Struct(Type):
    """Ordered fields, each a name or None with a type.

    `container` makes a Python value from the fields' values. It is no part of the type's identity.
    """

    fields: tuple[tuple[str | None, Type], ...] = ()
    container: Callable[[list[Any]], Any] | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fields", tuple(map(tuple, self.fields)))
        names = [name for name in self.names if name is not None]
        if len(set(names)) < len(names):
            raise mistake(f"{self} names a field twice")

    @classmethod
    def of(cls, parts: Iterable[Type]) -> Self:
        """A struct of unnamed fields."""
        return cls(tuple((None, part) for part in parts))

    @property
    def names(self) -> tuple[str | None, ...]:
        return tuple(name for name, _ in self.fields)

    @property
    def parts(self) -> tuple[Type, ...]:
        return tuple(part for _, part in self.fields)

    def with_parts(self, parts: Iterable[Type]) -> Self:
        return replace(self, fields=tuple(zip(self.names, parts, strict=True)))

    def paths(self, path: str) -> list[str]:
        prefix = f"{path}." if path else ""
        return [f"{prefix}{i if name is None else name}" for i, name in enumerate(self.names)]

    def fits(self, source: Self) -> bool:
        return len(self.fields) == len(source.fields) and all(
            theirs in (None, mine) for mine, theirs in zip(self.names, source.names, strict=True)
        )

    def __str__(self) -> str:
        return f"<{','.join(_label(name) + str(part) for name, part in self.fields)}>"


def _label(name: str | None) -> str:
    if name is None:
        return ""
    return (name if re.fullmatch(PLAIN_NAME, name) else json.dumps(name, ensure_ascii=False)) + "="


@dataclass(frozen=True, repr=False)
class Sequence(Type):
    """A stream of any length, such as a client's rows or batches."""

    element: Type

    def __post_init__(self) -> None:
        self._forbid(Sequence, Function, Federated)

    @property
    def parts(self) -> tuple[Type, ...]:
        return (self.element,)

    def with_parts(self, parts: Iterable[Type]) -> Self:
        return replace(self, element=next(iter(parts)))

    def __str__(self) -> str:
        return f"{self.element}*"


@dataclass(frozen=True, repr=False)
class Function(Type):
    """A function of one parameter or none. Several arguments travel as a struct."""

    parameter: Type | None
    result: Type

    @property
    def parts(self) -> tuple[Type, ...]:
        return (self.result,) if self.parameter is None else (self.parameter, self.result)

    def with_parts(self, parts: Iterable[Type]) -> Self:
        *parameter, result = parts
        return replace(self, parameter=parameter[0] if parameter else None, result=result)

    def fits(self, source: Self) -> bool:
        return (self.parameter is None) == (source.parameter is None)

    def is_parameter(self, index: int) -> bool:
        return index == 0 and self.parameter is not None

    def __str__(self) -> str:
        return f"({'' if self.parameter is None else self.parameter} -> {self.result})"


@dataclass(frozen=True, repr=False)
class Federated(Type):
    """A value at a placement. `all_equal` says that every party there holds the same member."""

    member: Type
    placement: Placement
    all_equal: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.placement, Placement):
            raise mistake(f"{self.placement!r} is not a placement", "Use cv.SERVER or cv.CLIENTS.")
        if self.placement is SERVER:  # there is one server
            object.__setattr__(self, "all_equal", True)
        self._forbid(Function, Federated)

    @property
    def parts(self) -> tuple[Type, ...]:
        return (self.member,)

    def with_parts(self, parts: Iterable[Type]) -> Self:
        return replace(self, member=next(iter(parts)))

    def fits(self, source: Self) -> bool:
        return self.placement is source.placement and source.all_equal >= self.all_equal

    def __str__(self) -> str:
        member = str(self.member) if self.all_equal else f"{{{self.member}}}"
        return f"{member}@{self.placement}"


@dataclass(frozen=True, repr=False)
class Abstract(Type):
    """A type variable, as in the signatures of intrinsics."""

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class PlacementType(Type):
    """The type of the literals SERVER and CLIENTS."""

    def __str__(self) -> str:
        return "placement"
