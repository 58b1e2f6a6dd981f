"""What a method must provide."""

import abc
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from covey.privacy.accounting import Charge
from covey.tabular.pool import Pool
from covey.tabular.schema import Frozen
from covey.tabular.selection import Selection
from covey.tabular.sums import Steps, known

State = dict[str, Any]
Metrics = dict[str, Any]


class Answer(abc.ABC):
    """A question whose checks have passed. Its rounds give the lines of a run's history.

    The coordinator saves the state after each round, and sends it to the sites for the next. They
    keep none, since after any break all parties prepare the question again.
    """

    rounds = 1
    has_steps = False  # whether each state but the last must stay in the coordinator
    summary: Any = None
    preparation: Any = None
    best: str | None = None  # as in a job
    can_join = False  # whether its rounds give the same bits when one party has all sites' rows

    @property
    def first(self) -> State:
        return {}

    @property
    def facts(self) -> dict[str, str]:
        """Its settings in words, for a report."""
        return {}

    @abc.abstractmethod
    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]: ...

    def conclude(self, state: State) -> Steps[tuple[State, Metrics]]:
        """Follows the last round. Returns the final state, and further metrics for that round."""
        return known((state, {}))

    def for_sites(self, number: int | None, state: State) -> State:
        """What the sites need of the state for this round, or with None for the conclusion."""
        return state

    def weights(self, state: State) -> Any:
        return state.get("params", {})

    def resumed(self, stored: State) -> State:
        """The state to go on from, given a checkpoint's."""
        return stored

    def join(self, sites: Sequence[Any]) -> None:
        """Take over the rows of simulated sites' answers, for every round but its conclusion."""
        raise NotImplementedError


@dataclass
class Found(Answer):
    """An answer that is complete once its question is prepared."""

    metrics: Metrics

    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]:
        return known((state, self.metrics))


class Method(Frozen, frozen=True, tag_field="method"):
    """A method with its settings. Its tag is its name in a study's `methods`."""

    about: ClassVar[str]  # all that it can give, for the owners who review a study

    @property
    def name(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def metrics(self) -> list[str]:
        """The names under which its results appear, for a site's `metrics`."""
        return ["statistics"]

    @property
    def by_site(self) -> bool:
        """Whether some results are of each site alone."""
        return False

    @property
    def has_scores(self) -> bool:
        """Whether it scores held-out rows, which no noise covers."""
        return False

    @property
    def cohort(self) -> int | None:
        """How many sites' rows are in a round's sum, if not all."""
        return None

    def most_rounds(self, has_noise: bool) -> int:
        return 1

    def charges(self, multiplier: float) -> list[Charge]:
        """The cost of a round with noise. None are listed if the method takes no noise."""
        return []

    def last_charges(self, multiplier: float) -> list[Charge]:
        """The further cost of the last round."""
        return []

    def in_words(self, selection: Selection) -> Iterator[str]:
        """What leaves the sites, for their owners."""
        raise NotImplementedError

    def prepare(self, pool: Pool) -> Steps[Answer]:
        raise NotImplementedError
