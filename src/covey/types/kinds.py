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
    """Where a value lives. The two members are also `cv.SERVER` and `cv.CLIENTS`.

    Attributes:
        SERVER: At the one server.
        CLIENTS: At each client.

    Examples:
        >>> cv.types.parse("{int32}@CLIENTS").placement is cv.types.Placement.CLIENTS
        True
    """

    SERVER = "SERVER"
    CLIENTS = "CLIENTS"

    def __str__(self) -> str:
        return self.value


SERVER, CLIENTS = Placement.SERVER, Placement.CLIENTS


class Type:
    """The base class of all types.

    Types are immutable and compare by value. `str` gives the notation that `cv.types.parse` reads.

    Examples:
        >>> vector = cv.types.parse("float32[?]")
        >>> vector.accepts(cv.types.parse("float32[3]"))
        True
        >>> vector.refusal(cv.types.parse("int32[3]"))
        'The value is int32[3], where float32[?] is expected.'
    """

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
        """Whether a value of type `source` may be used where this type is expected.

        Dtypes must be equal. `?` accepts any size, a named field accepts an unnamed one, and
        `{T}@CLIENTS` accepts `T@CLIENTS`.

        Args:
            source: The type of the value.
        """
        return self.refusal(source) is None

    def refusal(self, source: "Type", path: str = "") -> str | None:
        """Explains why this type does not accept `source`.

        Args:
            source: The type of the value.
            path: The name by which to call the value, if it is a field of another.

        Returns:
            A sentence that gives the field and the reason, or `None` if `source` is accepted.
        """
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
        """Whether part `index` is a function's parameter, for which acceptance is reversed."""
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
    """The type of an array, written as in `int32` or `float32[?,784]`.

    Args:
        dtype: One of `bool`, `int8` to `int64`, `uint8` to `uint64`, `float16`, `bfloat16`,
            `float32`, `float64`, `complex64`, `complex128` and `str`, as text.
        shape: The size of each axis, with `None` for an unknown size. `None` in place of the tuple
            is an unknown rank. By default, the tensor is a scalar.

    Examples:
        >>> cv.types.Tensor("float32", (None, 784))
        float32[?,784]
    """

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
    """The type of ordered fields, written as in `<int32,bool>` or `<a=int32,b=bool>`.

    In Python, a struct is a dict if all its fields are named, and otherwise a tuple. A pytree keeps
    its own class.

    Args:
        fields: A `(name, type)` pair for each field. The name may be `None`.
        container: A function that builds the Python value from a list of the fields' values. It is
            ignored when types are compared.

    Examples:
        >>> from covey.types import Struct, Tensor
        >>> Struct((("x", Tensor("float32", (2,))), ("y", Tensor("int32"))))
        <x=float32[2],y=int32>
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
    """The type of any number of elements, such as a client's rows, written as in `int32*`.

    Args:
        element: The type of each element. It cannot hold a sequence, a function or a federated
            type.

    Examples:
        >>> cv.types.Sequence(cv.types.parse("<float32[784],int64>"))
        <float32[784],int64>*
    """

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
    """The type of a function, such as a program's `.type`, written as in `(int32 -> bool)`.

    Args:
        parameter: The type of the argument, or `None` if there is none. Several arguments form a
            struct.
        result: The type of the result.

    Examples:
        >>> cv.types.Function(cv.types.Tensor("int32"), cv.types.Tensor("bool"))
        (int32 -> bool)
    """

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
    """The type of a value at a placement, written as in `{int32}@CLIENTS` or `int32@SERVER`.

    Args:
        member: The type of what one party holds. It cannot hold a function or a federated type.
        placement: `cv.SERVER` or `cv.CLIENTS`.
        all_equal: Whether every party holds the same value, which is written without braces. It is
            always true at the server.

    Examples:
        >>> count = cv.types.Tensor("int32")
        >>> cv.types.Federated(count, cv.CLIENTS)
        {int32}@CLIENTS
        >>> cv.types.Federated(count, cv.CLIENTS, all_equal=True)
        int32@CLIENTS
    """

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
    """A type variable, such as `T`. It is for signatures, and a program cannot take one.

    Args:
        name: The variable's name. `parse` reads a capital, optionally followed by one small letter
            or digit.

    Examples:
        >>> cv.types.Sequence(cv.types.Abstract("T"))
        T*
    """

    name: str

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, repr=False)
class PlacementType(Type):
    """The type of `cv.SERVER` and `cv.CLIENTS` themselves, for use in signatures only.

    Examples:
        >>> cv.types.parse("placement") == cv.types.PlacementType()
        True
    """

    def __str__(self) -> str:
        return "placement"
