"""Simulating a job."""

import functools
import os
from collections.abc import Sequence

from covey.errors import mistake
from covey.ir.interpreter import interpret
from covey.ir.outcome import Outcome, refuse_if_all_crashed
from covey.ir.randomness import Seeds
from covey.ir.trees import Array
from covey.runtime.folder import RunFolder
from covey.runtime.job import Job
from covey.runtime.rounds import Callback, run_job
from covey.runtime.run import Run
from covey.simulator.engine import Engine, Simulator


def simulate(
    job: Job,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    on_round: Callback | None = None,
    tensorboard: bool = False,
    eager: bool = False,
) -> Run:
    """Run `job` on this machine, on `workers` threads or one for each core.

    Each round is saved in the folder `out`, and the same job with the same `out` resumes.
    `on_round` is called with each new line of the history, and ends the run by returning True.
    `eager` runs local code slowly, as plain Python, so that `print` and a debugger work in it.
    """
    if not isinstance(job, Job):
        raise mistake(f"simulate takes a cv.Job, not a {type(job).__name__}")
    eagerly = functools.partial(interpret, job.program, eager=True)
    population = _Population(job, eagerly if eager else Simulator(job.plan, workers))
    return run_job(job, population, None if out is None else RunFolder(out), on_round, tensorboard)


class _Population:
    def __init__(self, job: Job, engine: Engine) -> None:
        self._job, self._engine = job, engine
        self.states: dict[int, list[Array]] = {}

    def run_round(self, state: list[Array], cohort: Sequence[int], seed: Seeds) -> Outcome:
        job = self._job
        states = [self.states.get(client, job.initial_client_state) for client in cohort]
        rows = list(map(job.clients.table.rows, cohort))
        outcome = self._engine([*state, *zip(*states, strict=True), rows], cohort, seed)
        if len(cohort) >= min(len(job.clients), 3):  # one or two may just have bad data
            refuse_if_all_crashed(outcome, [job.clients.names[client] for client in cohort])
        at_clients = slice(len(state), len(state) + len(job.initial_client_state))
        for position, values in enumerate(zip(*outcome.outputs[at_clients], strict=True)):
            if position not in outcome.left_out:
                self.states[cohort[position]] = list(values)
        del outcome.outputs[at_clients]
        return outcome
