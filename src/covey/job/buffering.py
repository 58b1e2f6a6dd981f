"""Buffered asynchronous rounds (FedBuff; Nguyen et al. 2022), wherever the clients are.

A round ends as soon as a buffer of updates is full, and slower clients work on. An update's
staleness is how many rounds have ended since its client was asked.
"""

from collections.abc import Container, Iterator
from dataclasses import dataclass

import numpy as np

from covey.aggregators.memory import FRESHNESS
from covey.compiler.plan import Plan
from covey.errors import mistake, whole_number
from covey.ir import intrinsics as op
from covey.ir import randomness
from covey.ir.outcome import Outcome, Unmet
from covey.ir.program import Values
from covey.ir.randomness import Seeds
from covey.job.contract import MEMORY
from covey.job.sampling import Sampler

MAX_STALENESS = 10
_FRESHNESS = f"{MEMORY}.{FRESHNESS}"  # its path in the server's state
_ORDER = 4  # the label of the seed that orders the idle clients


@dataclass(frozen=True)
class Buffer:
    size: int
    max_staleness: int

    @classmethod
    def of(cls, size: int, max_staleness: int) -> "Buffer":
        return cls(whole_number("buffer", size), whole_number("max_staleness", max_staleness, 0))

    def check(self, plan: Plan, sampler: Sampler | None, is_private: bool) -> None:
        advice = "Leave `buffer` out, for synchronous rounds."
        if is_private or any(exchange.masked for exchange in plan.exchanges):
            what = "secure sums and the account of privacy need a round's clients to start together"
            raise mistake(what, advice)
        operations = {equation.intrinsic for equation in plan.program.equations}
        if len(plan.exchanges) != 1 or op.SELECT in operations:
            what = f"`buffer` needs a round of one exchange, and this has {len(plan.exchanges)}"
            raise mistake(what, advice)
        if plan.round.state.var_at(_FRESHNESS) not in plan.exchanges[0].context.values():
            raise mistake(
                "`buffer` discounts what clients give an aggregator, and this round calls none",
                "In place of cv.mean, call cv.aggregators.chain() on the clients' changes.",
            )
        if sampler and not (sampler.is_fixed_draw and self.size <= sampler.size):
            raise mistake(
                "with `buffer`, `cohort` is the number of clients that work at once",
                f"Make it a number of at least {self.size}, with no Poisson sampling.",
            )


class Arrivals:
    """Records who arrived in one buffered round, how stale each was, and who was given up.

    Clients take positions in `outcome` in the order in which they arrive or are given up.
    """

    def __init__(self, buffer: Buffer, plan: Plan, round: int, outcome: Outcome) -> None:
        self._buffer, self._plan, self._round, self._outcome = buffer, plan, round, outcome
        self._staleness: list[int] = []

    def __len__(self) -> int:
        """How many updates count so far."""
        return len(self._staleness)

    @property
    def missing(self) -> int:
        return self._buffer.size - len(self)

    @property
    def mean_staleness(self) -> float:
        return float(np.mean(self._staleness or 0))

    def too_stale(self, asked: int) -> Unmet | None:
        """The reason to give up on a client asked in round `asked`, or None if there is none."""
        if self._round - asked <= (most := self._buffer.max_staleness):
            return None
        return Unmet(f"it was still at work {most + 1} rounds after it was asked")

    def discounted(self, sent: Values, asked: int) -> Values:
        """The values `sent` in round `asked`, with the discount 1 / √(1 + staleness) set."""
        freshness = np.asarray((1 + self._round - asked) ** -0.5, np.float32)
        state = self._plan.round.state
        return sent | {state.vars[state.paths.index(_FRESHNESS)]: freshness}

    def place(self, client: int) -> int:
        """Gives `client` the next position in the outcome, and returns that."""
        self._outcome.extras.append(client)
        return len(self._outcome.extras) - 1

    def count(self, asked: int, updates: int = 1) -> None:
        self._staleness += [self._round - asked] * updates


def idle_clients(clients: int, busy: Container[int], seed: Seeds) -> Iterator[int]:
    """Yields the clients that are not `busy`, in random order, without listing them all first."""
    rng, moved = np.random.default_rng(int(randomness.derive(seed, _ORDER))), dict[int, int]()
    for first in range(clients):
        other = int(rng.integers(first, clients))
        if (client := moved.get(other, other)) not in busy:
            yield client
        moved[other] = moved.get(first, first)
