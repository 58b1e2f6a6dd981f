"""What an algorithm that trains a table's model must provide."""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from covey.tabular.methods.method import Metrics, State
from covey.tabular.sums import Steps, known


class Trainer(abc.ABC):
    """One party's part in fitting one model. A state with a true `done` needs no further round.

    What has no docstring here is as in `Answer`.
    """

    name: str
    rounds: int  # by default
    best: str | None = None
    has_steps = can_join = False

    @abc.abstractmethod
    def begin(self) -> Steps[State]:
        """Returns the first state."""

    @abc.abstractmethod
    def round(self, number: int, state: State) -> Steps[tuple[State, Metrics]]: ...

    def ready(self, number: int, state: State) -> Steps[None]:
        """Comes before each round, for work that several models should not do at once."""
        return known(None)

    def for_sites(self, number: int | None, state: State) -> State:
        return state

    def resumed(self, stored: State) -> State:
        kept = {n: x for n, x in stored.items() if n in ("next", "best", "objective", "done")}
        return kept | {"params": {name: np.array(x, float) for name, x in stored["params"].items()}}

    def join(self, sites: Sequence[Any]) -> None:
        raise NotImplementedError

    def weights(self, state: State) -> dict[str, Any]:
        return state["params"]  # type: ignore[no-any-return]

    def concluded(self, state: State) -> tuple[State, Metrics]:
        """The state as the analyst may have it, and what there is to tell of the final model."""
        return state, {}
