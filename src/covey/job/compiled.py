"""The part of a job that the round loop needs: plans and settings, without clients' rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.algorithms.algorithm import Algorithm
from covey.compiler.plan import Plan
from covey.ir import randomness, trees
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.job.buffering import Buffer
from covey.job.contract import done_in, plain
from covey.job.evaluation import Evaluator
from covey.job.guarantee import Guarantee
from covey.job.sampling import Sampler
from covey.privacy.noise import Entropy

_SAMPLING = 2**32  # beyond the draws of any program


@dataclass(frozen=True, eq=False)
class CompiledJob:
    """A job's plans and settings, as the round loop uses them in simulation and deployment.

    `layout` is the pair (weights, state) as a checkpoint holds it. Each leaf is a position among
    the state's arrays, or a constant array. `secret` is the key for privacy noise and private
    sampling. A real coordinator has one, and so has a private simulation with no seed.
    """

    plan: Plan
    sampler: Sampler
    rounds: int
    seed: int
    patience: int | None
    layout: Any
    evaluation: Evaluator | None
    guarantee: Guarantee | None
    buffer: Buffer | None
    secret: bytes | None = field(default=None, repr=False)

    @property
    def names(self) -> Sequence[str]:
        return self.sampler.names

    def is_done(self, state: list[Array]) -> bool:
        """Whether a round has said, through the server's `state`, that the run should end."""
        slot = self.plan.round.state
        return (var := done_in(slot)) is not None and bool(state[slot.vars.index(var)])

    def round_seed(self, round: int) -> Seeds:
        return randomness.derive(randomness.root_seed(self.seed), round)

    def sample(self, round: int) -> NDArray[np.int64]:
        """The positions of the clients chosen for a round. Buffered rounds choose their own."""
        if self.buffer:
            return np.zeros(0, np.int64)
        coins = self.entropy(round).stream(_SAMPLING) if self.secret and self.guarantee else None
        return self.sampler.chosen(round, self.round_seed(round), coins)

    def entropy(self, round: int) -> Entropy:
        if self.secret:
            return Entropy(self.secret, round)
        return Entropy.simulated(randomness.root_seed(self.seed), round)

    def laid_out(self, state: list[Array]) -> Any:
        return trees.mapped(lambda x: np.asarray(state[x]) if type(x) is int else x, self.layout)


def layout_of(algorithm: Algorithm, state: Any) -> Any:
    weights = state = plain(state)
    if algorithm.model:
        weights = plain(algorithm.model.arranged(*algorithm.weights_in(state).values()))
    positions = {id(array): i for i, array in enumerate(trees.split(state)[1])}
    return trees.mapped(lambda array: positions.get(id(array), array), (weights, state))
