"""Simulated faulty clients, for testing how robust an aggregator is."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from covey import language as cv
from covey.aggregators import memory
from covey.describing.calls import recorded
from covey.errors import mistake, number_in, share_of
from covey.ir import randomness, trees
from covey.ir.trees import Array
from covey.language import Value
from covey.types import CLIENTS

FLAG = "faulty"  # the field of a client's state that marks it as faulty

_KINDS: dict[str, Callable[[Array, float, Array], Array]] = {
    "flip": lambda x, scale, key: -scale * x,
    "noise": lambda x, scale, key: x + scale * jax.random.normal(key, x.shape, x.dtype),
    "nan": lambda x, scale, key: x * np.nan,
}


@recorded
def faults(share: float, kind: str = "flip", *, scale: float = 1.0) -> "Faults | None":
    """Make a share of simulated clients send corrupt updates, as `cv.Job(faults=...)`.

    The job's seed chooses the clients, and `job.faulty` has their names. In every round they
    corrupt their input to every aggregator, after any steps at the client and before the codecs.
    Their buffers and metrics stay honest. `covey rehearse` and `covey jobs submit` refuse such a
    job, and it may have at most 10 million clients.

    Args:
        share: The share of all clients that are faulty, from 0 to 1.
        kind: `"flip"` sends the update times `-scale`, `"noise"` adds normal noise of standard
            deviation `scale` to each entry, and `"nan"` sends NaNs.
        scale: The size of a flip or of the noise.

    Returns:
        The value for `faults=`, which is `None` if `share` is 0.

    Examples:
        One of four clients sends -5 in place of 1.

        >>> aggregator = cv.aggregators.chain()
        >>> def one_round(state, rows):  # a client's update is the sum of its rows
        ...     return state, {"mean": aggregator(cv.sequence_sum(rows))}
        >>> algorithm = cv.Algorithm(one_round, {})
        >>> faults = cv.aggregators.faults(0.25, "flip", scale=5.0)
        >>> job = cv.Job(algorithm, cv.data.from_clients([[1.0]] * 4), rounds=1, faults=faults)
        >>> len(job.faulty), cv.simulate(job).history[0]["mean"]
        (1, -0.5)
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
        """Return the function that corrupts the faulty clients' updates in one traced round."""
        flag = functools.cache(lambda: memory.recall(FLAG, False, CLIENTS)[0])
        return lambda update: cv.map(self.corrupt, update, flag(), cv.key(CLIENTS))

    def corrupt(self, update: Any, is_faulty: Array, key: Array) -> Any:
        shell, arrays = trees.split(update)
        keys = jax.random.split(key, len(arrays))
        lies = map(_KINDS[self.kind], arrays, [self.scale] * len(arrays), keys)
        return trees.unflatten(shell, map(functools.partial(jnp.where, is_faulty), lies, arrays))
