"""Which program is being traced, and adding equations to it."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

from covey.errors import mistake, user_line
from covey.ir.bodies import Body
from covey.ir.intrinsics import Intrinsic
from covey.ir.program import Builder, Equation, Group, Var
from covey.types import Federated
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


def builder() -> Builder:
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
    builder().equations.append(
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
