"""A job's real sites, as the round loop sees them."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from covey.compiler.plan import Plan
from covey.coordinator.buffered import BufferedCohort, OpenTasks
from covey.coordinator.cohort import BelowQuorum, SiteCohort
from covey.coordinator.dispatch import Halted, JobContext
from covey.coordinator.readiness import Readiness, with_reasons
from covey.coordinator.store import PrivacyState
from covey.coordinator.uploads import Transient, Uploads
from covey.errors import CoveyError
from covey.federation.link import backoff
from covey.federation.messages import Purpose
from covey.federation.offers import Terms
from covey.ir import randomness
from covey.ir.outcome import Outcome, Unmet, names_by_reason
from covey.ir.trees import Array
from covey.job.compiled import CompiledJob
from covey.job.evaluation import Evaluator
from covey.runs.client_states import StateStore
from covey.runtime.payloads import uploaded
from covey.runtime.server import Server

_EXTRAS = 3  # the label of the seed that orders the sites beyond a cohort
_LOOK_AHEAD = 8  # rounds


class SitePopulation:
    """Runs a job's rounds among real sites: waits for a quorum, and retries or skips a round.

    `say` is told what the job waits for, and `audit` whose contributions each round has.
    """

    def __init__(
        self,
        job: CompiledJob,
        terms: Terms,
        context: JobContext,
        privacy: PrivacyState,
        say: Callable[[str], None],
        audit: Callable[[str, str], None],
    ) -> None:
        self._job, self._terms, self._context = job, terms, context
        self._privacy, self._say, self._audit = privacy, say, audit
        self._quorum = max([terms.quorum, *(each.threshold for each in job.plan.exchanges)])
        self._plans: dict[Purpose, Plan] = {"train": job.plan}
        self._plans |= {each.purpose: each.plan for each in job.evaluations}
        self._testers = list(dict.fromkeys(n for each in job.evaluations for n in each.clients))
        self._servers = {purpose: Server(plan) for purpose, plan in self._plans.items()}
        self._uploads = {
            purpose: [
                Uploads(exchange, uploaded(plan, number, purpose != "train"))
                for number, exchange in enumerate(plan.exchanges)
            ]
            for purpose, plan in self._plans.items()
        }
        self._readiness = Readiness(context, terms, say)
        self._gathered, self._open_tasks = False, OpenTasks(context)
        self.rounds_free: dict[str, int] = defaultdict(int)  # before a site is next chosen
        self.states, self.receipts, self.pending = StateStore(), dict[str, str](), None

    def run_round(self, round: int, state: list[Array], cohort: Sequence[int]) -> Outcome:
        """Run a round, retrying until it has its quorum or clearly never will.

        A differentially private round is tried only once, since a retry would be a second release.
        """
        quorum, give_up = self._quorum, time.monotonic() + self._terms.wait
        if 0 < len(cohort) < quorum:
            why = f"fewer sites were chosen than the quorum of {quorum}"
            return _not_begun(cohort, "too few others were chosen", why)
        is_private = self._job.guarantee is not None
        if is_private or not self._gathered:
            self._gather(give_up, everyone=round == 1)
        if is_private and not self._privacy.charge(round):
            why = "a private round is charged as it begins, and is never run twice"
            return _not_begun(cohort, "the round was broken off", why)
        if not self._job.buffer:
            self._look_ahead(round)
        for attempt, pause in enumerate(backoff()):
            sites = self._trainers(round, cohort, is_again=attempt > 0)
            try:
                self._run("train", round, state, sites)
                break
            except BelowQuorum:
                if self._is_lost(sites, give_up):
                    break
            if self._context.halt.wait(pause):
                raise Halted
            self._gather(give_up, everyone=False)
        self._say("")
        counted = {sites.sites[p]: sites.after[p] or "" for p in sites.counted}
        if not sites.outcome.void and self._job.plan.exchanges:
            self.receipts |= counted
            self._audit(f"round {round} counts", ", ".join(map(" ".join, counted.items())))
        return sites.outcome

    def run_test(self, evaluation: Evaluator, round: int, state: list[Array]) -> Outcome:
        purpose, everyone = evaluation.purpose, range(len(evaluation.clients))
        sites = self._cohort(purpose, round, evaluation.clients, everyone, len(everyone))
        try:
            self._run(purpose, round, evaluation.server_inputs(state), sites)
        except BelowQuorum:
            sites.outcome.void = Unmet("no site was scored")
        return sites.outcome

    def close(self) -> None:
        self._open_tasks.close()

    def _trainers(self, round: int, cohort: Sequence[int], is_again: bool) -> SiteCohort:
        if self._job.buffer:
            place = self._context, self._job, round, self._uploads["train"][0], self._open_tasks
            return BufferedCohort(*place, self.receipts, self._quorum, self._readiness.unready)
        extras = self._extras(round, cohort, replacing=is_again)
        sites = self._cohort("train", round, self._job.names, [*cohort, *extras], len(cohort))
        sites.outcome.extras = extras
        return sites

    def _cohort(
        self, purpose: Purpose, round: int, names: Sequence[str], asked: Sequence[int], target: int
    ) -> SiteCohort:
        seeds = randomness.client_seeds(self._job.round_seed(round), asked)
        quorum = min(target, self._quorum if purpose == "train" else 1)
        if (guarantee := self._job.guarantee) and guarantee.counts_on_sampling:
            quorum = 0  # a round with no noise would show that nobody was sampled
        sites, uploads = [names[position] for position in asked], self._uploads[purpose]
        return SiteCohort(
            self._context, purpose, round, uploads, sites, seeds, self.receipts, target, quorum
        )

    def _run(self, purpose: Purpose, round: int, inputs: list[Any], sites: SiteCohort) -> None:
        seed, entropy = self._job.round_seed(round), self._job.entropy(round)
        self._servers[purpose].run(inputs, sites, seed, entropy)

    def _is_lost(self, sites: SiteCohort, give_up: float) -> bool:
        """Whether a round that missed its quorum is skipped. Raises if the whole job is lost."""
        quorum, left_out = self._quorum, sites.outcome.left_out
        short = f"{len(sites.counted)} of {quorum} sites that a round needs counted"
        reasons = {sites.sites[position]: error for position, error in left_out.items()}
        note = with_reasons(short, names_by_reason(sorted((s, str(e)) for s, e in reasons.items())))
        passing = sum(isinstance(error, Transient) for error in left_out.values())
        refusing = set(filter(self._readiness.refuses, self._job.names))
        broken = {s for s, e in reasons.items() if not isinstance(e, Transient | Unmet)} - refusing
        able = len(self._job.names) - len(refusing) - len(broken)
        if able < quorum or len(broken) == len(sites.sites) >= 3:
            raise CoveyError(note)
        if len(sites.counted) + passing < quorum or self._job.guarantee:
            sites.outcome.void = Unmet(short)
            return True
        if time.monotonic() > give_up:
            raise CoveyError(f"gave up after {self._terms.wait:g} s: {note}")
        self._say(note)
        return False

    def _gather(self, give_up: float, everyone: bool) -> None:
        names, quorum = self._job.names, self._quorum
        self._readiness.gather(names, quorum, give_up, (*names, *self._testers) if everyone else ())
        self._gathered = True

    def _extras(self, round: int, cohort: Sequence[int], replacing: bool) -> list[int]:
        """Sites to ask beyond the cohort: to over-select, and in place of those that refuse.

        With `replacing`, others also stand in for all that are not ready.
        """
        names, is_out = (
            self._job.names,
            self._readiness.unready if replacing else self._readiness.refuses,
        )
        count = math.ceil(len(cohort) * self._terms.over_selection - 1e-9) - len(cohort)
        count += sum(bool(is_out(names[client])) for client in cohort)
        if not count or not self._job.sampler.is_fixed_draw or self._job.guarantee:
            return []
        rng = np.random.default_rng(int(randomness.derive(self._job.round_seed(round), _EXTRAS)))
        others = rng.permutation(np.setdiff1d(np.arange(len(names)), cohort)).tolist()
        return [client for client in others if not self._readiness.unready(names[client])][:count]

    def _look_ahead(self, round: int) -> None:
        job, free = self._job, dict.fromkeys(self._testers, 0)
        for ahead in range(_LOOK_AHEAD):
            if len(free) >= len(job.names) and free.keys() >= set(job.names):
                break
            for client in job.sample(min(round + ahead, job.rounds)):
                free.setdefault(job.names[client], max(ahead - 1, 0))
        otherwise = _LOOK_AHEAD - 1 if self._terms.over_selection == 1 else 0
        self.rounds_free = defaultdict(lambda: otherwise, free if otherwise else {})


def _not_begun(cohort: Sequence[int], of_each_site: str, of_the_round: str) -> Outcome:
    left_out = dict.fromkeys(range(len(cohort)), Unmet(of_each_site))
    return Outcome(left_out=dict(left_out), void=Unmet(of_the_round), masked=True)
