"""Finding the random generators that a data set can draw from, and seeding them for one read."""

import contextlib
import functools
import itertools
import pickle
import random
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from covey.backends.pytorch.tensors import is_instance
from covey.backends.pytorch.threads import GENERATOR_LOCK
from covey.data.datasets import is_dataset
from covey.ir.randomness import derive
from covey.language import closures

_MAX_ITEMS = 64  # a longer container holds examples, unless it begins with a data set or generator
_INERT = str, bytes, int, float, type(None), ModuleType


class Generators:
    """Python's, NumPy's and PyTorch's global generators, and those that `data` holds."""

    def __init__(self, data: Any) -> None:
        self._all: list[Any] = [random, np.random]
        if torch := sys.modules.get("torch"):
            self._all.append(torch.default_generator)
        with GENERATOR_LOCK:
            self._all += [held for held in _held_by(data) if held not in self._all]

    @contextlib.contextmanager
    def seeded(self, seed: Any) -> Iterator[None]:
        """Seeds each generator, keeps other threads from them, and restores them afterwards."""
        with GENERATOR_LOCK:
            states = list(map(_state_of, self._all))
            try:
                seeds = derive(seed, np.arange(len(self._all))).tolist()
                for generator, own in zip(self._all, seeds, strict=True):
                    _seed(generator, own)
                yield
            finally:
                for generator, state in zip(self._all, states, strict=True):
                    _restore(generator, state)

    @contextlib.contextmanager
    def watched(self, seed: int = 0) -> Iterator[Callable[[], bool]]:
        """As `seeded`. Yields a function that tells whether anything has been drawn so far."""
        with self.seeded(seed):
            before = self._fingerprint()
            yield lambda: self._fingerprint() != before

    def _fingerprint(self) -> list[Any]:
        states = (x.numpy() if hasattr(x, "numpy") else x for x in map(_state_of, self._all))
        return [x if isinstance(x, tuple) else pickle.dumps(x) for x in states]


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.BitGenerator):
        return generator.state
    if hasattr(generator, "getstate"):
        return generator.getstate()
    return generator.get_state() if _is_torch(generator) else generator.get_state(legacy=False)


def _restore(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        if not _is_torch(generator) and state["bit_generator"] == "MT19937":
            state["state"]["key"] = state["state"]["key"].tolist()  # which NumPy reads far faster
        generator.set_state(state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, np.random.BitGenerator):
        generator.state = type(generator)(seed).state
    elif _is_torch(generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.RandomState):  # whose `seed` needs a Mersenne Twister
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
    else:
        generator.seed(seed % 2**32)


def _is_torch(value: Any) -> bool:
    return is_instance(value, "torch", "Generator")


def _is_generator(value: Any) -> bool:
    kinds = (np.random.BitGenerator, *closures.GENERATORS)
    return _is_torch(value) or (isinstance(value, kinds) and type(value) is not random.SystemRandom)


def _held_by(data: Any) -> list[Any]:
    """The generators that `data` can reach, in an order that depends only on how it holds them."""
    found, seen, pending = [], dict[int, Any](), [data]
    while pending:
        value = pending.pop()
        if id(value) in seen or isinstance(value, _INERT):
            continue
        seen[id(value)] = value
        if isinstance(value, np.random.Generator):
            pending.append(value.bit_generator)
        elif _is_generator(value):
            found.append(value)
        elif not closures.is_array(value):
            pending += _parts_of(value)
    return found


def _parts_of(value: Any) -> list[Any]:
    """What `value` refers to. Unlike `closures.reachable`, this enters libraries' objects too."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        if len(items) <= _MAX_ITEMS:
            return list(items)
        first = next(iter(items))
        return list(items) if _is_generator(first) or is_dataset(first) else [first]
    if isinstance(value, FunctionType):
        return _named_by(value)
    if isinstance(value, type):
        bases = filter(closures.is_users, value.__mro__)
        return [part for base in bases for part in vars(base).values()]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if callable(value) and hasattr(type(value), "__self__"):  # a bound method
        return [value.__self__, getattr(value, "__func__", None)]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    slots = (name for base in type(value).__mro__ for name in vars(base).get("__slots__", ()))
    parts = [type(value), *(getattr(value, name, None) for name in slots)]
    return parts + list(getattr(value, "__dict__", {}).values())


def _named_by(function: FunctionType) -> list[Any]:
    parts = [function.__defaults__, function.__kwdefaults__]
    parts += (value for _, value in closures.closed_over(function))
    if closures.is_users(function):
        names = sorted(closures.names_in(function.__code__))
        parts += map(function.__globals__.get, names)
        modules = [x for x in parts if isinstance(x, ModuleType) and closures.is_users(x)]
        parts += (vars(module).get(name) for module, name in itertools.product(modules, names))
    return parts
