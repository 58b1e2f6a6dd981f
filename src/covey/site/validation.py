"""Checking a job's plan at a site, and finding what it would send. No row is read here.

This comes before approval, so nothing is compiled, and neither a Python file nor a loader is run.
"""

from dataclasses import dataclass

import numpy as np

from covey import wire
from covey.analytics.pools import MIN_CELL
from covey.compiler.flows import Proof, Unit, prove, timing_leaks, unmasked
from covey.compiler.plan import Plan, Stage, known_bytes
from covey.data.columns import Headers
from covey.errors import CoveyError
from covey.federation.messages import Cause, Failure, Purpose
from covey.federation.offers import Offer
from covey.ir.bodies import OtherVersion
from covey.ir.checker import check_runnable, forbidden_in
from covey.ir.intrinsics import NOISY_STEPS, REDUCE
from covey.ir.program import Var
from covey.ir.trees import Array
from covey.job.contract import BY_CLIENT
from covey.job.installed import python_names, require_allowed
from covey.models.client_state import with_name
from covey.privacy.accounting import Charge, unknown_to_a_client
from covey.privacy.rings import masked_bytes
from covey.runtime.payloads import PayloadSpec, check_values, uploaded
from covey.runtime.submission import read_plan
from covey.site.data_sets import check_rows
from covey.site.orders import Context, Metric, MetricKind, PartReview, Release, Traffic, failing_as
from covey.types import CLIENTS, Struct, Tensor, Type
from covey.types.analysis import bytes_of
from covey.wire.messages import PayloadKind


@dataclass(frozen=True)
class ValidPart:
    """A job's training, validation or test, once it has passed the site's checks.

    `raw` are the values that may depend on the rows without noise. The plan's Python bodies are
    still only names.
    """

    plan: Plan
    row: Type
    first_state: list[Array]
    review: PartReview
    raw: set[Var]
    headers: Headers


def validated(offer: Offer, context: Context) -> dict[Purpose, ValidPart]:
    """Validate the parts of the job that name this site. Each proof allows for the other parts."""
    plans: dict[Purpose, Plan] = {}
    for purpose, part in offer.parts.items():
        if context.site in part.sites:
            if part.data_set not in context.data:
                raise Failure(Cause.DATA_SET, f"the job wants the data set `{part.data_set}`")
            with failing_as(Cause.MALFORMED):
                plans[purpose] = _loaded(part.plan)
    return {purpose: _valid_part(offer, purpose, plans, context) for purpose in plans}


def _valid_part(
    offer: Offer, purpose: Purpose, plans: dict[Purpose, Plan], context: Context
) -> ValidPart:
    part, is_test = offer.parts[purpose], purpose != "train"
    plan, others = plans[purpose], [x for name, x in plans.items() if name != purpose]
    with failing_as(Cause.MALFORMED):
        _check_signature(plan, is_test)
        own, row = plan.round.client_state.vars, plan.round.rows.type.member.parts[0]
        first_state = wire.loads(offer.first_state, tags=())
        check_values(first_state, own)
        first_state = with_name(plan.round.client_state.paths, first_state, context.site)
        budget = context.data[part.data_set].budget
        is_told = _raise_min_cell(plan, first_state, context.min_cell) and context.min_cell > 1
        remarks = _about_opaque_code(context.min_cell, is_told)
        if forbidden := forbidden_in(plan.program):
            raise Failure(Cause.OPERATION, f"its code holds {', '.join(forbidden)}")
        try:
            check_runnable(plan.program, CLIENTS)
        except OtherVersion as error:
            raise Failure(Cause.VERSIONS, str(error)) from None
        unit: Unit = "client" if budget and budget.unit == "site" else "row"
        proof = prove(plan, unit, is_test=is_test, others=others)
        sites, leaks = sorted(set(part.sites)), proof.leaks or timing_leaks(plan, proof.raw)
        review = PartReview(
            part.data_set,
            str(row),
            sites,
            [_traffic(plan, n, is_test, proof, len(sites)) for n in range(len(plan.exchanges))],
            _metrics(plan, purpose),
            python_names(plan, CLIENTS),
            0 if is_test else known_bytes(own),
            unmasked(plan, is_test, others),
            leaks,
            remarks,
            least_memory=max((_least_memory(each.task) for each in plan.exchanges), default=0),
        )
    check_rows(context.data[part.data_set], row)
    with failing_as(Cause.PYTHON):
        require_allowed(plan, CLIENTS, context.python_files)
    return ValidPart(plan, row, first_state, review, proof.raw, part.headers)


def _loaded(message: bytes) -> Plan:
    """Load a plan, which checks all its types."""
    try:
        return read_plan(message)
    except CoveyError as error:
        if isinstance(error.__cause__, OtherVersion):
            raise Failure(Cause.VERSIONS, str(error.__cause__)) from None
        raise


def _check_signature(plan: Plan, is_test: bool) -> None:
    """Refuse a plan that does not take and give what a round, or a test at the sites, does."""
    round = plan.round
    if round.rows.type.placement is not CLIENTS:
        raise CoveyError("it does not take the server's state, the site's state and its rows")
    taken = [var.type.member for var in round.client_state.vars]
    results = [var.type.member for var in plan.program.outputs_at(CLIENTS)]
    if not all(isinstance(member, Tensor) for member in (*results, *taken)):
        raise CoveyError("its state or its results at a site are not all arrays")
    if is_test:
        sends = any(exchange.up or exchange.masked for exchange in plan.exchanges)
        if sends or not round.is_test or len(results) < len(plan.program.outputs):
            raise CoveyError("its test sends more than its scores")
    elif round.is_test or not Struct.of(taken).accepts(Struct.of(results)):
        raise CoveyError("it does not give back the state that it takes")


def _about_opaque_code(min_cell: int, is_told: bool) -> list[str]:
    remarks = [
        "The job is code and not a question about a table, so this site cannot tell what the "
        "numbers mean. They could describe single rows."
    ]
    if min_cell > 1:
        remarks.append(
            f"This site's disclosure rules (min_cell = {min_cell}) cannot be enforced on such code."
            + " The job is given that number, and may ignore it." * is_told
        )
    return remarks


def _raise_min_cell(plan: Plan, first_state: list[Array], least: int) -> bool:
    """Raise the first state's `min_cell` to at least `least`. Returns whether it has that field."""
    paths = plan.round.client_state.paths
    if MIN_CELL not in paths:
        return False
    at = paths.index(MIN_CELL)
    first_state[at] = np.maximum(first_state[at], np.int32(least)).astype(first_state[at].dtype)
    return True


def _traffic(plan: Plan, number: int, is_test: bool, proof: Proof, sites: int) -> Traffic:
    exchange, up = plan.exchanges[number], uploaded(plan, number, is_test)
    down, charged = exchange.down, filter(proof.charges.__contains__, exchange.task.equations)
    return Traffic(
        known_bytes(down),
        PayloadSpec(PayloadKind.DOWNLOAD, "", down).max_bytes,
        [str(var.type.member) for var in up],
        known_bytes(up) + masked_bytes(exchange.summands, sites),
        any(bytes_of(var.type.member) is None for var in up),
        [str(var.type.member) for var in exchange.masked],
        exchange.summands,
        exchange.threshold,
        [
            _release(proof.charges[e], e.intrinsic is NOISY_STEPS, exchange.threshold)
            for e in charged
        ],
    )


def _release(charge: Charge, of_row: bool, threshold: int) -> Release:
    """A charge as a ledger entry. Of noise in shares, it discounts what another site knows."""
    unknown = 1.0 if of_row else unknown_to_a_client(threshold)
    return Release(charge.multiplier * unknown, charge.rate, charge.times, of_row)


def _metrics(plan: Plan, purpose: Purpose) -> list[Metric]:
    fields, is_test = plan.round.metrics.type, purpose != "train"
    if not isinstance(fields, Struct) or None in fields.names:
        raise CoveyError("its metrics have no names")
    kinds = {True: MetricKind.PER_SITE, False: MetricKind.POOLED}
    return [
        Metric(f"{purpose}_" * is_test + str(n), kinds[is_test or n == BY_CLIENT])
        for n in fields.names
    ]


def _least_memory(task: Stage) -> int:
    """The bytes that the engine holds at once: a task's inputs, beside its outputs or a loop's."""
    loops = (equation.results for equation in task.equations if equation.intrinsic is REDUCE)
    return max(known_bytes({*task.inputs, *made}) for made in (task.outputs, *loops))
