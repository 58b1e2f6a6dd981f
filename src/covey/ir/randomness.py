"""Where random values come from: a hash of the seed, the round, the party and the draw.

It is repeatable and statistically sound, but no secret: whoever knows the seed knows every draw.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Seeds = NDArray[np.uint64]


def derive(seeds: Any, labels: Any) -> Seeds:
    """An independent seed for each pair of seed and label, by the SplitMix64 mixer."""
    with np.errstate(over="ignore"):
        step = (np.asarray(labels, np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        bits = np.asarray(seeds, np.uint64) + step
        bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        return np.asarray(bits ^ (bits >> np.uint64(31)))


def root_seed(seed: int) -> Seeds:
    """The seed that a user's seed, of any size, stands for."""
    return np.asarray(np.random.SeedSequence(seed).generate_state(1, np.uint64)[0])


def server_seed(seed: Seeds) -> Seeds:
    return derive(seed, 0)


def client_seeds(seed: Seeds, clients: Any) -> Seeds:
    """A seed for each client, by its position in the whole population."""
    return derive(derive(seed, 1), clients)


def keys(seeds: Seeds, draw: int) -> NDArray[np.uint32]:
    """A JAX key for each party's seed, along a new last axis."""
    bits = derive(seeds, draw)
    return np.stack([bits >> np.uint64(32), bits & np.uint64(2**32 - 1)], -1).astype(np.uint32)
