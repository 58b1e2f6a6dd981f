"""The memory that a simulation needs, from its plan's types, and the workers that then fit."""

import gc
from dataclasses import dataclass

from covey import numerics
from covey.compiler.fold import Fold
from covey.compiler.plan import known_bytes
from covey.errors import mistake, warn
from covey.ir import allocator
from covey.job.job import Job
from covey.runtime.memory import memory

_COLLECTED_COPIES = 5  # as they arrive, stacked, in JAX, and two more to sort or compare them


@dataclass(frozen=True)
class Needs:
    """The bytes that a run adds to those of the built job.

    It cannot run in fewer than `least`, which counts only arrays that must be alive together.
    `server` and `worker` are estimates. `collected` says that most are updates that the server
    holds all at once.
    """

    least: int
    server: int
    worker: int
    collected: bool

    @classmethod
    def of(cls, job: Job, rounds: int) -> "Needs":
        """What the job needs to run so many further `rounds`."""
        plan, cohort = job.plan, job.buffer.size if job.buffer else job.sampler.size
        state = known_bytes(set(plan.round.next_state.vars) - set(plan.round.state.vars))
        least = server = worker = most_collected = 0
        for exchange in plan.exchanges:
            total = Fold(exchange).nbytes
            results = known_bytes(var for e in exchange.aggregations for var in e.results)
            each = known_bytes(set(exchange.collected) - {*exchange.down, *exchange.context})
            trained = max((known_bytes(e.results) for e in exchange.work.equations), default=0)
            counted = _fewest_clients(job) if each else 0
            least = max(least, total + results, 2 * each * counted)
            server = max(server, total + _COLLECTED_COPIES * each * cohort)
            worker = max(worker, trained + 3 * max(total, each))  # a gradient, and two totals
            most_collected = max(most_collected, each * counted)
        least = max(least + state * (rounds > 1), 2 * state)  # the results are a copy of the state
        return cls(least, server + 2 * state, worker, most_collected > state)


def workers_that_fit(job: Job, rounds: int, workers: int, may_lower: bool) -> int:
    """The number of workers to run so many `rounds` on. Refuses a job that cannot fit at all."""
    needs = Needs.of(job, rounds)
    if needs.server + workers * needs.worker < numerics.LARGE_BYTES:
        return workers
    if (now := memory()).holds + needs.least > now.limit:
        gc.collect()
        allocator.trim()
        now = memory()
    advice = (
        "Use a machine with more memory, or a smaller model. Or freeze most of it, as LoRA does."
    )
    if needs.collected:
        advice = "Its server holds all clients' updates at once. Use a smaller cohort, or a mean."
    if now.holds + needs.least > now.limit:
        raise mistake(
            f"this job needs at least {_in_words(now.holds + needs.least)} of memory, and this "
            f"machine or its container has {_in_words(now.limit)}",
            f"With one worker, expect about {_in_words(now.holds + needs.server + needs.worker)}.",
            advice,
        )
    fitting = (now.available - needs.server) // max(needs.worker, 1)
    if may_lower and fitting < workers:
        workers = max(fitting, 1)
    if fitting < workers:
        warn(
            f"this job may need {_in_words(needs.server + workers * needs.worker)} more memory, "
            f"and {_in_words(now.available)} is available. "
            + (f"Use workers={max(fitting, 1)}." if workers > 1 else advice)
        )
    return workers


def _fewest_clients(job: Job) -> int:
    """The clients that will answer in the last round, or 1 where that cannot be told yet."""
    is_unknown = job.buffer or job.guarantee or callable(job.cohort)
    return 1 if is_unknown else len(job.compiled.cohort_of(job.rounds)[0])


def _in_words(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.0f} MB"
