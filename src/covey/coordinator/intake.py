"""From a submission to what the round loop runs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil

from covey.compiler.plan import Plan
from covey.data.table import Table
from covey.errors import CoveyError, whole_number
from covey.federation.offers import Offer
from covey.ir import trees
from covey.ir.checker import forbidden_in
from covey.ir.trees import Array
from covey.runtime.buffering import Buffer
from covey.runtime.course import CompiledJob
from covey.runtime.evaluation import AtClients, AtServer, Evaluator
from covey.runtime.guarantee import Guarantee
from covey.runtime.installed import require_allowed, supplied
from covey.runtime.payloads import check_values
from covey.runtime.sampling import Sampler
from covey.runtime.settings import RunSettings
from covey.runtime.submission import Submission, read_plan
from covey.types import SERVER
from covey.types.analysis import bytes_of


@dataclass
class AcceptedJob:
    offer: Offer
    hash: str
    job: CompiledJob
    settings: RunSettings
    first_state: list[Array]


def accept(submission: Submission, python: Mapping[str, Path]) -> AcceptedJob:
    """`python` has the code that the coordinator's owner allows. It runs after every check."""
    offer = submission.offer.offer()
    part = offer.parts["train"]
    plan = _checked(part.plan, python)
    check_values(submission.first_state, plan.round.state.vars)
    evaluation: Evaluator | None = None
    if submission.tally and submission.test_plan:
        test_plan = _checked(submission.test_plan, python)
        evaluation = AtServer(
            test_plan, submission.tally, table=Table.joining([submission.test_rows])
        )
    elif submission.tally:
        test = offer.parts["test"]
        test_plan = _checked(test.plan, python)
        evaluation = AtClients(test_plan, submission.tally, clients=test.sites)
    budget = submission.budget and submission.budget.checked()
    drawing = _cohort(submission.sampler[0]), *submission.sampler[1:]
    sampler = Sampler(part.sites, *drawing, budget.bands if budget else 1)
    if buffer := submission.buffer and Buffer.of(*submission.buffer):
        buffer.check(plan, sampler, is_private=budget is not None)
        if offer.terms.quorum > buffer.size or (evaluation and evaluation.clients):
            raise CoveyError("its buffer is below its quorum, or it also tests at the sites")
    job = CompiledJob(
        plan,
        sampler,
        offer.rounds,
        whole_number("seed", submission.seed, least=0),
        submission.patience,
        # Copies, so that nothing keeps the submission's file in memory.
        trees.mapped(lambda x: x if type(x) is int else np.array(x), submission.layout),
        evaluation,
        Guarantee.of(plan, budget, sampler) if budget else None,
        buffer,
    )
    _require_memory(plan, sampler.size)
    settings = msgspec.json.decode(submission.settings, type=RunSettings)
    job = replace(job, plan=_runnable(plan, python, is_test=False))
    if evaluation:
        evaluation = replace(evaluation, plan=_runnable(evaluation.plan, python, is_test=True))
        job = replace(job, evaluation=evaluation)
    return AcceptedJob(offer, submission.offer.hash(), job, settings, submission.first_state)


def _cohort(stored: Any) -> Any:
    return (lambda round: stored[round - 1]) if isinstance(stored, tuple) else stored


def _require_memory(plan: Plan, cohort: int) -> None:
    """A job that cannot fit would end the coordinator, and again each time that it starts."""
    room = psutil.virtual_memory().total
    for exchange in plan.exchanges:
        one, each = (
            sum(bytes_of(var.type.member) or 0 for var in group)
            for group in (exchange.up + exchange.masked, exchange.collected)
        )
        if (needed := one + each * cohort) > room:
            raise CoveyError(
                f"an exchange with {cohort:,} sites takes at least {needed // 10**6:,} MB of "
                f"memory, and the coordinator has {room // 10**6:,}"
            )


def _checked(message: bytes, python: Mapping[str, Path]) -> Plan:
    plan = read_plan(message)
    if forbidden := forbidden_in(plan.program):
        raise CoveyError(f"its code holds {', '.join(forbidden)}, which is not allowed")
    with _about_python():
        require_allowed(plan, SERVER, python)
    return plan


def _runnable(plan: Plan, python: Mapping[str, Path], is_test: bool) -> Plan:
    with _about_python():
        return supplied(plan, SERVER, python, is_test)


@contextmanager
def _about_python() -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        advice = "The coordinator's owner allows such code with `covey server --python NAME=FILE`."
        raise CoveyError(f"at the server, {error}\n{advice}") from None
