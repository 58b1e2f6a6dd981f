"""Finding the call that made an Optax optimizer or schedule.

Optax keeps its numbers in closures. A call is read from those, and believed only if making it
again gives the same code with the same values.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import optax

_NAMED_CHAINS = (  # the simplest first
    *("sgd", "adam", "adamw", "adagrad", "rmsprop", "adadelta", "adamax", "adamaxw", "adabelief"),
    *("amsgrad", "lamb", "lars", "lion", "novograd", "radam", "yogi", "sign_sgd"),
)


class Call(NamedTuple):
    """A call of a function of Optax's. `named` is None if its arguments cannot be known."""

    name: str
    function: Callable[..., Any] | None
    named: dict[str, Any] | None
    listed: tuple[Any, ...] = ()


def call_that_made(value: Any) -> Call | None:
    """None unless `value` is an optimizer or a schedule that a function of Optax's made."""
    inner = _unwrapped(value).update if isinstance(value, optax.GradientTransformation) else value
    if not isinstance(inner, FunctionType) or not inner.__module__.startswith("optax."):
        return None
    name, is_made, _ = inner.__qualname__.partition(".<locals>.")
    maker, cells = getattr(sys.modules[inner.__module__], name, None), _cells_of(value)
    if not (is_made and maker):
        return None
    if maker is optax.chain:
        parts = _parts_of(value)
        named = next(filter(None, _named_chains(value, parts)), None)
        return named or Call(name, None, {}, parts)
    if maker is optax.named_chain and "transforms" in cells:
        return Call(name, None, {}, tuple(cells["transforms"]))
    if maker is optax.inject_hyperparams and {"inner_factory", "numeric_hps"} <= cells.keys():
        factory, given = cells["inner_factory"], cells["numeric_hps"] | cells.get("other_hps", {})
        for key, schedule in cells.get("sched_hps", {}).items():
            given[key] = getattr(schedule, "schedule_fn", schedule)
        return Call(f"{name}({getattr(factory, '__name__', '…')})", factory, given)
    if maker is optax.join_schedules and (found := _warmup_cosine(value, cells)):
        return found
    makers = [optax.linear_schedule] * (maker is optax.polynomial_schedule) + [maker]
    return next(filter(None, (_proved(x, cells, value) for x in makers)), Call(name, None, None))


def _named_chains(chain: Any, parts: tuple[Any, ...]) -> Iterator[Call | None]:
    """Tries Optax's own chains, such as `adam`, with the values that this chain's parts hold."""
    found: dict[str, Any] = {}
    for part in parts:
        cells = _cells_of(part)
        cells |= _cells_of(cells["inner"]) if "inner" in cells else {}
        if isinstance(part.init, FunctionType) and part.init.__qualname__.startswith("trace."):
            cells["momentum"] = cells.pop("decay", None)
        if "step_size" in cells:
            found["learning_rate"] = -cells["step_size"]
        found = cells | _cells_of(cells.get("step_size_fn")) | found
    return (_proved(getattr(optax, name), found, chain) for name in _NAMED_CHAINS)


def _warmup_cosine(schedule: Any, cells: dict[str, Any]) -> Call | None:
    with contextlib.suppress(KeyError, ValueError):
        (rise, fall), (steps,) = map(_cells_of, cells["schedules"]), cells["boundaries"]
        found = rise | {"peak_value": fall["init_value"], "warmup_steps": steps}
        found |= {"decay_steps": fall["decay_steps"] + steps, "exponent": fall["exponent"]}
        found["end_value"] = float(f"{fall['alpha'] * fall['init_value']:.12g}")
        return _proved(optax.warmup_cosine_decay_schedule, found, schedule)
    return None


def _proved(maker: Callable[..., Any], found: dict[str, Any], value: Any) -> Call | None:
    named = {name: found[name] for name in inspect.signature(maker).parameters if name in found}
    with contextlib.suppress(Exception):  # these are not its arguments
        if _is_same(maker(**named), value):
            return Call(maker.__name__, maker, named)
    return None


def _is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, optax.GradientTransformation) and isinstance(b, optax.GradientTransformation):
        return all(map(_is_same, _unwrapped(a), _unwrapped(b)))
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        return a.__code__ is b.__code__ and _is_same(_cells_of(a), _cells_of(b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(_is_same(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_is_same, a, b))
    return bool(a == b)


def _parts_of(chain: Any) -> tuple[Any, ...]:
    cells = _cells_of(chain)
    pairs = zip(cells["init_fns"], cells["update_fns"], strict=True)
    return tuple(_unwrapped(optax.GradientTransformation(*pair)) for pair in pairs)


def _unwrapped(optimizer: Any) -> Any:
    maker = getattr(optimizer.update, "__qualname__", "").partition(".")[0]
    return _cells_of(optimizer.update)["tx"] if maker == "with_extra_args_support" else optimizer


def _cells_of(value: Any) -> dict[str, Any]:
    """The variables that a function, or an optimizer's two functions, have closed over."""
    if isinstance(value, optax.GradientTransformation):
        init, update = map(_cells_of, _unwrapped(value))
        return init | update
    if not isinstance(value, FunctionType):
        return {}
    found = {}
    for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it was never assigned
            found[name] = cell.cell_contents
    return found
