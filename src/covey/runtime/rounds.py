"""The round loop, which is the same wherever the clients are."""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import jax
import numpy as np

from covey.errors import mistake
from covey.ir import randomness, trees
from covey.ir.outcome import Outcome
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.runtime.checkpoint import Checkpoint, Record, plain
from covey.runtime.folder import RunFolder
from covey.runtime.job import Job
from covey.runtime.records import record_of, warn_once
from covey.runtime.run import Best, Run, nested_states
from covey.runtime.settings import FORMAT, settings_of
from covey.runtime.tensorboard import writing_events

Callback = Callable[[Record], Any]


class Population(Protocol):
    """The clients and their data. `states` has the state of each whose state has advanced."""

    states: dict[int, list[Array]]

    def run_round(self, state: list[Array], cohort: Sequence[int], seed: Seeds) -> Outcome:
        """Run the job's round. The outputs are the server's: its new state, then the metrics."""


def run_job(
    job: Job,
    population: Population,
    folder: RunFolder | None,
    on_round: Callback | None,
    tensorboard: bool,
) -> Run:
    """Run the rounds that `folder` does not hold yet."""
    if on_round is not None and not callable(on_round):
        raise mistake(f"`on_round` must be one function, not a {type(on_round).__name__}")
    loop = _Loop(job, population, folder)
    callbacks = [on_round] if on_round else []
    if folder is None:
        if tensorboard:
            raise mistake("TensorBoard output needs a folder", "Give one, with out= or --out.")
        return loop.run(callbacks)
    with folder.claimed(settings_of(job)) as found, ExitStack() as stack:
        if found:
            loop.resume(*found)
        if tensorboard:
            events = writing_events(folder.path / "tensorboard" / "covey", loop.history)
            callbacks.insert(0, stack.enter_context(events))
        try:
            return loop.run(callbacks)
        except BaseException as error:
            error.add_note(
                f"Every finished round is saved. To go on, run the same job into {folder.path}."
            )
            raise


class _Loop:
    def __init__(self, job: Job, population: Population, folder: RunFolder | None) -> None:
        self._job, self._population, self._folder = job, population, folder
        self._state, self._best = job.initial_state, Best([])
        self.history: list[Record] = []

    def resume(self, checkpoint: Checkpoint, history: list[Record]) -> None:
        parts = trees.flatten(checkpoint.state, self._job.state_type)
        self._state = [np.array(array) for array, _, _ in parts]
        number = {name: i for i, name in enumerate(self._job.clients.names)}
        saved = checkpoint.states_by_client().items()
        self._population.states = {number[name]: state for name, state in saved}
        self.history, self._best = history, Best(history)

    def run(self, callbacks: list[Callback]) -> Run:
        job, told = self._job, set[str]()
        for number in range(len(self.history) + 1, job.rounds + 1):
            if job.patience and number - 1 - self._best.round >= job.patience:
                break
            self._state, record = _one_round(job, self._population, self._state, number)
            self._commit(record)
            warn_once(record, told)
            answers = [callback(dict(record)) for callback in callbacks]
            if any(answer is True or answer is np.True_ for answer in answers):
                break
        states = nested_states(job.client_state_type, self._client_states())
        return Run(self.history, *self._weights_and_state(np.array), states)

    def _commit(self, record: Record) -> None:
        self._best.see(record)
        if self._folder:
            weights, state = plain(self._weights_and_state(np.asarray))
            states = self._client_states()
            stacked = [np.stack(leaf) for leaf in zip(*states.values(), strict=True)]
            clients = str(self._job.client_state_type), list(states), stacked
            is_best = self._best.round == record["round"]
            self._folder.commit(Checkpoint(FORMAT, record, is_best, state, weights, *clients))
        self.history.append(record)

    def _client_states(self) -> dict[str, list[Array]]:
        names, states = self._job.clients.names, self._population.states
        return {names[client]: states[client] for client in sorted(states)}

    def _weights_and_state(self, convert: Callable[[Array], Array]) -> tuple[Any, Any]:
        state = trees.unflatten(self._job.state_type, map(convert, self._state))
        model = self._job.algorithm.model
        if model is None:
            return state, state
        return model.weights(state["params"], state.get("buffers", model.buffers)), state


def _one_round(
    job: Job, population: Population, state: list[Array], number: int
) -> tuple[list[Array], Record]:
    start = time.perf_counter()
    cohort, seed = job.sample(number).tolist(), job.round_seed(number)
    outcome = population.run_round(state, cohort, seed)
    if not outcome.void:
        state = outcome.outputs[: len(state)]
    tested = job.evaluation(state, randomness.server_seed(seed)) if job.evaluation else {}
    jax.block_until_ready(state)
    return state, record_of(job, number, cohort, outcome, tested, time.perf_counter() - start)
