"""Clients that lie, for a simulation to try an aggregator against."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.errors import mistake, number_in, share_of
from covey.ir import randomness, trees
from covey.ir.trees import Array
from covey.language import Value
from covey.types import CLIENTS

FLAG = "faulty"  # in a client's state

_KINDS: dict[str, Callable[[Array, float, Array], Array]] = {
    "flip": lambda x, scale, key: -scale * x,
    "noise": lambda x, scale, key: x + scale * jax.random.normal(key, x.shape, x.dtype),
    "nan": lambda x, scale, key: x * np.nan,
}


def faults(share: float, kind: str = "flip", *, scale: float = 1.0) -> "Faults | None":
    """For `cv.Job(faults=)`: this share of all clients lies to every aggregator, in every round.

    "flip" sends the update times -scale, "noise" adds normal noise of deviation `scale` to each
    entry, and "nan" sends NaNs.
    """
    if kind not in list(_KINDS):
        raise mistake(f"`kind` must be one of {list(_KINDS)}, not {kind!r}")
    scale = number_in("scale", scale, 0)
    return None if share == 0 else Faults(share_of("share", share), kind, scale)


@dataclass(frozen=True)
class Faults:
    share: float
    kind: str
    scale: float

    def among(self, names: Sequence[str], seed: int) -> list[str]:
        """The names of the faulty clients."""
        if not (count := round(self.share * len(names))):
            what = f"a share of {self.share} of {len(names)} simulated clients makes none faulty"
            raise mistake(what, "Use a larger share, or more clients.")
        start = randomness.derive(randomness.root_seed(seed), 0)  # rounds count from 1
        draws = randomness.client_seeds(start, np.arange(len(names)))
        return [names[position] for position in draws.argsort()[:count]]

    def tampering(self) -> Callable[[Value], Value]:
        """What happens to the updates of one traced round."""
        flag = functools.cache(lambda: memory.recall(FLAG, False, CLIENTS)[0])
        return lambda update: cv.map(self.corrupt, update, flag(), cv.key(CLIENTS))

    def corrupt(self, update: Any, is_faulty: Array, key: Array) -> Any:
        shell, arrays = trees.split(update)
        keys = jax.random.split(key, len(arrays))
        lies = map(_KINDS[self.kind], arrays, [self.scale] * len(arrays), keys)
        return trees.unflatten(shell, map(functools.partial(jnp.where, is_faulty), lies, arrays))
