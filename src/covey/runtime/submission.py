"""A job as it travels to a coordinator: plans and arrays, with no Python and no client's rows."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from covey import wire
from covey.aggregators import memory
from covey.analytics.pools import UNMASKED
from covey.compiler import plan_of
from covey.compiler.plan import Plan
from covey.data.clients import Clients
from covey.errors import CoveyError
from covey.federation import records
from covey.federation.identity import Identity
from covey.federation.messages import Purpose, SiteRecord
from covey.federation.offers import MAX_JOB, Offer, Part, SignedOffer, Terms
from covey.ir import trees
from covey.ir.trees import Array
from covey.job.evaluation import Evaluator
from covey.job.job import Job
from covey.job.scoring import Tally
from covey.language import Value
from covey.language.tracing import call
from covey.models.client_state import NoBytes
from covey.privacy.accounting import Budget
from covey.runs.settings import settings_of
from covey.runtime.masks import LEAST, Masks, round_sizes
from covey.types.analysis import tensors

_TAGS = ("covey.submission", "covey.tally", "covey.budget", records.tag_of(SignedOffer), "tuple")
_Scoring = tuple[Tally | None, bytes | None, list[Array]]


@dataclass(frozen=True)
class Submission:
    """A job as the coordinator receives it. Sites see only the `offer`.

    `test_plan` and `test_rows` are for a test at the server. `validation` has the same three things
    as the test does, beginning with its `tally`.
    """

    offer: SignedOffer
    settings: bytes
    first_state: list[Array]
    layout: Any
    sampler: tuple[Any, str, float]
    seed: int
    patience: int | None
    tally: Tally | None
    test_plan: bytes | None
    test_rows: list[Array]
    budget: Budget | None
    buffer: tuple[int, int] | None
    validation: _Scoring = (None, None, [])

    def scorings(self) -> dict[Purpose, _Scoring]:
        return {"validation": self.validation, "test": (self.tally, self.test_plan, self.test_rows)}


wire.register(*map(wire.Decomposer, (Submission, Tally, Budget), _TAGS))


def read_submission(path: Path) -> Submission | SignedOffer:
    """A question about a table, or a study, is only its offer."""
    found = wire.load(path, tags=_TAGS, max_bytes=MAX_JOB, max_header=records.MAX_HEADER)
    if not isinstance(found, Submission | SignedOffer):
        raise CoveyError("this is not a job that `covey jobs submit` wrote")
    return found


def read_plan(message: bytes) -> Plan:
    plan = wire.loads(message, tags=["covey.plan", "tuple"])
    if not isinstance(plan, Plan):
        raise CoveyError("it holds no plan")
    return plan


def clients_by_purpose(job: Job) -> dict[Purpose, Clients]:
    return {"train": job.clients, **job.scored_at_clients}


def among(job: Job, known: list[SiteRecord]) -> Job:
    """`job` with the clients of `at_sites` replaced by the real sites that have its data set."""

    def at_sites(clients: Clients) -> Clients:
        if (source := clients.source) is None:
            if strangers := sorted(set(clients.names) - {site.name for site in known}):
                raise CoveyError(
                    f"the job has the client {strangers[0]!r}, but no site of that name has "
                    "connected. Name the clients as the sites, or ask for a data set with "
                    'cv.data.at_sites("name", like=clients).'
                )
            return clients
        names = source.sites or sorted(s.name for s in known if source.name in s.data_sets)
        if not names:
            raise CoveyError(
                f"no site with the data set `{source.name}` has connected. See `covey jobs sites`, "
                "or name the sites to wait for, with at_sites(..., sites=[...])."
            )
        return replace(clients, names=names, source=replace(source, sites=names, stand_ins=False))

    placed = {purpose: at_sites(clients) for purpose, clients in clients_by_purpose(job).items()}
    if placed == clients_by_purpose(job):
        return job
    return job.rebuilt(job.algorithm, placed)


def without_metrics(job: Job, names: Collection[str]) -> Job:
    """`job` without the metrics in `names`, so that sites are not asked for them."""
    reported = job.plan.round.metrics.names
    if unknown := [name for name in names if name not in reported]:
        raise CoveyError(f"the round reports {list(reported)}, and no `{unknown[0]}`")

    def round(*args: Value) -> Any:
        if job.guarantee:
            memory.noise_for(job.guarantee.budget)
        *states, metrics = call(job.program, args)
        return *states, {name: metrics[name] for name in reported if name not in names}

    state = trees.unflatten(job.state_type, job.initial_state)
    pairs = zip(tensors(job.client_state_type), job.initial_client_state, strict=True)
    first = (NoBytes() if type.fixed_shape is None else x for type, x in pairs)
    own = trees.unflatten(job.client_state_type, first)
    algorithm = replace(
        job.algorithm, round=round, state=state, client_state=() if own is None else own
    )
    return job.rebuilt(algorithm, clients_by_purpose(job)) if names else job


def terms_for(job: Job, quorum: int | None, **options: float) -> Terms:
    """Check a job's options and make its `Terms`.

    The default quorum is over half of a round's clients, at least 3 if it has as many, and at least
    any secure sum's threshold. It is 1 if the job's privacy relies on sampling.
    """
    if job.faults:
        raise CoveyError("`faults` are for simulation. Leave them out of a job for real sites.")
    size = min(round_sizes(job))
    if job.buffer and (job.scored_at_clients or options.get("over_selection", 1) > 1):
        raise CoveyError(
            "with `buffer`, sites work on between rounds, so they can be neither over-selected "
            "nor tested at. Give test= rows that the coordinator may see."
        )
    is_sampled = bool(job.guarantee and job.guarantee.counts_on_sampling)
    least = min(size, LEAST)
    usual = max(size // 2 + 1, least, *(exchange.threshold for exchange in job.plan.exchanges))
    if quorum is None:
        quorum = 1 if is_sampled else usual
    elif is_sampled and quorum > 1:
        raise CoveyError(
            "this job's epsilon counts on sampling, and a skipped round would show that few were "
            "sampled. Use --quorum 1, or a cohort of fixed size."
        )
    terms = Terms.of(quorum=quorum, **options)
    if terms.quorum > size:
        raise CoveyError(f"a quorum of {quorum} cannot be met by a round of {size} sites")
    if terms.over_selection > 1 and job.guarantee:
        raise CoveyError("under differential privacy, no site may take the place of a slower one")
    if terms.over_selection > 1 and not job.sampler.is_fixed_draw:
        raise CoveyError("over-selection needs a job that draws a fixed number, as cohort=10 does")
    masks = Masks(job, terms.quorum)
    return msgspec.structs.replace(terms, quorum=masks.threshold) if masks.needs_everyone else terms


def submission_of(
    job: Job, title: str, terms: Terms, data_sets: Mapping[Purpose, str], identity: Identity
) -> Submission:
    masks = Masks(job, terms.quorum)
    plans = {"train": masks.plan} | {each.purpose: each.plan for each in job.evaluations}
    parts = {
        purpose: Part(
            _message(plans[purpose]),
            data_sets[purpose],
            {path: list(map(str, names)) for path, names in clients.headers.items()},
            list(clients.names),
        )
        for purpose, clients in clients_by_purpose(job).items()
    }
    first = zip(job.plan.round.client_state.paths, job.initial_client_state, strict=True)
    is_unmasked = np.asarray(masks.has_plain_sums)
    own = bytes(wire.dumps([is_unmasked if path == UNMASKED else x for path, x in first]))
    offer = Offer(title, os.urandom(16), job.rounds, terms, parts, own)
    scorings = {each.purpose: _scoring(each) for each in job.evaluations}
    return Submission(
        SignedOffer.by(identity, offer),
        msgspec.json.encode(settings_of(job, "sites")),
        job.initial_state,
        job.compiled.layout,
        job.sampler.for_rounds(job.rounds),
        job.seed,
        job.patience,
        *scorings.get("test", (None, None, [])),
        job.guarantee.budget if job.guarantee else None,
        (job.buffer.size, job.buffer.max_staleness) if job.buffer else None,
        scorings.get("validation", (None, None, [])),
    )


def _scoring(evaluation: Evaluator) -> _Scoring:
    if (table := evaluation.table) is None:
        return evaluation.tally, None, []
    return evaluation.tally, _message(evaluation.plan), list(map(np.asarray, table.columns))


def _message(plan: Plan) -> bytes:
    named = {body: body.sendable() for body in plan.program.bodies}
    return bytes(wire.dumps(plan_of(plan.program.with_bodies(named))))
