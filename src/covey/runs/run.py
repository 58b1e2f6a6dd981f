"""A run's results."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.job.best import Best
from covey.runs.checkpoint import ByClient, RoundRecord
from covey.runs.client_states import StateStore
from covey.runs.display import in_html
from covey.runs.folder import RunFolder
from covey.runs.progress import summary
from covey.runs.settings import RunSettings
from covey.types import Type, parse


@dataclass(frozen=True, repr=False)
class Run:
    """The results of a run, from `cv.simulate`, `cv.rehearse`, real sites or `cv.open_run`.

    Only covey creates these, so use the class for annotations and `isinstance`. Weights and states
    are those of the last round.

    Attributes:
        history: A dict for each round, with its `round`, `clients`, `seconds`, `bytes_up`,
            `bytes_down`, `left_out`, metrics and test scores.
        weights: The model's weights, in the form in which you gave them, or from `cv.open_run` as
            NumPy arrays. Weights that clients keep to themselves have their initial values here.
            With no model, this is the state.
        best_weights: The weights after `best_round`, in the same form, or `None` if there is no
            such round. A run folder has them as `best.safetensors`.
        state: The server's whole state.
        client_states: By name, the state of each client whose state has advanced.
        by_client: By name, each client's latest scores, if the job gives any.
        settings: The job's `settings`.

    Examples:
        >>> import optax
        >>> x = np.ones(4, "float32")
        >>> clients = cv.data.iid((x, 2 * x), clients=2)  # the best weight is 2
        >>> model = cv.models.from_jax(0.0, lambda w, x: w * x, lambda out, y: (out - y) ** 2)
        >>> job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.25)), clients, rounds=2)
        >>> run = cv.simulate(job)
        >>> [line["train_loss"] for line in run.history], run.best_round
        ([4.0, 1.0], 2)
    """

    history: list[RoundRecord]
    weights: Any
    state: Any
    client_states: Mapping[str, Any]
    by_client: ByClient
    settings: dict[str, Any]
    _own_weights: Callable[["Run", str], Any] | None = None
    _criterion: str | None = None
    best_weights: Any = None
    _preparation: Any = None  # of a table's model
    _settings: RunSettings | Callable[[], RunSettings] | None = None  # a function puts off hashing

    def weights_of(self, client: str) -> Any:
        """Returns a client's whole weights, which differ from `weights` under FedBN or Ditto.

        This needs the run as `cv.simulate` returned it, not one that was opened or copied.

        Args:
            client: The client's name.
        """
        if self._own_weights is None:
            advice = "cv.simulate(job, folder) gives the same run with its job, and trains no more."
            raise mistake("only its job knows how to put a client's weights together", advice)
        return self._own_weights(self, str(client))

    @property
    def best_round(self) -> int | None:
        """The round that the job's `best` chose, or `None` if no round has that score.

        By default it has the lowest validation loss or, with no validation data, training loss.
        """
        return Best(self.history, self._criterion).round or None

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the job's code and data out of a copy or a pickle."""
        plain = {"client_states": dict(self.client_states), "_settings": self._recorded()}
        return vars(self) | {"_own_weights": None} | plain

    def _recorded(self) -> RunSettings | None:
        """The settings that its folder has, or would have."""
        return self._settings() if callable(self._settings) else self._settings

    def __repr__(self) -> str:
        return f"Run of {len(self.history)} rounds, ending with {summary(self.history[-1])}"

    def _repr_html_(self) -> str:
        return in_html(self.history, self.best_round)


def open_run(folder: str | os.PathLike[str]) -> Run:
    """Reads the run in a folder as far as it has got, even while it is running.

    This needs neither the job's code nor the version of JAX that ran it. Tensors come back as NumPy
    arrays, named tuples and other pytree classes as dicts, and a typed JAX key as
    `{"key_data": ...}`.

    Args:
        folder: A run folder, such as the `out` of `cv.simulate`.

    Returns:
        A `cv.Run`.

    Examples:
        >>> import optax
        >>> x = np.ones(4, "float32")
        >>> clients = cv.data.iid((x, 2 * x), clients=2)  # the best weight is 2
        >>> model = cv.models.from_jax(0.0, lambda w, x: w * x, lambda out, y: (out - y) ** 2)
        >>> job = cv.Job(cv.algorithms.fedavg(model, optax.sgd(0.25)), clients, rounds=2)
        >>> _ = cv.simulate(job, out="runs/line")
        >>> run = cv.open_run("runs/line")
        >>> print(len(run.history), run.weights)
        2 1.5
    """
    found = RunFolder(folder).read()
    if found is None:
        fault = "holds no finished round of a run" if os.path.exists(folder) else "does not exist"
        raise mistake(f"{folder} {fault}")
    checkpoint, history = found
    try:
        store = StateStore.opened(RunFolder(folder).path, checkpoint.client_states)
    except CoveyError:
        if (now := RunFolder(folder).read()) and now[0].client_states != checkpoint.client_states:
            return open_run(folder)  # a live run has gone on to a new log
        raise
    weights, state = trees.mapped(np.array, (checkpoint.weights, checkpoint.state))
    states = ClientStates(parse(checkpoint.client_state_type), store)
    settings, best = RunFolder(folder).settings(), RunFolder(folder).best_weights(weights)
    best = trees.mapped(np.array, weights) if checkpoint.is_best else best
    more: Any = settings.job["settings"], None, settings.best, best
    more += settings.description.preparation, settings
    return Run(history, weights, state, states, checkpoint.by_client, *more)


class ClientStates(Mapping[str, Any]):
    """Clients' states by name, each read on demand and given the structure of the initial state."""

    def __init__(self, type: Type, store: StateStore) -> None:
        self._type, self._store = type, store

    def __len__(self) -> int:
        return len(self._store)

    def __iter__(self) -> Iterator[str]:
        return iter(self._store)

    def __contains__(self, name: object) -> bool:
        return name in self._store

    def __getitem__(self, name: str) -> Any:
        return trees.unflatten(self._type, map(np.array, self._store[name]))

    def __repr__(self) -> str:
        return repr(dict(self)) if len(self) <= 100 else f"the states of {len(self):,} clients"
