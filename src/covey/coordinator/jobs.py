"""A coordinator's jobs. Each runs on a thread of its own, from files that outlast a crash."""

import dataclasses
import functools
import logging
import shutil
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from covey.compiler.plan import Plan, known_bytes
from covey.coordinator.dispatch import Dispatcher, Halted, JobContext
from covey.coordinator.monitoring import Monitor
from covey.coordinator.population import SitePopulation
from covey.coordinator.questions import AskedSites, checked, keep_open
from covey.coordinator.readiness import with_reasons
from covey.coordinator.store import PRIVACY, PrivacyState, Store, storage_fault
from covey.data.table import Table
from covey.errors import CoveyError, whole_number
from covey.federation.identity import Identity, is_signed_by_site
from covey.federation.messages import JobState, JobStatus, Purpose
from covey.federation.offers import Offer, SignedOffer
from covey.ir import trees
from covey.ir.checker import check_runnable, forbidden_in
from covey.ir.trees import Array
from covey.job.buffering import Buffer
from covey.job.compiled import CompiledJob
from covey.job.evaluation import AtClients, AtServer, Evaluator
from covey.job.guarantee import Guarantee
from covey.job.installed import require_allowed, supplied
from covey.job.sampling import Sampler
from covey.privacy.rings import masked_bytes
from covey.report import write_report
from covey.runs.checkpoint import RoundRecord
from covey.runs.folder import SETTINGS, RunFolder
from covey.runs.settings import RunSettings
from covey.runtime.caches import CacheCleaner
from covey.runtime.loop import Loop
from covey.runtime.memory import physical_limit
from covey.runtime.payloads import check_values
from covey.runtime.submission import Submission, read_plan, read_submission
from covey.tabular.question import Proposal, Question
from covey.tabular.rounds import STEPS
from covey.types import SERVER

MAX_RUNNING = 64
SUBMISSION, OFFER = "submission.covey", "offer.covey"
_MAX_REST = 30.0  # seconds, which is well within the silence after which a site is absent

log = logging.getLogger("covey")


@dataclass
class AcceptedJob:
    offer: Offer
    hash: str
    job: CompiledJob
    settings: RunSettings
    first_state: list[Array]


@dataclass
class AcceptedQuestion:
    offer: Offer
    hash: str
    asked: Question | Proposal


Accepted = AcceptedJob | AcceptedQuestion


def accept(submission: Submission | SignedOffer, python: Mapping[str, Path]) -> Accepted:
    """Check a submission, and rebuild its job.

    `python` has the files that the coordinator's owner allows. They run only after every check.
    """
    if isinstance(submission, SignedOffer):
        return AcceptedQuestion(offer := submission.offer(), submission.hash(), checked(offer))
    offer = submission.offer.offer()
    if (part := offer.parts["train"]).reading:
        raise CoveyError(
            "it asks about a table in the way of covey 0.3, which sites cannot check. Submit its "
            "TOML file again. Any rounds so far can still be downloaded."
        )
    plan = _checked(part.plan, python)
    check_values(submission.first_state, plan.round.state.vars)
    evaluations: list[Evaluator] = []
    for purpose, (tally, at_server, rows) in submission.scorings().items():
        if tally and at_server:
            scoring, table = _checked(at_server, python), Table.joining([rows])
            evaluations.append(AtServer(scoring, tally, purpose=purpose, table=table))
        elif tally:
            scoring, sites = _checked(offer.parts[purpose].plan, python), offer.parts[purpose].sites
            evaluations.append(AtClients(scoring, tally, purpose=purpose, clients=sites))
    settings = msgspec.json.decode(submission.settings, type=RunSettings)
    budget = submission.budget and submission.budget.checked()
    drawing = _cohort(submission.sampler[0]), *submission.sampler[1:]
    sampler = Sampler(part.sites, *drawing, budget.bands if budget else 1)
    if buffer := submission.buffer and Buffer.of(*submission.buffer):
        buffer.check(plan, sampler, is_private=budget is not None)
        if offer.terms.quorum > buffer.size or any(each.clients for each in evaluations):
            raise CoveyError("its buffer is below its quorum, or it also tests at the sites")
    job = CompiledJob(
        plan,
        sampler,
        offer.rounds,
        whole_number("seed", submission.seed, least=0),
        submission.patience,
        # Copies, so that nothing keeps the submission's file in memory.
        trees.mapped(lambda x: x if type(x) is int else np.array(x), submission.layout),
        evaluations,
        Guarantee.of(plan, budget, sampler) if budget else None,
        buffer,
        settings.best,
        whole_number("score_every", settings.score_every),
    )
    _require_memory(plan, sampler.size)
    evaluations = [replace(x, plan=_runnable(x.plan, python, x.purpose)) for x in evaluations]
    job = replace(job, plan=_runnable(plan, python, "train"), evaluations=evaluations)
    return AcceptedJob(offer, submission.offer.hash(), job, settings, submission.first_state)


def _cohort(stored: Any) -> Any:
    return (lambda round: stored[round - 1]) if isinstance(stored, tuple) else stored


def _require_memory(plan: Plan, cohort: int) -> None:
    """Refuse a job too large for memory, which would crash the coordinator at every start."""
    room = physical_limit()
    for exchange in plan.exchanges:
        state, stage = plan.round.state.vars, exchange.server
        while_adding = known_bytes([*state, *exchange.up])
        while_adding += masked_bytes(exchange.summands, cohort)
        while_adding += known_bytes(exchange.collected) * cohort
        afterwards = known_bytes({*state, *stage.inputs, *stage.outputs})
        if (needed := max(while_adding, afterwards)) > room:
            raise CoveyError(
                f"an exchange with {cohort:,} sites takes at least {needed // 10**6:,} MB of "
                f"memory, and the coordinator has {room // 10**6:,}. It may take twice that. "
                "Give the coordinator more memory, or train fewer weights."
            )


def _checked(message: bytes, python: Mapping[str, Path]) -> Plan:
    plan = read_plan(message)
    if forbidden := forbidden_in(plan.program):
        raise CoveyError(f"its code holds {', '.join(forbidden)}, which is not allowed")
    check_runnable(plan.program, SERVER)
    with _about_python():
        require_allowed(plan, SERVER, python)
    return plan


def _runnable(plan: Plan, python: Mapping[str, Path], purpose: Purpose) -> Plan:
    with _about_python():
        return supplied(plan, SERVER, python, purpose)


@contextmanager
def _about_python() -> Iterator[None]:
    try:
        yield
    except CoveyError as error:
        advice = "The coordinator's owner allows such code with `covey server --python NAME=FILE`."
        raise CoveyError(f"at the server, {error}\n{advice}") from None


class Jobs:
    """The coordinator's jobs: the status of each, and the runners of those in progress."""

    def __init__(
        self,
        identity: Identity,
        dispatcher: Dispatcher,
        store: Store,
        monitor: Monitor,
        python: Mapping[str, Path],
        is_rehearsal: bool,
    ) -> None:
        self.folder, self.authority = identity.folder, identity.authority
        self.is_rehearsal = is_rehearsal
        self.dispatcher, self.store, self.monitor, self.python = dispatcher, store, monitor, python
        self.statuses = {status.id: status for status in store.jobs()}
        self.running: dict[str, JobRunner] = {}
        self.cleaner = CacheCleaner()
        self._receipts = functools.lru_cache(MAX_RUNNING)(self._read_receipts)

    def files_of(self, job: str) -> Path:
        return self.folder / "jobs" / job

    def run_folder(self, job: str) -> Path:
        return self.folder / "runs" / job

    def is_sealed(self, job: str) -> bool:
        """Whether its model is only a step of a fit, which must stay in the coordinator."""
        folder = RunFolder(self.run_folder(job))
        is_unfinished = self.statuses[job].state is not JobState.FINISHED
        return (
            is_unfinished and (folder.path / SETTINGS).exists() and STEPS in folder.settings().job
        )

    def receipt(self, job: str, site: str) -> str | None:
        """The site's last task that counted in a job that is not running."""
        return self._receipts(job).get(site) if job in self.statuses else None

    def _read_receipts(self, job: str) -> dict[str, str]:
        try:
            found = RunFolder(self.run_folder(job)).read()
        except CoveyError:  # with no receipt, a site keeps all its states
            return {}
        return found[0].receipts if found else {}

    def start(self, status: JobStatus, accepted: Accepted | None = None) -> None:
        """Start a job, or resume it from its last committed round."""
        status = msgspec.structs.replace(status, state=JobState.RUNNING, note="")
        self.store.put_job(status)
        self._receipts.cache_clear()
        self.statuses[status.id] = status
        self.running[status.id] = JobRunner(self, status.id, accepted)
        self.running[status.id].thread.start()


class JobRunner:
    """Runs one job on a thread of its own.

    `sites` is empty until the job is loaded. Setting `halt` ends the thread, and abandons any
    unfinished round.
    """

    def __init__(self, jobs: Jobs, id: str, accepted: Accepted | None) -> None:
        self._jobs, self._id, self._accepted = jobs, id, accepted
        self._population: SitePopulation | AskedSites | None = None
        self.is_compiled = False
        self._seconds, self._cancelled = deque[float]([], 5), False
        self.halt, self.sites = threading.Event(), frozenset[str]()
        self.thread = threading.Thread(target=self._run, name=f"job {id}", daemon=True)

    def rest_for(self, site: str) -> float:
        """Seconds for which this job will not need a site, going by its quickest recent round."""
        rounds = population.rounds_free[site] if (population := self._population) else 0
        return min(rounds * min(self._seconds, default=0), _MAX_REST)

    def cancel(self) -> None:
        self._cancelled = True
        self._jobs.store.put_job(self._status(state=JobState.CANCELLED))
        self.halt.set()

    def _run(self) -> None:
        jobs, state, note = self._jobs, JobState.FINISHED, ""
        try:
            self._rounds()
        except Halted:
            if not self._cancelled:
                return  # the coordinator is stopping, and the job goes on when it starts again
            state = JobState.CANCELLED
        except Exception as error:
            state, note = JobState.FAILED, self._explained(error)
        try:
            self._catch_up()
            jobs.store.put_job(self._status(state=state, note=note))
            jobs.store.audit("coordinator", f"job {self._id} {state}", note)
        except CoveyError as error:  # such as a full disk
            state, note = JobState.FAILED, note or self._explained(error)
        self._population = None
        if self.is_compiled:
            jobs.cleaner.sweep(1, sum(each.is_compiled for each in [*jobs.running.values()]) - 1)
        jobs.dispatcher.soon(self._end, self._status(state=state, note=note))

    def _explained(self, error: Exception) -> str:
        """The status note for a failed job. Errors that only the owner can fix are also logged."""
        if fault := storage_fault(error):
            log.error(
                "job %s stopped, and can be resumed: %s: %s", self._id, self._jobs.folder, error
            )
            advice = f"Once its owner has mended that, go on with `covey jobs resume {self._id}`."
            return f"the coordinator cannot go on, since {fault}. {advice}"
        if isinstance(error, CoveyError):
            return str(error)
        log.error("job %s failed", self._id, exc_info=error)
        return f"the coordinator's log has this error: {error!r:.500}"

    def _end(self, status: JobStatus) -> None:
        """Record the job's end. This runs on the event loop, so no request sees it half done."""
        self._jobs.statuses[self._id] = status
        del self._jobs.running[self._id]
        self._jobs.dispatcher.wake(self.sites)

    def _catch_up(self) -> None:
        """Take the count of finished rounds from the run folder, which alone is sure of it."""
        if found := RunFolder(self._jobs.run_folder(self._id)).read():
            self._set(done=len(found[1]))

    def _offered(self, accepted: Accepted) -> tuple[JobContext, PrivacyState]:
        """Offer the job to its sites."""
        jobs, folder, offer = self._jobs, self._jobs.files_of(self._id), accepted.offer
        shutil.rmtree(folder / "exchanges", ignore_errors=True)
        (folder / "exchanges").mkdir(exist_ok=True)
        privacy, roster = (
            PrivacyState(folder / PRIVACY),
            dict.fromkeys(offer.parts["train"].sites),
        )
        is_signed = functools.partial(is_signed_by_site, jobs.authority, roster)
        place = self._id, accepted.hash, jobs.dispatcher, folder / "exchanges"
        self.sites = frozenset(site for part in offer.parts.values() for site in part.sites)
        jobs.dispatcher.wake(self.sites)
        return JobContext(*place, offer.terms.deadline, self.halt, is_signed), privacy

    def _loaded(self) -> tuple[Loop, RunSettings] | None:
        """Build the job's loop. Only the loop keeps the first state, so round 1 frees it.

        A study has none, and returns when it has ended.
        """
        jobs, folder = self._jobs, self._jobs.files_of(self._id)
        accepted = self._accepted or accept(read_submission(folder / SUBMISSION), jobs.python)
        offer, self._accepted, self.is_compiled = (
            accepted.offer,
            None,
            isinstance(accepted, AcceptedJob),
        )
        context, privacy = self._offered(accepted)

        def say(note: str) -> None:
            self._set(note=note)

        def audit(what: str, detail: str) -> None:
            jobs.store.audit("coordinator", f"job {self._id} {what}", detail)

        if isinstance(accepted, AcceptedJob):
            job = dataclasses.replace(accepted.job, secret=privacy.secret)
            self._population = SitePopulation(job, offer.terms, context, privacy, say, audit)
            return Loop(job, accepted.first_state, self._population), accepted.settings
        if isinstance(accepted.asked, Proposal):
            keep_open(accepted.asked, offer, context, say)
            return None
        place = context, folder / "sites.covey", privacy
        self._population = sites = AskedSites(accepted.asked, offer, *place, say, audit)
        rounds = sites.prepare(min(jobs.statuses[self._id].done + 1, offer.rounds))
        self._set(rounds=rounds.rounds)
        return Loop(rounds, rounds.answer.first, sites), rounds.settings("sites", offer.title)

    def _rounds(self) -> None:
        self._catch_up()
        if (loaded := self._loaded()) is None:
            return
        (loop, settings), folder = loaded, RunFolder(self._jobs.run_folder(self._id))
        settings = msgspec.structs.replace(settings, is_rehearsal=self._jobs.is_rehearsal)
        assert self._population
        with closing(self._population):
            report = (
                write_report if self.is_compiled else lambda _: None
            )  # a download writes its own
            loop.run_into(folder, settings, [self._committed], report)
        if all("skipped" in record for record in loop.history):
            last = loop.history[-1]
            summary = f"every round was skipped: {last['skipped']}"
            raise CoveyError(with_reasons(summary, last.get("reasons", {})))

    def _committed(self, record: RoundRecord) -> None:
        self._seconds.append(record["seconds"])
        self._set(done=record["round"])
        self._jobs.monitor.count_round(record)
        if self.halt.is_set():
            raise Halted

    def _status(self, **changes: Any) -> JobStatus:
        return msgspec.structs.replace(self._jobs.statuses[self._id], **changes)

    def _set(self, **changes: Any) -> None:
        self._jobs.statuses[self._id] = self._status(**changes)
