"""What a job repeats."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from covey.errors import mistake
from covey.models import Model


@dataclass(frozen=True, eq=False, repr=False)
class Algorithm:
    """A round, written in the federated language, and the server's state before the first.

    `round(state, rows)` returns the new state and a dict of metrics, both at the server.

    With `client_state`, every client starts with that, and `round(state, client_state, rows)`
    returns all three. A client's state advances only in a round in which the client counted.

    With `model`, the state is a dict that holds the model's "params", and its "buffers" if those
    change. The job can then be given test data.
    """

    round: Callable[..., Any]
    state: Any
    _: KW_ONLY
    client_state: Any = None
    model: Model | None = None

    def __post_init__(self) -> None:
        if not callable(self.round):
            raise mistake("an algorithm takes its round, which is a function, and then its state")
        if self.model is not None and not isinstance(self.model, Model):
            raise mistake("`model` must be a covey model", "Make one with cv.models.from_jax.")
        if self.model and not (type(self.state) is dict and "params" in self.state):
            raise mistake('an algorithm with a model needs a dict with "params" as its state')
