"""A job's simulated clients, with their rows and the states that they remember."""

from collections.abc import Mapping, Sequence
from typing import Any

from covey.data import Clients
from covey.ir.outcome import Outcome, refuse_if_all_crashed
from covey.ir.trees import Array
from covey.runtime.course import Course
from covey.runtime.job import Job
from covey.runtime.shelf import Shelf
from covey.simulator.engine import Engine
from covey.simulator.holdings import Lookup


class SimulatedPopulation:
    """`pending` has the seconds on the `clock` that the job's `durations` make."""

    def __init__(self, job: Job, course: Course, training: Engine, testing: Engine | None) -> None:
        self._course = course
        self._job, self._training, self._testing = job, training, testing
        self.states, self.receipts = Shelf(), dict[str, str]()
        self.pending: Any = {"clock": 0.0}

    def run_round(self, round: int, state: list[Array], cohort: Sequence[int]) -> Outcome:
        job = self._job
        inputs = inputs_of(job, self.states, job.clients, cohort)
        seed, entropy = self._course.round_seed(round), self._course.entropy(round)
        outcome = self._training([*state, *inputs], cohort, seed, entropy)
        if job.durations:
            self.pending["clock"] += max(map(job.durations, cohort), default=0)
            outcome.facts["clock"] = self.pending["clock"]
        at_clients = slice(len(state), len(state) + len(job.initial_client_state))
        self._advance(cohort, outcome, outcome.outputs[at_clients])
        del outcome.outputs[at_clients]
        return outcome

    def run_test(self, round: int, state: list[Array]) -> Outcome:
        job = self._job
        assert job.test
        assert self._testing
        everyone = range(len(job.test))
        inputs = inputs_of(job, self.states, job.test, everyone)
        return self._testing([*state, *inputs], everyone, self._course.round_seed(round), None)

    def _advance(self, cohort: Sequence[int], outcome: Outcome, states: list[Any]) -> None:
        """`states` has a list over the cohort for each array of the new ones."""
        everyone = self._job.clients.names
        names = Lookup(len(cohort), lambda position: everyone[cohort[position]])
        if len(cohort) >= min(len(everyone), 3):  # one or two may just have bad data
            refuse_if_all_crashed(outcome, names)
        for position, values in enumerate(zip(*states, strict=True)):
            if position not in outcome.left_out:
                self.states[names[position]] = list(values)


def inputs_of(
    job: Job, states: Mapping[str, list[Array]], clients: Clients, cohort: Sequence[int]
) -> list[Any]:
    """A list over the cohort for each array of the clients' state, and then one of their rows.

    A client has the state of the job's client of its name.
    """

    def lookup(leaf: int) -> Lookup:
        def array(position: int) -> Array:
            name = clients.names[cohort[position]]
            return (states[name] if name in states else job.first_state_of(name))[leaf]

        return Lookup(len(cohort), array)

    return [*map(lookup, range(len(job.initial_client_state))), clients.rows_of(cohort)]
