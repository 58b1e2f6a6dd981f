"""`Value`, the placeholder for data during tracing, and the scope that records equations."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, Literal, NoReturn

import jax.numpy as jnp
import numpy as np

from covey.errors import CoveyError, mistake, user_line
from covey.ir import trees
from covey.ir.bodies import Body
from covey.ir.intrinsics import Intrinsic
from covey.ir.program import Builder, Equation, Group, Var
from covey.types import Federated, Placement, Sequence, Struct, Tensor, Type
from covey.types.analysis import leaves

Scope = Builder | Literal["local code"] | None
_scope: ContextVar[Scope] = ContextVar("scope", default=None)


@contextmanager
def inside(scope: Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def is_tracing() -> bool:
    return _scope.get() is not None


def current_builder() -> Builder:
    """The program being traced."""
    scope = _scope.get()
    if scope is None:
        raise mistake(
            "a federated operation was used outside a program",
            "Put it in a function decorated with @cv.federated, and call that with the data.",
        )
    if scope == "local code":
        raise mistake(
            "a federated value or operation was used inside local code",
            "A function given to cv.map or cv.reduce runs at one party, on its arguments alone.",
            "Pass the value in as an argument, and use jax.numpy on it.",
        )
    return scope


def emit(
    intrinsic: Intrinsic,
    operands: Iterable[Group],
    result: Federated,
    bodies: Iterable[Body] = (),
    **settings: Any,
) -> Group:
    """Add an equation whose results are the leaves of `result`, and return them."""
    results = tuple(Var(leaf) for _, leaf in leaves(result) if isinstance(leaf, Federated))
    current_builder().equations.append(
        Equation(
            intrinsic,
            result.placement,
            tuple(operands),
            results,
            tuple(bodies),
            settings,
            user_line(),
        )
    )
    return results


def _elementwise(function: Callable[..., Any], flipped: bool = False) -> Callable[..., "Value"]:
    """An operator that applies `function` to every tensor, broadcasting a tensor over a struct."""

    def spread(*operands: Any) -> Any:
        nodes = list(map(trees.open_node, operands))
        if (first := next(filter(None, nodes), None)) is None:
            return function(*operands)
        shell = Struct(tuple((name, Struct()) for name, _ in first[0]))
        fields = [
            trees.fields(x, shell, "") if node else [x] * len(shell.fields)
            for x, node in zip(operands, nodes, strict=True)
        ]
        return first[1]([spread(*parts) for parts in zip(*fields, strict=True)])

    spread.__name__ = function.__name__

    def method(*operands: Any) -> "Value":
        # JAX would wrap a large Python integer round to the dtype of the other operand.
        exact = [np.int64(x) if type(x) is int and 2**31 <= abs(x) < 2**63 else x for x in operands]
        return Value._map(spread, *(exact[::-1] if flipped else exact))

    return method


class Value:
    """A placeholder for data inside a program: it has a type, but no contents.

    A function decorated with `cv.federated` receives values, and every operation returns one. Only
    covey creates them, so use the class for annotations and `isinstance`.

    - Read a dict's field as `v["name"]` or `v.name`. Fields called `type` or `keys` need the
      brackets. Unpack a tuple, or index it as `v[0]`.
    - Replace a dict's fields with `{**v, "name": other}` or `v | {"name": other}`.
    - The operators `+ - * / // % ** @ & | ~`, comparisons and `abs` apply to each tensor of values
      at one placement. A single tensor combines with every field of a struct.
    - Python's `if` and `while` cannot depend on a value. Use `jnp.where` inside `cv.map`.

    Attributes:
        type: The value's type.

    Examples:
        >>> @cv.federated("{<price=int32,count=int32>}@CLIENTS")
        ... def revenue(sales):
        ...     each = sales.price * sales["count"]
        ...     print(each)
        ...     return cv.sum(each)
        Value({int32}@CLIENTS)
        >>> print(revenue([{"price": 2, "count": 3}, {"price": 5, "count": 1}]))
        11
    """

    _map: ClassVar[Callable[..., "Value"]]  # cv.map, which is written in terms of values

    def __init__(self, type: Type, vars: Group) -> None:
        self.type = type
        self._vars = vars
        self._builder = current_builder()

    def __getitem__(self, field: Any) -> "Value":
        member = member_of(self)
        if isinstance(member, Sequence):
            self._refuse_sequence("index")
        if not isinstance(member, Struct):
            if isinstance(member, Tensor) and member.shape == ():
                self._refuse_clients("index")
            return Value._map(operator.getitem, self, field)
        if isinstance(field, str | int) and str(field) in member.names:
            return self._unzip()[member.names.index(str(field))]
        if (
            isinstance(field, int)
            and not trees.is_dict(member)
            and -len(member.names) <= field < len(member.names)
        ):
            return self._unzip()[field]
        raise mistake(f"{self.type} has no field {field!r}")

    def __getattr__(self, name: str) -> "Value":
        if name.startswith("_"):
            raise AttributeError(name)
        member = member_of(self)
        if isinstance(member, Struct) and name in member.names:
            return self[name]
        advice = (
            f"An array's methods work in local code: cv.map(lambda x: x.{name}..., value).\n"
            "Across clients, use cv.sum, cv.mean, cv.min or cv.max."
        )
        if isinstance(member, Struct) and not hasattr(np.ndarray, name):
            advice = "A state has only the fields that its algorithm's state= or client_state= has."
        raise _NoSuchAttribute(mistake(f"{self.type} has no field `{name}`", advice))

    def __iter__(self) -> Iterator["Value"]:
        member = member_of(self)
        if isinstance(member, Sequence):
            self._refuse_sequence("loop over")
        if not isinstance(member, Struct):
            self._refuse_clients("loop over")
        if trees.is_dict(member):
            raise mistake(
                f"cannot unpack {self.type}",
                "It is a dict, and JAX may put a dict's fields in another order.",
                'Take its fields by name, as in value["name"] or value.name.',
            )
        return iter(self._unzip())

    def keys(self) -> list[str]:
        """The names of the fields, so that `{**value, "name": other}` works."""
        member = member_of(self)
        return [name for name in getattr(member, "names", ()) if name is not None]

    def __contains__(self, name: str) -> bool:
        if not isinstance(member_of(self), Struct):
            self._refuse_clients("search")
        return name in self.keys()

    def __setitem__(self, field: Any, value: Any) -> NoReturn:
        raise mistake("a value cannot be changed", 'Make a new one, as in {**old, "name": new}.')

    def __or__(self, other: Any) -> Any:
        """Joins dicts, as in Python. For anything else it is elementwise."""
        if trees.is_dict(member_of(self)):
            return {**self, **other}
        return _elementwise(jnp.bitwise_or)(self, other)

    def __format__(self, spec: str) -> str:
        return self.__array__() if spec else repr(self)

    def __len__(self) -> int:
        member = member_of(self)
        if isinstance(member, Struct):
            return len(member.fields)
        raise mistake(
            f"cannot take the length of {self.type}",
            "Lengths, and the number of clients, are not known until the program runs.",
            "Count clients with cv.sum(cv.value(1, cv.CLIENTS)), and rows with cv.reduce.",
        )

    def __bool__(self) -> NoReturn:
        raise mistake(
            f"cannot branch on {self.type}",
            "A program is traced once, before there is data, so `if` and `while` cannot see it.",
            "Choose with jnp.where inside cv.map, or state a condition with cv.require.",
        )

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        current_builder()
        raise not_an_array(str(self.type))

    def __array_ufunc__(self, ufunc: Any, method: str, *operands: Any, **options: Any) -> "Value":
        """NumPy's elementwise functions and operators, as in `array * value`."""
        if method != "__call__" or options or not hasattr(jnp, ufunc.__name__):
            self.__array__()
        return _elementwise(getattr(jnp, ufunc.__name__))(*operands)

    __float__ = __int__ = __index__ = __round__ = __array__

    def __repr__(self) -> str:
        return f"Value({self.type})"

    def _unzip(self) -> list["Value"]:
        remaining = iter(vars_of(self))
        placement, fields = placement_of(self), []
        for part in member_of(self).parts:
            vars = tuple(next(remaining) for _ in leaves(part))
            placed = part if placement is None else self.type.with_parts([part])
            fields.append(Value(placed, vars))
        return fields

    def _refuse_sequence(self, verb: str) -> NoReturn:
        raise mistake(
            f"cannot {verb} {self.type}",
            "A sequence is read only when the program runs.",
            "Use cv.reduce(step, initial, sequence) or cv.sequence_map.",
        )

    def _refuse_clients(self, verb: str) -> NoReturn:
        raise mistake(
            f"cannot {verb} {self.type}",
            "A program treats all clients alike, and sees inside arrays only in local code.",
            "Use cv.map for what each party does, and cv.sum or cv.mean to combine clients.",
        )

    __add__, __radd__ = _elementwise(jnp.add), _elementwise(jnp.add, True)
    __sub__, __rsub__ = _elementwise(jnp.subtract), _elementwise(jnp.subtract, True)
    __mul__, __rmul__ = _elementwise(jnp.multiply), _elementwise(jnp.multiply, True)
    __truediv__, __rtruediv__ = _elementwise(jnp.divide), _elementwise(jnp.divide, True)
    __floordiv__ = _elementwise(jnp.floor_divide)
    __rfloordiv__ = _elementwise(jnp.floor_divide, True)
    __mod__, __rmod__ = _elementwise(jnp.mod), _elementwise(jnp.mod, True)
    __pow__, __rpow__ = _elementwise(jnp.power), _elementwise(jnp.power, True)
    __matmul__, __rmatmul__ = _elementwise(jnp.matmul), _elementwise(jnp.matmul, True)
    __and__ = _elementwise(jnp.bitwise_and)
    __neg__, __abs__ = _elementwise(jnp.negative), _elementwise(jnp.abs)
    __invert__ = _elementwise(jnp.invert)
    __lt__, __le__ = _elementwise(jnp.less), _elementwise(jnp.less_equal)
    __gt__, __ge__ = _elementwise(jnp.greater), _elementwise(jnp.greater_equal)
    __eq__ = _elementwise(jnp.equal)  # type: ignore[assignment]
    __ne__ = _elementwise(jnp.not_equal)  # type: ignore[assignment]


def not_an_array(what: str, at: str | None = None) -> CoveyError:
    return mistake(
        f"cannot use {what} as an array or a number",
        "It stands for data that is not here yet.",
        "Hand it to local code as an argument, with cv.map(function, value), or return it.",
        at=at,
    )


@contextmanager
def explaining_misuse() -> Iterator[None]:
    """Replaces the TypeError that JAX raises when it is given a `Value` with a clear error."""
    try:
        yield
    except TypeError as error:
        if f"{Value.__module__}.Value" not in str(error):
            raise
        raise not_an_array("a federated value", user_line(error)) from error


class _NoSuchAttribute(CoveyError, AttributeError):
    """Also an AttributeError, so that `hasattr` works on values."""


def member_of(value: Value) -> Type:
    return value.type.member if isinstance(value.type, Federated) else value.type


def placement_of(value: Value) -> Placement | None:
    """Where `value` is, or None if it is unplaced and may be used anywhere."""
    return value.type.placement if isinstance(value.type, Federated) else None


def vars_of(value: Value) -> Group:
    """The variables that hold `value`, which must belong to the program being traced."""
    if value._builder is not current_builder():
        raise mistake(
            f"this {value.type} belongs to another program",
            "Pass it in as an argument, or return it from the program that made it.",
        )
    return value._vars
