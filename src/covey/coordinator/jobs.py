"""A coordinator's jobs. Each runs on a thread of its own, from files that outlast a crash."""

import dataclasses
import functools
import logging
import shutil
import threading
from collections import deque
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import msgspec

from covey.coordinator.board import Dispatcher
from covey.coordinator.intake import AcceptedJob, accept
from covey.coordinator.monitoring import Monitor
from covey.coordinator.polls import Halted, JobContext
from covey.coordinator.population import SitePopulation, with_reasons
from covey.coordinator.reserve import PrivacyState
from covey.coordinator.store import Store, storage_fault
from covey.errors import CoveyError
from covey.federation.certificates import is_signed_by_site
from covey.federation.identity import Identity
from covey.federation.messages import JobState, JobStatus
from covey.report import write_report
from covey.runtime.caches import CacheCleaner
from covey.runtime.checkpoint import RoundRecord
from covey.runtime.folder import RunFolder
from covey.runtime.rounds import Loop
from covey.runtime.settings import RunSettings
from covey.runtime.submission import read_submission

MAX_RUNNING = 64
SUBMISSION, OFFER = "submission.covey", "offer.covey"
_MAX_REST = 30.0  # seconds, which is well within the silence after which a site is absent

log = logging.getLogger("covey")


class Jobs:
    def __init__(
        self,
        identity: Identity,
        dispatcher: Dispatcher,
        store: Store,
        monitor: Monitor,
        python: Mapping[str, Path],
    ) -> None:
        self.folder, self.authority = identity.folder, identity.authority
        self.dispatcher, self.store, self.monitor, self.python = dispatcher, store, monitor, python
        self.statuses = {status.id: status for status in store.jobs()}
        self.running: dict[str, JobRunner] = {}
        self.cleaner = CacheCleaner()
        self._receipts = functools.lru_cache(MAX_RUNNING)(self._read_receipts)

    def files_of(self, job: str) -> Path:
        return self.folder / "jobs" / job

    def run_folder(self, job: str) -> Path:
        return self.folder / "runs" / job

    def receipt(self, job: str, site: str) -> str | None:
        """The site's last task that counted in a job that is not running."""
        return self._receipts(job).get(site) if job in self.statuses else None

    def _read_receipts(self, job: str) -> dict[str, str]:
        try:
            found = RunFolder(self.run_folder(job)).read()
        except CoveyError:  # with no receipt, a site keeps all its states
            return {}
        return found[0].receipts if found else {}

    def start(self, status: JobStatus, accepted: AcceptedJob | None = None) -> None:
        """Run a job on from its last committed round."""
        status = msgspec.structs.replace(status, state=JobState.RUNNING, note="")
        self.store.put_job(status)
        self._receipts.cache_clear()
        self.statuses[status.id] = status
        self.running[status.id] = JobRunner(self, status.id, accepted)
        self.running[status.id].thread.start()


class JobRunner:
    """`sites` is empty until the job is loaded. `halt` ends the thread with the round undone."""

    def __init__(self, jobs: Jobs, id: str, accepted: AcceptedJob | None) -> None:
        self._jobs, self._id, self._accepted = jobs, id, accepted
        self._population: SitePopulation | None = None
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
        jobs.cleaner.sweep(1, len(jobs.running) - 1)
        jobs.dispatcher.soon(self._end, self._status(state=state, note=note))

    def _explained(self, error: Exception) -> str:
        """The job's note. What only the coordinator's owner can mend also goes in the log."""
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
        """On the event loop, so that no request sees half of it."""
        self._jobs.statuses[self._id] = status
        del self._jobs.running[self._id]
        self._jobs.dispatcher.wake(self.sites)

    def _catch_up(self) -> None:
        """The run folder alone knows which rounds are committed."""
        if found := RunFolder(self._jobs.run_folder(self._id)).read():
            self._set(done=len(found[1]))

    def _loaded(self) -> tuple[Loop, RunSettings]:
        """Nothing but the loop holds on to the first state, so the first round frees it."""
        jobs, folder = self._jobs, self._jobs.files_of(self._id)
        accepted = self._accepted or accept(read_submission(folder / SUBMISSION), jobs.python)
        offer, self._accepted = accepted.offer, None
        shutil.rmtree(folder / "exchanges", ignore_errors=True)
        privacy, roster = PrivacyState(folder / "privacy.covey"), dict.fromkeys(accepted.job.names)
        job = dataclasses.replace(accepted.job, secret=privacy.secret)
        is_signed = functools.partial(is_signed_by_site, jobs.authority, roster)
        place = self._id, accepted.hash, jobs.dispatcher, folder / "exchanges"
        self._population = SitePopulation(
            job,
            offer.terms,
            JobContext(*place, offer.terms.deadline, self.halt, is_signed),
            privacy,
            lambda note: self._set(note=note),
            lambda what, detail: jobs.store.audit("coordinator", f"job {self._id} {what}", detail),
        )
        self.sites = frozenset(site for part in offer.parts.values() for site in part.sites)
        jobs.dispatcher.wake(self.sites)
        return Loop(job, accepted.first_state, self._population), accepted.settings

    def _rounds(self) -> None:
        self._catch_up()
        loop, settings = self._loaded()
        folder = RunFolder(self._jobs.run_folder(self._id))
        assert self._population
        with closing(self._population):
            loop.run_into(folder, settings, [self._committed], write_report)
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
