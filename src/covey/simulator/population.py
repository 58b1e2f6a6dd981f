"""A job's simulated clients, with their rows and the states that they remember."""

from collections.abc import Iterable, Sequence
from typing import Any

from covey.data import Clients
from covey.ir.outcome import Outcome, refuse_if_all_crashed
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.runtime.job import Job
from covey.simulator.engine import Engine


class SimulatedPopulation:
    def __init__(self, job: Job, training: Engine, testing: Engine | None) -> None:
        self._job, self._training, self._testing = job, training, testing
        self.states: dict[int, list[Array]] = {}

    def run_round(self, state: list[Array], cohort: Sequence[int], seed: Seeds) -> Outcome:
        job = self._job
        states = [self.states.get(client, job.initial_client_state) for client in cohort]
        inputs = _inputs(job, states, job.clients, cohort)
        outcome = self._training([*state, *inputs], cohort, seed)
        if len(cohort) >= min(len(job.clients), 3):  # one or two may just have bad data
            refuse_if_all_crashed(outcome, [job.clients.names[client] for client in cohort])
        at_clients = slice(len(state), len(state) + len(job.initial_client_state))
        for position, values in enumerate(zip(*outcome.outputs[at_clients], strict=True)):
            if position not in outcome.left_out:
                self.states[cohort[position]] = list(values)
        del outcome.outputs[at_clients]
        return outcome

    def run_test(self, state: list[Array], seed: Seeds) -> Outcome:
        job = self._job
        assert job.evaluation
        assert self._testing
        test = job.evaluation.test
        states = {job.clients.names[client]: own for client, own in self.states.items()}
        return self._testing([*state, *inputs_by_name(job, states, test)], range(len(test)), seed)


def inputs_by_name(job: Job, states: dict[str, list[Array]], clients: Clients) -> list[Any]:
    """The inputs of all `clients`, each with the state of the job's client of its name."""
    own = [states.get(name, job.initial_client_state) for name in clients.names]
    return _inputs(job, own, clients, range(len(clients)))


def _inputs(
    job: Job, states: list[list[Array]], clients: Clients, cohort: Iterable[int]
) -> list[Any]:
    """A list over the cohort for each array of the clients' state, and then one of their rows."""
    arrays = [[own[i] for own in states] for i in range(len(job.initial_client_state))]
    return [*arrays, list(map(clients.table.rows, cohort))]
