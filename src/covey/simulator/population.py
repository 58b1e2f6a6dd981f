"""A job's simulated clients, with their rows and the states that they remember."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.data import Clients
from covey.ir.outcome import Outcome, refuse_if_all_crashed
from covey.ir.trees import Array
from covey.job.compiled import CompiledJob
from covey.job.job import Job
from covey.runs.client_states import StateStore
from covey.simulator.chunks import Lookup
from covey.simulator.engine import Engine


class SimulatedPopulation:
    """`pending` has the seconds on the `clock` that the job's `durations` make."""

    def __init__(
        self, job: Job, compiled: CompiledJob, training: Engine, testing: Engine | None
    ) -> None:
        self._compiled = compiled
        self._job, self._training, self._testing = job, training, testing
        self.states, self.receipts = StateStore(), dict[str, str]()
        self.pending: Any = {"clock": 0.0}

    def run_round(self, round: int, state: list[Array], cohort: Sequence[int]) -> Outcome:
        job = self._job
        own, rows = states_of(job, self.states, job.clients, cohort), job.clients.rows_of(cohort)
        seed, entropy = self._compiled.round_seed(round), self._compiled.entropy(round)
        outcome = self._training(job.plan.round.arguments(state, own, rows), cohort, seed, entropy)
        if job.durations:
            self.pending["clock"] += max(map(job.durations, cohort), default=0)
            outcome.facts["clock"] = self.pending["clock"]
        self._advance(cohort, outcome)
        return outcome

    def run_test(self, round: int, state: list[Array]) -> Outcome:
        job, evaluation = self._job, self._job.evaluation
        assert evaluation and job.test and self._testing  # noqa: PT018
        everyone = range(len(evaluation.clients))
        if evaluation.clients:
            own, rows = states_of(job, self.states, job.test, everyone), job.test.rows_of(everyone)
            inputs = evaluation.plan.round.arguments(state, own, rows)
        else:
            inputs = evaluation.server_inputs(state)
        return self._testing(inputs, everyone, self._compiled.round_seed(round), None)

    def _advance(self, cohort: Sequence[int], outcome: Outcome) -> None:
        """Keep the clients' new states, and take them out of `outcome` so that it holds no more."""
        at = self._job.plan.round.next_client_state.at
        states = outcome.outputs[at]
        outcome.outputs[at] = [None] * len(states)
        everyone = self._job.clients.names
        names = Lookup(len(cohort), lambda position: everyone[cohort[position]])
        if len(cohort) >= min(len(everyone), 3):  # one or two may just have bad data
            refuse_if_all_crashed(outcome, names)
        for position, values in enumerate(zip(*states, strict=True)):
            if position not in outcome.left_out:
                self.states[names[position]] = list(values)


def states_of(
    job: Job, states: Mapping[str, list[Array]], clients: Clients, cohort: Sequence[int]
) -> list[Any]:
    """A list over the cohort for each array of the clients' state.

    A client has the state of the job's client of its name.
    """

    def lookup(leaf: int) -> Lookup:
        def array(position: int) -> Array:
            name = clients.names[cohort[position]]
            return (states[name] if name in states else job.first_state_of(name))[leaf]

        return Lookup(len(cohort), array)

    return list(map(lookup, range(len(job.initial_client_state))))
