"""The round loop, which is the same wherever the clients are."""

import functools
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import jax
import numpy as np

from covey.errors import mistake, warn
from covey.ir import trees
from covey.ir.outcome import Outcome
from covey.ir.precision import full_precision
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.runtime.checkpoint import Checkpoint, Record, plain
from covey.runtime.evaluation import AtClients
from covey.runtime.folder import RunFolder
from covey.runtime.job import Job
from covey.runtime.records import news, record_of
from covey.runtime.run import Best, Run, nested_states
from covey.runtime.settings import FORMAT, settings_of
from covey.runtime.tensorboard import writing_events

Callback = Callable[[Record], Any]


class Population(Protocol):
    """The clients and their data. `states` has the state of each whose state has advanced."""

    states: dict[int, list[Array]]

    def run_round(self, state: list[Array], cohort: Sequence[int], seed: Seeds) -> Outcome:
        """Run the job's round. The outputs are the server's: its new state, then the metrics."""

    def run_test(self, state: list[Array], seed: Seeds) -> Outcome:
        """Run the plan of the job's evaluation at its test clients."""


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
            self._state, record, notes = _one_round(
                job, self._population, self._state, number, told
            )
            self._commit(record)
            for note in notes:
                warn(note)
            answers = [callback(dict(record)) for callback in callbacks]
            if any(answer is True or answer is np.True_ for answer in answers):
                break
        states = nested_states(job.client_state_type, self._client_states())
        weights, state = self._weights_and_state(np.array)
        return Run(self.history, weights, state, states, functools.partial(_own_weights, job))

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
        algorithm = self._job.algorithm
        if algorithm.model is None:
            return state, state
        return algorithm.model.weights(*algorithm.weights_in(state).values()), state


def _own_weights(job: Job, run: Run, client: str) -> Any:
    algorithm = job.algorithm
    job.clients[client]  # which refuses a name that is no client's
    if not (algorithm.model and algorithm.own_weights):
        return run.weights
    first = trees.unflatten(job.client_state_type, job.initial_client_state)
    shared = algorithm.weights_in(run.state)
    with full_precision():
        own = algorithm.own_weights(shared, run.client_states.get(client, first))
    return algorithm.model.weights(*trees.mapped(np.array, trees.in_order_of(shared, own)).values())


def _one_round(
    job: Job, population: Population, state: list[Array], number: int, told: set[str]
) -> tuple[list[Array], Record, list[str]]:
    """The new state, the round's line of the history, and warnings that were not `told` yet."""
    start = time.perf_counter()
    chosen, seed = job.sample(number), job.round_seed(number)
    stay = job.sampler.stay(len(chosen), seed)
    cohort, dropped = chosen[stay].tolist(), chosen[~stay].tolist()
    outcome = population.run_round(state, cohort, seed)
    if not outcome.void:
        state = outcome.outputs[: len(state)]
    tested: Record = {}
    if isinstance(job.evaluation, AtClients):
        tested = job.evaluation.for_history(population.run_test(state, seed))
    elif job.evaluation:
        tested = job.evaluation(state, seed)
    jax.block_until_ready(state)
    seconds = time.perf_counter() - start
    record = record_of(job, number, cohort, dropped, outcome, tested, seconds)
    return state, record, news(record, outcome, told)
