"""What a job repeats."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from covey.errors import mistake
from covey.models.model import Model, checked_model


@dataclass(frozen=True, eq=False, repr=False)
class Algorithm:
    """A round, written in the federated language, and the server's state before the first.

    `round(state, rows)` returns the new state and a dict of metrics, both at the server.

    With `client_state`, every client starts with that, and `round(state, client_state, rows)`
    returns all three. A client's state advances only in a round in which the client counted.

    With `model`, the state is a dict that holds the model's "params", and its "buffers" if those
    change. The job can then be given test data. Where clients have weights of their own,
    `own_weights(weights, client_state)` is the local code that gives them, in such a dict.

    If the state is a dict in which "done" is one boolean, the run ends once a round sets it.

    A round with the keyword argument `population` is given the number of clients in the job.
    A report calls it `name`, or else after the outermost function in which its round is defined.
    """

    round: Callable[..., Any]
    state: Any
    _: KW_ONLY
    client_state: Any = None
    model: Model | None = None
    own_weights: Callable[[Any, Any], Any] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if not callable(self.round):
            raise mistake("an algorithm takes its round, which is a function, and then its state")
        if self.model is not None:
            checked_model(self.model)
        if self.model and not (type(self.state) is dict and "params" in self.state):
            raise mistake('an algorithm with a model needs a dict with "params" as its state')

    def weights_in(self, state: Any) -> dict[str, Any]:
        """The model's `params` and `buffers` in a state, or in a program's value for one."""
        assert self.model
        buffers = state["buffers"] if "buffers" in self.state else self.model.buffers
        return {"params": state["params"], "buffers": buffers}
