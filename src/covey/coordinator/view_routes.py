"""The pages that show a coordinator's jobs and sites as they are now. They change nothing."""

import asyncio
import time
from dataclasses import dataclass

from aiohttp import web

from covey import report
from covey.coordinator.board import Presence
from covey.coordinator.gate import Endpoint, Gate
from covey.coordinator.job_routes import PEOPLE, status_for, statuses_for
from covey.coordinator.jobs import Jobs
from covey.federation.certificates import Member
from covey.federation.messages import JobState, JobStatus
from covey.federation.outcomes import Cause, Report
from covey.report.words import duration
from covey.runtime.folder import RunFolder

_REFRESH = 3  # seconds
_MOST_JOBS = 200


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
    def __init__(self, jobs: Jobs, gate: Gate) -> None:
        self._jobs, self._gate = jobs, gate
        self._one_at_a_time = asyncio.Lock()
        self.routes: list[Endpoint] = [
            ("GET", "/view", PEOPLE, self._all),
            ("GET", "/view/{job}", PEOPLE, self._one),
        ]

    async def _all(self, request: web.Request, member: Member) -> web.Response:
        jobs = [
            self._live(status) for status in statuses_for(member, self._jobs)[::-1][:_MOST_JOBS]
        ]
        known = self._jobs.dispatcher.known(self._gate.revoked)
        sites = [self._site(name, None) for name in sorted(record.name for record in known)]
        return _page(report.render("federation.html", jobs=jobs, sites=sites, refresh=_REFRESH))

    async def _one(self, request: web.Request, member: Member) -> web.Response:
        status = status_for(member, self._jobs, request.match_info["job"])
        now = {"live": self._live(status), "refresh": _REFRESH * (status.state is JobState.RUNNING)}
        if not status.done:
            return _page(report.render("waiting.html", **now))
        folder = RunFolder(self._jobs.run_folder(status.id))
        async with self._one_at_a_time:  # so that watchers cannot take the jobs' memory
            run = await asyncio.to_thread(report.Shown.of, folder, status.title)
            return _page(await asyncio.to_thread(report.page_of, run, **now))

    def _live(self, status: JobStatus) -> _Live:
        runner = self._jobs.running.get(status.id)
        sites = [self._site(name, status) for name in sorted(runner.sites if runner else ())]
        return _Live(status, sorted(sites, key=lambda site: not site.is_awaited))

    def _site(self, name: str, job: JobStatus | None) -> _Site:
        dispatcher = self._jobs.dispatcher
        presence = dispatcher.sites.get(name, Presence())
        state = (
            "connected"
            if dispatcher.is_connected(name)
            else dispatcher.barred(name) or "not connected"
        )
        is_awaited = False
        if job:
            tasks = [
                t.task
                for t in presence.assignments.values()
                if t.task.job == job.id and not t.answered
            ]
            verdict = presence.verdicts.get(job.id)
            is_unready = not dispatcher.is_connected(name) or verdict in (None, Cause.NOT_APPROVED)
            is_awaited = bool(tasks) or (is_unready and bool(job.note or not job.done))
            if tasks:
                state = f"awaited in round {tasks[0].round}" + f", but {state}" * is_unready
            elif dispatcher.is_connected(name):
                words = {None: "it is checking the job", Cause.DONE: "ready"}
                state = words.get(verdict) or str(Report(verdict or Cause.DONE))
        record = presence.record
        if presence.listener:
            heard = "now"
        elif presence.heard:
            heard = f"{duration(round(time.monotonic() - presence.heard))} ago"
        else:
            heard = f"{duration(round(time.time() - record.last_seen))} ago" if record else "never"
        return _Site(name, state, is_awaited, heard, record.data_sets if record else [])


def _page(body: bytes) -> web.Response:
    return web.Response(body=body, headers=report.HEADERS)
