"""A run's results."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from covey.errors import CoveyError, mistake
from covey.ir import trees
from covey.runs.checkpoint import ByClient
from covey.runs.checkpoint import RoundRecord
from covey.runs.folder import RunFolder
from covey.runs.client_states import StateStore
from covey.types import Type, parse


@dataclass(frozen=True, repr=False)
class Run:
    """A dict for each round, the model's weights in its own form, and the server's whole state.

    `client_states` holds, by name, the state of each client whose state has advanced, and
    `by_client` each one's latest scores, if the job gives any. `settings` are the job's.
    """

    history: list[RoundRecord]
    weights: Any
    state: Any
    client_states: Mapping[str, Any]
    by_client: ByClient
    settings: dict[str, Any]
    _own_weights: Callable[["Run", str], Any] | None = None

    def weights_of(self, client: str) -> Any:
        """The weights that a client ends with. They differ from `weights` under FedBN or Ditto."""
        if self._own_weights is None:
            advice = "cv.simulate(job, folder) gives the same run with its job, and trains no more."
            raise mistake("only its job knows how to put a client's weights together", advice)
        return self._own_weights(self, str(client))

    @property
    def best_round(self) -> int | None:
        """The round with the lowest test loss, or with no test data the lowest training loss."""
        return Best(self.history).round or None

    def __getstate__(self) -> dict[str, Any]:
        """A copy leaves the job behind, whose code and data are not the run's to carry."""
        return vars(self) | {"_own_weights": None, "client_states": dict(self.client_states)}

    def __repr__(self) -> str:
        return f"Run of {len(self.history)} rounds, ending with {self.history[-1]}"


class Best:
    """The best of the rounds seen so far, or round 0."""

    def __init__(self, history: list[RoundRecord]) -> None:
        self.round, self._loss = 0, np.inf
        for record in history:
            self.see(record)

    def see(self, record: RoundRecord) -> None:
        loss = record.get("test_loss", record["train_loss"])
        if isinstance(loss, int | float) and loss < self._loss:
            self.round, self._loss = record["round"], loss


def open_run(folder: str | os.PathLike[str]) -> Run:
    """The run in a folder, as far as it has got. This needs neither its job nor its version of JAX.

    Weights and state come in dicts, lists and tuples. Any other container has become one of those.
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
    settings = RunFolder(folder).settings().job["settings"]
    return Run(history, weights, state, states, checkpoint.by_client, settings)


class ClientStates(Mapping[str, Any]):
    """By name, each in the form of the first. They are read as they are asked for."""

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
