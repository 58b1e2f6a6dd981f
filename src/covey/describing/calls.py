"""Values as the calls that made them, such as `sgd(learning_rate=0.1)`.

The texts go into a run's folder, and to its coordinator. So they have no array's contents, no key
or seed, and no text that an object of the user's own holds. `…` stands for what is not known.
"""

import functools
import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np
import optax
import xxhash

from covey.describing.optax_calls import call_that_made

UNKNOWN = "…"
_LONGEST = 1000  # characters
_MADE_BY = "_made_by"
_SECRET = re.compile("(^|_)(seed|key|rngs?|secret|password)$")
_RECORDED_APART = {"model", "optimizer", "options", "aggregator"}
_NOT_SETTINGS = {"optimizer", "last_epoch"}  # of a scheduler
_LIBRARIES = "covey.", "torch.", "optax."

P = ParamSpec("P")
T = TypeVar("T")


def recorded(maker: Callable[P, T]) -> Callable[P, T]:
    """Makes what `maker` returns remember the call, for `in_words`."""
    signature = inspect.signature(maker)

    @functools.wraps(maker)
    def making(*args: P.args, **keywords: P.kwargs) -> T:
        if (made := maker(*args, **keywords)) is not None:
            (bound := signature.bind(*args, **keywords)).apply_defaults()
            named = {
                name: value
                for name, value in bound.arguments.items()
                if name not in _RECORDED_APART and value is not None and value is not False
            }
            vars(made)[_MADE_BY] = called(maker.__name__, named)
        return made

    return making


def recorded_call(value: Any) -> str:
    return str(getattr(value, "__dict__", {}).get(_MADE_BY, ""))


def called(name: str, named: Mapping[str, Any], *listed: str) -> str:
    pairs = (f"{n}={in_words(x)}" for n, x in named.items() if not _SECRET.search(n))
    return f"{name}({', '.join([*listed, *pairs])})"


def in_words(value: Any) -> str:
    """Never raises, since a job must run whether or not it can be described."""
    try:
        return _in_words(value)
    except Exception:
        return UNKNOWN


def _in_words(value: Any) -> str:
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, numbers.Real):
        value = float(f"{value:.14g}") if isinstance(value, float) else value  # as for 0.1 * 0.1
        return str(value).removesuffix(".0")
    if isinstance(value, np.dtype):
        return value.name
    if hasattr(value, "shape") and not isinstance(value, type):
        if value.shape:
            return f"an array of shape {tuple(value.shape)}"
        number = np.asarray(value)[()]  # whose text has no more digits than its type
        return _in_words(number if isinstance(number, np.floating) else value.item())
    if text := recorded_call(value):
        return text
    if call := call_that_made(value):
        if call.named is None:
            return f"{call.name}({UNKNOWN})"
        return called(call.name, changed(call.function, call.named), *map(in_words, call.listed))
    if isinstance(value, optax.GradientTransformation):
        inner = getattr(value.update, "__self__", None)
        return in_words(inner) if isinstance(inner, optax.MultiSteps) else "your own optimizer"
    if isinstance(value, optax.MultiSteps):
        every = inspect.getclosurevars(schedule := value._every_k_schedule).nonlocals
        steps = every["every_k_schedule"] if schedule.__module__.startswith("optax.") else schedule
        return called("MultiSteps", {"every_k_schedule": steps}, in_words(value.inner_opt))
    if isinstance(value, list | tuple):
        parts = ", ".join(map(in_words, value))
        return f"({parts})" if isinstance(value, tuple) else f"[{parts}]"
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{in_words(k)}: {in_words(x)}' for k, x in value.items())}}}"
    if isinstance(value, functools.partial):
        return called(in_words(value.func), _numbers(value.keywords), *[UNKNOWN] * bool(value.args))
    if inspect.ismethod(value):
        return in_words(value.__self__)
    if isinstance(name := getattr(value, "__name__", None), str):
        return name if name.isidentifier() else "a function"
    return instance_in_words(value)


def instance_in_words(value: Any, name: str = "") -> str:
    """An object's class, with those of the class's arguments that it keeps under their names."""
    kind, kept = type(value), getattr(value, "__dict__", {})
    parameters = inspect.signature(kind.__init__).parameters
    names = [n for n in parameters if n in kept or hasattr(getattr(value, n, None), "shape")]
    named = changed(kind.__init__, {n: getattr(value, n) for n in names if n not in _NOT_SETTINGS})
    is_of_library = kind.__module__.startswith(_LIBRARIES)
    return called(name or kind.__name__, named if is_of_library else _numbers(named))


def changed(function: Callable[..., Any] | None, named: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that differ from the function's defaults."""
    parameters = inspect.signature(function).parameters.values() if function else ()
    usual = {p.name: in_words(p.default) for p in parameters if p.default is not p.empty}
    return {name: x for name, x in named.items() if usual.get(name) != in_words(x)}


def by_round(value_in: Callable[[int], str], rounds: int) -> str:
    """What a function of the round gives in the first round and in the last."""
    first, last = value_in(1), value_in(rounds)
    if first == last:
        return f"{first} in round 1" + f" and in round {rounds:,}" * (rounds > 1)
    return f"{first} in round 1, {last} in round {rounds:,}"


def shortened(text: str) -> str:
    """Cuts a long text, but ends it in a hash, so that texts that differ still do."""
    if len(text) <= _LONGEST:
        return text
    digest = xxhash.xxh32_hexdigest(text.encode(errors="replace"))
    return f"{text[: _LONGEST - 12]}{UNKNOWN} #{digest}"


def _numbers(named: Mapping[str, Any]) -> dict[str, Any]:
    def is_numeric(x: Any) -> bool:
        is_list = isinstance(x, list | tuple) and len(x) <= 8
        return all(map(is_numeric, x)) if is_list else isinstance(x, numbers.Real)

    return {name: x for name, x in named.items() if is_numeric(x)}
