"""Sampling each round's cohort and dropouts, and reading simulated clients' durations."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covey.data.clients import finder
from covey.errors import first_of, mistake, number_in, whole_number
from covey.ir import randomness
from covey.ir.randomness import Seeds
from covey.privacy.noise import Stream

CohortChoice = int | Iterable[str] | Callable[[int], Iterable[str]] | None
DROPPED = "it dropped out, as the job's `dropouts` asks"
MAX_COHORT = 10**7
_DROPOUTS = 2  # the label of their seed; 0 and 1 are the server's and the clients'
Durations = Iterable[float] | Mapping[Any, float] | Callable[[int], float]


class Sampler:
    """Chooses the cohort of each round.

    `size` is the expected cohort size, or for a function the size of its first cohort. With `turns`
    above 1, the clients form that many groups, and each round draws from the next group.
    """

    def __init__(
        self,
        names: Sequence[str],
        cohort: CohortChoice,
        sampling: str,
        dropouts: float,
        turns: int = 1,
    ) -> None:
        self.names, self._dropouts = names, number_in("dropouts", dropouts, 0, 1)
        self._by_name = callable(cohort) or isinstance(cohort, Iterable)
        if sampling not in ("fixed", "poisson"):
            raise mistake(f'`sampling` is "fixed" or "poisson", not {sampling!r}')
        if sampling == "poisson" and (self._by_name or cohort is None):
            raise mistake("Poisson sampling needs the expected number of clients as `cohort`")
        self._poisson, self._cohort, self._turns = sampling == "poisson", cohort, turns
        is_drawn = not (self._poisson or self._by_name or cohort is None)
        if turns > 1 and not (is_drawn and whole_number("cohort", cohort) * turns <= len(names)):
            raise mistake(
                f"with bands={turns}, a client may take part only once in {turns} rounds",
                "That needs a `cohort` of fixed size, with no Poisson sampling.",
                f"It may be at most {len(names) // turns}, or else use fewer bands.",
            )
        if self._by_name:
            self._find = finder(names)
            if callable(cohort):
                self.size = len(self._named(cohort(1)))
                return
            self._cohort = [names[position] for position in self._named(cohort)]
            if not self._cohort:
                raise mistake("`cohort` names no client")
            self.size = len(self._cohort)
            return
        self.size = self._cohort = len(names) if cohort is None else whole_number("cohort", cohort)
        if self.size > len(names):
            raise mistake(
                f"cannot draw a cohort of {cohort} from {len(names)} clients",
                "Lower `cohort`, or leave it out to use every client in every round.",
            )
        if self.size > MAX_COHORT:
            raise mistake(
                f"a round takes at most {MAX_COHORT:,} clients, and not {self.size:,}",
                "Draw some of them for each round, as with cohort=1000.",
            )

    @property
    def settings(self) -> dict[str, Any]:
        return {
            "cohort": "a function" if callable(self._cohort) else self._cohort,
            "sampling": "poisson" if self._poisson else "fixed",
            "dropouts": self._dropouts,
        }

    def for_rounds(self, rounds: int) -> tuple[Any, str, float]:
        """The arguments that rebuild this sampler. A function becomes one list for each round."""
        cohort: Any = self._cohort
        if callable(cohort):
            cohorts = (self._named(cohort(round)) for round in range(1, rounds + 1))
            cohort = tuple([self.names[i] for i in positions] for positions in cohorts)
        return cohort, self.settings["sampling"], self._dropouts

    @property
    def is_fixed_draw(self) -> bool:
        """Whether a fixed number is drawn at random, so that any other client would do as well."""
        return not (self._by_name or self._poisson or self._turns > 1)

    @property
    def rate(self) -> float:
        """Each client's chance of taking part under Poisson sampling, and otherwise 1."""
        return self.size / len(self.names) if self._poisson else 1.0

    def chosen(self, round: int, seed: Seeds, secret: Stream | None = None) -> NDArray[np.int64]:
        """The positions of the round's clients, ascending. Poisson sampling prefers `secret`."""
        if secret and self._poisson:
            return secret.sample(len(self.names), self.rate)
        if self._by_name:
            return self._named(self._cohort(round) if callable(self._cohort) else self._cohort)
        rng, group = np.random.default_rng(int(seed)), round % self._turns
        everyone = len(range(group, len(self.names), self._turns))
        # A binomial count of uniform choices is the same as a coin for each client.
        size = rng.binomial(everyone, self.size / everyone) if self._poisson else self.size
        return np.sort(rng.choice(everyone, size, replace=False)) * self._turns + group

    def stay(self, count: int, seed: Seeds) -> NDArray[np.bool]:
        """For each of `count` chosen clients, whether it answers or drops out."""
        rng = np.random.default_rng(int(randomness.derive(seed, _DROPOUTS)))
        return rng.random(count) >= self._dropouts

    def _named(self, names: Any) -> NDArray[np.int64]:
        if not isinstance(names, Iterable):
            raise mistake(f"a function given as `cohort` must return names, not {names!r:.40}")
        texts = [names] if isinstance(names, str) else list(map(str, names))
        for name in texts:
            if self._find(name) is None:
                some = first_of(self.names, 5)
                raise mistake(f"`cohort` names {name!r}, who is no client", f"They are {some}.")
        if len(set(texts)) < len(texts):
            raise mistake("`cohort` names a client twice")
        return np.sort(np.array(list(map(self._find, texts)), np.int64))


def by_number(durations: Durations, names: Sequence[str]) -> Callable[[int], float]:
    """Checks `durations`, and returns a function from a client's position to its seconds."""

    def checked(client: int, seconds: Any) -> float:
        return number_in(f"durations[{names[client]!r}]", seconds, 0)

    if callable(durations):
        function = durations
        return lambda client: checked(client, function(client))
    if isinstance(durations, Mapping):
        by_name = {str(name): seconds for name, seconds in durations.items()}
        durations = map(by_name.get, names[: len(by_name) + 1])  # type: ignore[arg-type]
    if not isinstance(durations, Iterable) or len(listed := list(durations)) != len(names):
        raise mistake(
            f"`durations` must give the seconds of each of the {len(names)} clients",
            "Give a list, a dict by name, or a function of the client's number.",
        )
    return list(map(checked, range(len(names)), listed)).__getitem__
