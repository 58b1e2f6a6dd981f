"""Simulating a job, and keeping in its run folder what it needs in order to go on as it began."""

import functools
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from covey.compiler.plan import Plan
from covey.errors import CoveyError, mistake, require_extra
from covey.ir import trees
from covey.ir.interpreter import interpret
from covey.ir.precision import full_precision
from covey.ir.program import Program
from covey.job.job import Job
from covey.report import write_report
from covey.runs.checkpoint import RoundRecord
from covey.runs.folder import NOISE_KEY, RunFolder
from covey.runs.run import ClientStates, Run
from covey.runs.settings import digests_of, loaders_in, python_in, settings_of
from covey.runtime.loop import Callback, Loop
from covey.runtime.stages import forget_traces
from covey.simulator.buffered import BufferedPopulation
from covey.simulator.caching import keeping_code, keeping_nothing
from covey.simulator.engine import Engine, Simulator
from covey.simulator.population import SimulatedPopulation
from covey.simulator.tasks import Threads, Workers


def secret_for(job: Job, folder: RunFolder | None) -> bytes | None:
    """The key of a private job's noise, or None if that comes from the seed."""
    if not job.guarantee or job.is_seeded:
        return None
    if folder and (found := folder.read()):
        if folder.settings().has_seeded_noise:
            return None
        if len(key := folder.noise_key()) == 32:
            return key
        if job.guarantee.budget.bands > 1 and _can_go_on(job, len(found[1])):
            raise mistake(
                f"{folder.path} has lost its {NOISE_KEY}, which correlated noise needs to go on",
                "Put it back, or use another folder.",
            )
    return os.urandom(32)


@contextmanager
def resumable(job: Job, secret: bytes | None, folder: RunFolder) -> Iterator[Callback]:
    """Keeps the key of the noise until the budget is spent, and the record of the code true.

    A variable that changes as the job runs, such as a log, is no setting, and leaves the record.
    """
    before, is_first = digests_of(job), True

    def forget_what_changed() -> None:
        if before and (now := digests_of(job)) != before:
            settings = folder.settings()
            kept = {n: x for n, x in settings.python.items() if now.get(n) == before.get(n)}
            folder.write_settings(msgspec.structs.replace(settings, python=kept))

    def after_round(record: RoundRecord) -> None:
        nonlocal is_first
        if is_first:  # so that it is done even if the process is killed
            is_first = False
            forget_what_changed()

    if secret:
        folder.keep_noise_key(secret)
    try:
        yield after_round
    finally:
        with suppress(CoveyError):  # as on a full disk, whose own error says more
            forget_what_changed()
    found = secret and folder.read()
    if found and job.guarantee and not job.guarantee.allows(len(found[1]) + 1):
        folder.keep_noise_key(None)


def _can_go_on(job: Job, done: int) -> bool:
    return bool(done < job.rounds and job.guarantee and job.guarantee.allows(done + 1))


def simulate(
    job: Job,
    out: str | os.PathLike[str] | None = None,
    *,
    workers: int | None = None,
    ray: str | None = None,
    on_round: Callback | None = None,
    tensorboard: bool = False,
    eager: bool = False,
    masking: bool = False,
    accept_changes: bool = False,
) -> Run:
    """Run `job` on this machine, on `workers` threads or one for each core.

    With the address of a `ray` cluster, the clients run there, and the workers are its actors.
    Each round is saved in the folder `out`, and the same job with the same `out` resumes.
    `on_round` is called with each new line of the history, and ends the run by returning True.
    `eager` runs local code slowly, as plain Python, so that `print` and a debugger work in it.
    `masking` runs secure sums through the real protocol, which gives the same results.
    `accept_changes` lets the run in `out` go on although the job's code has changed.
    """
    if not isinstance(job, Job):
        raise mistake(f"simulate takes a cv.Job, not a {type(job).__name__}")
    if on_round is not None and not callable(on_round):
        raise mistake(f"`on_round` must be one function, not a {type(on_round).__name__}")
    if masking and (eager or not any(exchange.masked for exchange in job.plan.exchanges)):
        advice = "End the aggregator with cv.aggregators.secure, and leave `eager` out."
        raise mistake("`masking` needs a secure sum in a compiled plan", advice)
    if tensorboard and out is None:
        raise mistake("TensorBoard output needs a folder", "Give one, with out= or --out.")
    for clients in (job.clients, job.test):
        if clients is not None:
            clients.require_at_hand()

    if eager and (job.buffer or ray):
        raise mistake("`eager` runs neither with `buffer` nor on Ray", "Leave one of them out.")

    folder = None if out is None else RunFolder(out, accept_changes)
    compiled = replace(job.compiled, secret=secret_for(job, folder))
    bodies = [body for plan in job.plans for body in plan.program.bodies]
    runs_python = eager or bool(python_in(job) or loaders_in(job))
    callbacks = [keeping_nothing(on_round)] if on_round else []

    def engine(plan: Plan, program: Program) -> Engine:
        if eager:
            return functools.partial(interpret, program, eager=True)
        return Simulator(plan, pool, masking)

    with ExitStack() as stack:
        stack.callback(forget_traces)
        stack.enter_context(keeping_code(bodies, runs_python))
        pool = stack.enter_context(_workers(ray, workers, job))
        test = job.evaluation.plan if job.evaluation else None
        testing = engine(test, test.program) if test else None
        population = (
            BufferedPopulation(job, Simulator(job.plan, pool), testing)
            if job.buffer
            else SimulatedPopulation(job, compiled, engine(job.plan, job.program), testing)
        )
        loop = Loop(compiled, job.initial_state, population)
        if folder is None:
            loop.run(callbacks)
        else:
            settings = settings_of(job, "simulation", has_secret=bool(compiled.secret))
            keeping = functools.partial(resumable, job, compiled.secret)
            loop.run_into(folder, settings, callbacks, write_report, tensorboard, keeping)
    weights = state = trees.unflatten(job.state_type, map(np.array, loop.state))
    if model := job.algorithm.model:
        weights = model.weights(*job.algorithm.weights_in(state).values())
    own = ClientStates(job.client_state_type, population.states)
    weights_of = functools.partial(_own_weights, job)
    return Run(loop.history, weights, state, own, loop.by_client, dict(job.settings), weights_of)


def _workers(ray: str | None, count: int | None, job: Job) -> AbstractContextManager[Workers]:
    if ray is None:
        return nullcontext(Threads(count))
    require_extra("ray", "a run on Ray")
    from covey.simulator.cluster import Cluster

    return Cluster(ray, count, [plan for plan in job.plans if plan.exchanges])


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
