"""A job's simulated clients, with their rows and the states that they remember."""

from collections.abc import Iterable, Sequence
from typing import Any

from covey.data import Clients
from covey.ir.outcome import Outcome, refuse_if_all_crashed
from covey.ir.trees import Array
from covey.runtime.job import Job
from covey.simulator.engine import Engine


class SimulatedPopulation:
    def __init__(self, job: Job, training: Engine, testing: Engine | None) -> None:
        self._job, self._training, self._testing = job, training, testing
        self.states: dict[str, list[Array]] = {}
        self.receipts: dict[str, str] = {}

    def run_round(self, round: int, state: list[Array], cohort: Sequence[int]) -> Outcome:
        job = self._job
        inputs = inputs_of(job, self.states, job.clients, cohort)
        seed, entropy = job.course.round_seed(round), job.course.entropy(round)
        outcome = self._training([*state, *inputs], cohort, seed, entropy)
        names = [job.clients.names[client] for client in cohort]
        if len(cohort) >= min(len(job.clients), 3):  # one or two may just have bad data
            refuse_if_all_crashed(outcome, names)
        at_clients = slice(len(state), len(state) + len(job.initial_client_state))
        for position, values in enumerate(zip(*outcome.outputs[at_clients], strict=True)):
            if position not in outcome.left_out:
                self.states[names[position]] = list(values)
        del outcome.outputs[at_clients]
        return outcome

    def run_test(self, round: int, state: list[Array]) -> Outcome:
        job = self._job
        assert job.test
        assert self._testing
        everyone = range(len(job.test))
        inputs = inputs_of(job, self.states, job.test, everyone)
        return self._testing([*state, *inputs], everyone, job.course.round_seed(round), None)


def inputs_of(
    job: Job, states: dict[str, list[Array]], clients: Clients, cohort: Iterable[int]
) -> list[Any]:
    """A list over the cohort for each array of the clients' state, and then one of their rows.

    A client has the state of the job's client of its name.
    """
    names = [clients.names[client] for client in cohort]
    own = [states.get(name, job.first_state_of(name)) for name in names]
    arrays = [[state[i] for state in own] for i in range(len(job.initial_client_state))]
    return [*arrays, list(map(clients.at_hand().rows, cohort))]
