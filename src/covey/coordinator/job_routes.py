"""The HTTP routes by which people submit and manage jobs, and the web pages that show them."""

import asyncio
import os
import secrets
import time
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from covey import report, wire
from covey.coordinator.dispatch import SiteSession
from covey.coordinator.http import (
    AccessControl,
    Endpoint,
    Refusal,
    blocks_in,
    length_of,
    reply,
    send_file,
)
from covey.coordinator.jobs import MAX_RUNNING, OFFER, SUBMISSION, Accepted, Jobs, accept
from covey.coordinator.readiness import OVERLAP
from covey.errors import CoveyError
from covey.federation.identity import Member, Role
from covey.federation.messages import (
    RUN_FILES,
    UNDECIDED,
    Cause,
    JobList,
    JobState,
    JobStatus,
    Report,
)
from covey.federation.offers import MAX_JOB, SignedOffer
from covey.report.runs import duration
from covey.runs.folder import RunFolder
from covey.runtime.submission import read_submission
from covey.wire import files

PEOPLE = (Role.SUBMITTER, Role.ADMIN)
_LISTED = 1000
_REFRESH = 3  # seconds
_MOST_JOBS = 200


class JobRoutes:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._one_at_a_time = asyncio.Lock()
        self.routes: list[Endpoint] = [
            ("POST", "/jobs", PEOPLE, self._submit),
            ("GET", "/jobs", PEOPLE, self._list),
            ("GET", "/jobs/{job}", PEOPLE, self._show),
            ("POST", "/jobs/{job}/cancel", PEOPLE, self._cancel),
            ("POST", "/jobs/{job}/resume", PEOPLE, self._resume),
            ("GET", "/jobs/{job}/files/{name}", PEOPLE, self._file),
        ]

    async def _submit(self, request: web.Request, member: Member) -> web.Response:
        """Accept a job and start it. Sending the same submission again starts no second job."""
        length_of(request, MAX_JOB)
        self._require_room()
        incoming = self._jobs.folder / "incoming" / secrets.token_hex(8)
        try:
            with files.replacing(incoming, sync=False) as file:
                async for block in blocks_in(request):
                    file.write(block)
                file.flush()
                await asyncio.to_thread(os.fsync, file.fileno())
            async with self._one_at_a_time:
                status, accepted = await asyncio.to_thread(self._admitted, incoming, member)
                if status.id not in self._jobs.statuses:
                    self._require_room()
                    self._jobs.store.audit(member.name, f"submitted job {status.id}", status.title)
                    self._jobs.start(status, accepted)
        finally:
            incoming.unlink(missing_ok=True)
        return reply(self._jobs.statuses[status.id])

    def _admitted(self, path: Path, member: Member) -> tuple[JobStatus, Accepted]:
        try:
            submission = read_submission(path)
            signed = submission if isinstance(submission, SignedOffer) else submission.offer
            if signed.submitter(self._jobs.authority) != member:
                raise CoveyError("it is signed by another member")
            accepted, id = accept(submission, self._jobs.python), signed.id()
        except Exception as error:  # whatever a submission holds, the answer is a refusal
            raise Refusal(400, f"the job cannot run here: {error}") from None
        if id not in self._jobs.statuses:
            folder = self._jobs.files_of(id)
            with files.explaining(folder):
                folder.mkdir(parents=True, exist_ok=True)
                wire.dump(signed, folder / OFFER)
                path.replace(folder / SUBMISSION)
        offer = accepted.offer
        return JobStatus(id, offer.title, member.name, time.time(), offer.rounds), accepted

    async def _list(self, request: web.Request, member: Member) -> web.Response:
        return reply(JobList(statuses_for(member, self._jobs)[-_LISTED:]))

    async def _show(self, request: web.Request, member: Member) -> web.Response:
        return reply(self._status(request, member))

    async def _cancel(self, request: web.Request, member: Member) -> web.Response:
        status = self._status(request, member)
        if (runner := self._jobs.running.get(status.id)) is None:
            raise Refusal(409, f"the job is {status.state} already")
        self._jobs.store.audit(member.name, f"cancelled job {status.id}")
        runner.cancel()
        await asyncio.to_thread(runner.thread.join, 30)
        return reply(self._status(request, member))

    async def _resume(self, request: web.Request, member: Member) -> web.Response:
        status = self._status(request, member)
        if status.id in self._jobs.running or status.state is JobState.FINISHED:
            raise Refusal(
                409, f"the job is {status.state}. Only one that stopped early can resume."
            )
        self._require_room()
        self._jobs.store.audit(member.name, f"resumed job {status.id}")
        self._jobs.start(status)
        return reply(self._status(request, member))

    async def _file(self, request: web.Request, member: Member) -> web.StreamResponse:
        status, name = self._status(request, member), request.match_info["name"]
        missing = Refusal(404, "the job's run folder has no such file")
        if name == OFFER:
            return await send_file(request, self._jobs.files_of(status.id) / name, missing)
        if name not in RUN_FILES:
            raise missing
        if name != "history.jsonl":  # which is read again and again while a job is watched
            if self._jobs.is_sealed(status.id):
                raise Refusal(409, "the steps of a fit stay in the coordinator. Let it finish.")
            self._jobs.store.audit(member.name, f"downloaded from job {status.id}", name)
        return await send_file(request, self._jobs.run_folder(status.id) / name, missing)

    def _status(self, request: web.Request, member: Member) -> JobStatus:
        return status_for(member, self._jobs, request.match_info["job"])

    def _require_room(self) -> None:
        if len(self._jobs.running) >= MAX_RUNNING:
            raise Refusal(
                409, f"{MAX_RUNNING} jobs and studies are running. Wait for one, or cancel it."
            )


def statuses_for(member: Member, jobs: Jobs) -> list[JobStatus]:
    statuses = [status for status in list(jobs.statuses.values()) if _may_see(member, status)]
    return sorted(statuses, key=lambda status: status.submitted)


def status_for(member: Member, jobs: Jobs, id: str) -> JobStatus:
    status = jobs.statuses.get(id)
    if status is None or not _may_see(member, status):
        raise Refusal(404, f"{member.name} has no such job. See `covey jobs list`.")
    return status


def _may_see(member: Member, status: JobStatus) -> bool:
    return member.role is Role.ADMIN or status.submitter == member.name


@dataclass(frozen=True)
class _Site:
    name: str
    state: str
    is_awaited: bool
    heard: str
    data_sets: list[str]


@dataclass(frozen=True)
class _Live:
    status: JobStatus
    sites: list[_Site]


class ViewRoutes:
    def __init__(self, jobs: Jobs, access: AccessControl) -> None:
        self._jobs, self._access = jobs, access
        self._one_at_a_time = asyncio.Lock()
        self.routes: list[Endpoint] = [
            ("GET", "/view", PEOPLE, self._all),
            ("GET", "/view/{job}", PEOPLE, self._one),
        ]

    async def _all(self, request: web.Request, member: Member) -> web.Response:
        jobs = [
            self._live(status) for status in statuses_for(member, self._jobs)[::-1][:_MOST_JOBS]
        ]
        known = self._jobs.dispatcher.known(self._access.revoked)
        sites = [self._site(name, None) for name in sorted(record.name for record in known)]
        return _page(report.render("federation.html", jobs=jobs, sites=sites, refresh=_REFRESH))

    async def _one(self, request: web.Request, member: Member) -> web.Response:
        status = status_for(member, self._jobs, request.match_info["job"])
        now = {"live": self._live(status), "refresh": _REFRESH * (status.state is JobState.RUNNING)}
        if not status.done or self._jobs.is_sealed(status.id):
            return _page(report.render("waiting.html", **now))
        folder = RunFolder(self._jobs.run_folder(status.id))
        async with self._one_at_a_time:  # so that watchers cannot take the jobs' memory
            run = await asyncio.to_thread(report.RunReport.of, folder, status.title)
            return _page(await asyncio.to_thread(report.page_of, run, **now))

    def _live(self, status: JobStatus) -> _Live:
        runner = self._jobs.running.get(status.id)
        about = None if OVERLAP in status.note else status  # lest it show who has those rows
        sites = [self._site(name, about) for name in sorted(runner.sites if runner else ())]
        return _Live(status, sorted(sites, key=lambda site: not site.is_awaited))

    def _site(self, name: str, job: JobStatus | None) -> _Site:
        dispatcher = self._jobs.dispatcher
        session = dispatcher.sites.get(name, SiteSession())
        state = (
            "connected"
            if dispatcher.is_connected(name)
            else dispatcher.barred(name) or "not connected"
        )
        is_awaited = False
        if job:
            tasks = [
                t.task
                for t in session.assignments.values()
                if t.task.job == job.id and not t.answered
            ]
            verdict = session.verdicts.get(job.id)
            is_unready = not dispatcher.is_connected(name) or verdict in (None, *UNDECIDED)
            is_awaited = bool(tasks) or (is_unready and bool(job.note or not job.done))
            if tasks:
                state = f"awaited in round {tasks[0].round}" + f", but {state}" * is_unready
            elif dispatcher.is_connected(name):
                words = {None: "it is checking the job", Cause.DONE: "ready"}
                state = words.get(verdict) or str(Report(verdict or Cause.DONE))
        record = session.record
        if session.listener:
            heard = "now"
        elif session.heard:
            heard = f"{duration(round(time.monotonic() - session.heard))} ago"
        else:
            heard = f"{duration(round(time.time() - record.last_seen))} ago" if record else "never"
        return _Site(name, state, is_awaited, heard, record.data_sets if record else [])


def _page(body: bytes) -> web.Response:
    return web.Response(body=body, headers=report.HEADERS)
