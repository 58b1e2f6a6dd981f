"""What an algorithm that trains a table's model must provide."""

import abc
from typing import Any

from covey.tabular.methods.method import Metrics, State
from covey.tabular.sums import Steps, known


class Trainer(abc.ABC):
    """One party's part in fitting one model. A state with a true `done` needs no further round."""

    name: str
    rounds: int  # by default

    @abc.abstractmethod
    def begin(self) -> Steps[State]:
        """Returns the first state."""

    @abc.abstractmethod
    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]: ...

    def ready(self, number: int, state: State) -> Steps[None]:
        """Comes before each round, for work that several models should not do at once."""
        return known(None)

    def for_sites(self, number: int, state: State) -> State:
        """What the sites need of the state for this round."""
        return state

    def weights(self, state: State) -> dict[str, Any]:
        return state["params"]  # type: ignore[no-any-return]

    def concluded(self, state: State) -> tuple[State, Metrics]:
        """The state as the analyst may have it, and what there is to tell of the final model."""
        return state, {}
