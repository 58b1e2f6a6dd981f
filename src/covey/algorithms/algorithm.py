"""`Algorithm`: the round that a job repeats, and the state that it starts from."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from covey.errors import mistake
from covey.models.model import Model, checked_model


@dataclass(frozen=True, eq=False, repr=False)
class Algorithm:
    """One round, written in the federated language, and the state before the first round.

    The functions in `cv.algorithms` return one. Make your own to run any round in a `cv.Job`. Each
    argument is also an attribute.

    Args:
        round: `round(state, rows)` returns the next state and a dict of metrics, both at the
            server. With `client_state`, it is `round(state, client_state, rows)` and returns the
            next state, the next client state and the metrics. If it has a keyword argument
            `population`, that receives the number of clients in the job.
        state: The server's initial state: any pytree of arrays and numbers. Its type must stay the
            same from round to round. If its key or field `"done"` holds one boolean, the run
            ends after the round that sets it to `True`.
        client_state: Every client's initial state. A client's state advances only in the rounds in
            which that client counted.
        model: The model that is trained, which lets the job take test data. `state` must then be a
            dict with `"params"`, and with `"buffers"` if those change. A round that makes the
            parameters non-finite is skipped.
        own_weights: For clients with weights of their own: local code that takes the server's dict
            of `"params"` and `"buffers"` and a client's state, and returns such a dict for that
            client.
        name: What reports call the algorithm. The default is the name of the outermost function in
            which `round` is defined.

    Examples:
        Keep a running total of the clients' rows.

        >>> def one_round(total, rows):
        ...     total += cv.sum(cv.sequence_sum(rows))
        ...     return total, {"total": total}
        >>> algorithm = cv.Algorithm(one_round, np.float64(0))
        >>> clients = cv.data.from_clients([[1.0, 2.0], [4.0]])
        >>> run = cv.simulate(cv.Job(algorithm, clients, rounds=2))
        >>> [line["total"] for line in run.history]
        [7.0, 14.0]
    """

    round: Callable[..., Any]
    state: Any
    _: KW_ONLY
    client_state: Any = None
    model: Model | None = None
    own_weights: Callable[[Any, Any], Any] | None = None
    name: str | None = None
    _arguments: Callable[[int], dict[str, str]] = lambda rounds: {}  # in words, for so many rounds

    def __post_init__(self) -> None:
        if not callable(self.round):
            raise mistake("an algorithm takes its round, which is a function, and then its state")
        if self.model is not None:
            checked_model(self.model)
        if self.model and not (type(self.state) is dict and "params" in self.state):
            raise mistake('an algorithm with a model needs a dict with "params" as its state')

    def weights_in(self, state: Any) -> dict[str, Any]:
        """Return the model's `params` and `buffers` from a server state, concrete or traced."""
        assert self.model
        buffers = state["buffers"] if "buffers" in self.state else self.model.buffers
        return {"params": state["params"], "buffers": buffers}
