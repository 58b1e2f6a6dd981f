"""Making a module's random draws follow a key, while other threads draw too."""

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from covey.backends.pytorch.compat import ThreadMode, schema_of
from covey.backends.pytorch.threads import GENERATOR_LOCK
from covey.ir.trees import Array


def _seed_of(key: Array) -> int:
    return int(key[0]) << 32 | int(key[0] ^ key[1])  # the CPU's generator reads the lower half


@contextlib.contextmanager
def seeded(key: Array) -> Iterator[None]:
    """Seeds PyTorch's global generators, and keeps other threads from them meanwhile."""
    generators = [torch.default_generator, *torch.cuda.default_generators[:1]]
    with GENERATOR_LOCK:
        states = [generator.get_state() for generator in generators]
        for generator in generators:
            generator.manual_seed(_seed_of(key))
        try:
            yield
        finally:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)


@contextlib.contextmanager
def repeatably() -> Iterator[None]:
    """Runs a trial with PyTorch's seed fixed, and restores the user's generators afterwards."""
    with GENERATOR_LOCK:
        of_python, of_numpy = random.getstate(), np.random.get_state()
        try:
            with seeded(np.zeros(2, np.uint32)):
                yield
        finally:
            random.setstate(of_python)
            np.random.set_state(of_numpy)


@contextlib.contextmanager
def watching(drawn: list[bool]) -> Iterator[None]:
    """Adds to `drawn` whether PyTorch's global generator was used meanwhile."""
    before = torch.get_rng_state()
    yield
    drawn.append(not torch.equal(before, torch.get_rng_state()))


class OwnGenerator(ThreadMode):
    """Gives the draws that `seeded` would on a CPU, but lets other threads run meanwhile."""

    def __init__(self, key: Array) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(_seed_of(key))

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, draws = kwargs or {}, _how_it_draws(function)
        if not draws or kwargs.get("generator") is not None:
            return function(*args, **kwargs)
        if draws == "by argument":
            return function(*args, **kwargs | {"generator": self._generator})
        with GENERATOR_LOCK:
            state = torch.get_rng_state()
            torch.set_rng_state(self._generator.get_state())
            try:
                return function(*args, **kwargs)
            finally:
                self._generator.set_state(torch.get_rng_state())
                torch.set_rng_state(state)


@functools.cache
def _how_it_draws(operator: Any) -> str:
    # This attention is tagged as random, but has no dropout.
    is_attention = operator.overloadpacket.__name__.endswith("flash_attention_for_cpu")
    if torch.Tag.nondeterministic_seeded not in operator.tags or is_attention:
        return ""
    takes = any(x.name == "generator" and x.kwarg_only for x in schema_of(operator).arguments)
    return "by argument" if takes else "globally"


class ConstantDraws(ThreadMode):
    """Constants in place of random draws, to compare two ways that cannot share a generator."""

    def __torch_dispatch__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **kwargs or {}), function.overloadpacket.__name__
        if name == "native_dropout" and args[2] is not False:
            return args[0] / (1 - args[1] or 1), torch.ones_like(result[1])
        if name in ("bernoulli", "bernoulli_", "rand", "randn", "rand_like", "randn_like"):
            result.fill_(1 if name.startswith("bernoulli") else 0.5)
        return result
