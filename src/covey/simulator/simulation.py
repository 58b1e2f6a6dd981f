"""Simulating a job."""

import functools
import os

from covey.compiler.plan import Plan
from covey.errors import mistake
from covey.ir.interpreter import interpret
from covey.ir.program import Program
from covey.runtime.evaluation import AtClients
from covey.runtime.folder import RunFolder
from covey.runtime.job import Job
from covey.runtime.rounds import Callback, run_job
from covey.runtime.run import Run
from covey.simulator.engine import Engine, Simulator
from covey.simulator.population import SimulatedPopulation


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

    def engine(program: Program, plan: Plan) -> Engine:
        return (
            functools.partial(interpret, program, eager=True) if eager else Simulator(plan, workers)
        )

    test = job.evaluation.plan if isinstance(job.evaluation, AtClients) else None
    engines = engine(job.program, job.plan), engine(test.program, test) if test else None
    folder = None if out is None else RunFolder(out)
    return run_job(job, SimulatedPopulation(job, *engines), folder, on_round, tensorboard)
