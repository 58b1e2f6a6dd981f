"""The owner's console: pages on loopback, under a secret path, that need no script."""

import asyncio
import datetime as dt
import secrets
import socket
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from typing import Any

import xxhash
from aiohttp import web

from covey.errors import CoveyError
from covey.federation.messages import UNDECIDED, Cause, Report
from covey.report import HEADERS, render
from covey.site import preflight, sandbox
from covey.site.forecast import forecast
from covey.site.history import History, balance
from covey.site.mapping import source_of
from covey.site.notices import connection_of
from covey.site.record import Entry, in_csv
from covey.site.settings import SiteSettings
from covey.wire.files import explaining

_SECRET = "console.secret"
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; base-uri 'none'; form-action 'self'"
_HEADERS = HEADERS | {
    "Content-Security-Policy": f"{_POLICY}; frame-ancestors 'none'",
    "Referrer-Policy": "same-origin",  # without which a form's own Origin is "null"
}
_LOOPBACK = "127.0.0.1", "localhost"
_SHOWN, _MAX_NAME, _MAX_REASON, _MAX_FORM = 200, 200, 2000, 2**16

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


async def serve(settings: SiteSettings, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve until cancelled. `on_ready` is given the address, which stays the same."""
    with closing(History(settings.state)) as history:
        console = _Console(settings, history)
        runner = web.AppRunner(console.app, access_log=None, shutdown_timeout=0.1)
        await runner.setup()
        try:
            try:
                listener = socket.create_server((_LOOPBACK[0], port))
            except OSError as error:
                raise CoveyError(f"cannot listen on port {port}: {error.strerror}") from None
            await web.SockSite(runner, listener).start()
            on_ready(f"http://{_LOOPBACK[0]}:{listener.getsockname()[1]}{console.root}/")
            await asyncio.Event().wait()
        finally:
            await runner.cleanup()


class _Console:
    def __init__(self, settings: SiteSettings, history: History) -> None:
        self._settings, self._history, self._name = (
            settings,
            history,
            settings.identity().member.name,
        )
        with explaining(path := settings.state / _SECRET):
            path.touch(0o600)
            if not path.read_text():
                path.write_text(secrets.token_urlsafe(24))
            self.root = f"/{path.read_text().strip()}"
        self.app = web.Application(middlewares=[self._guarded], client_max_size=_MAX_FORM)
        job = "/jobs/{id:[0-9a-f]{16}}"
        pages = {"/": self._home, job: self._job, "/data": self._data, "/record": self._record}
        self.app.add_routes(web.get("/{secret}" + path, self._page(x)) for path, x in pages.items())
        self.app.router.add_get("/{secret}/record.csv", self._csv)
        self.app.router.add_post("/{secret}" + job, self._decide)

    @web.middleware
    async def _guarded(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Another site's page knows no secret, and a name that it points here is the wrong Host."""
        host = request.headers.get("Host", "")
        if host.partition(":")[0] not in _LOOPBACK:
            raise web.HTTPMisdirectedRequest(text="Open this page at 127.0.0.1.")
        given = f"/{request.match_info.get('secret')}".encode(errors="replace")
        if not secrets.compare_digest(given, self.root.encode()):
            raise web.HTTPNotFound(text="Open the whole address that `covey console` printed.")
        if request.method == "POST" and request.headers.get("Origin") != f"http://{host}":
            raise web.HTTPForbidden(text="A decision must come from the console's own page.")
        try:
            return await handler(request)
        except CoveyError as error:
            return web.Response(status=500, text=str(error))

    def _page(self, content: Callable[[web.Request], tuple[str, dict[str, Any]]]) -> Handler:
        async def handler(request: web.Request) -> web.Response:
            return self._rendered(*await asyncio.to_thread(content, request))

        return handler

    def _rendered(self, name: str, values: dict[str, Any], status: int = 200) -> web.Response:
        shared = {"root": self.root, "site": self._name, "page": name, "policy": _POLICY}
        page = render(f"console/{name}.html", **shared, **values)
        return web.Response(status=status, body=page, headers=_HEADERS)

    def _home(self, request: web.Request) -> tuple[str, dict[str, Any]]:
        jobs, settings = [*map(self._standing, self._history.open_jobs())], self._settings
        try:
            expires = settings.identity().member.expires
            days = (expires - dt.datetime.now(dt.UTC)).days
            certificate = f"It ends on {expires:%F}, in {days:,} days.", days >= 30
        except CoveyError as error:
            certificate = str(error), False
        budgets = ((name, x.budget) for name, x in settings.data.items() if x.budget)
        return "home", {
            "waiting": [job for job in jobs if job["state"] == "waiting"],
            "others": [job for job in jobs if job["state"] != "waiting"],
            "connection": connection_of(settings.state),
            "certificate": certificate,
            "sandbox": sandbox.in_words(settings.engine.sandbox),
            "budgets": [balance(self._history, name, budget) for name, budget in budgets],
        }

    def _standing(self, job: sqlite3.Row) -> dict[str, Any]:
        """A job with its state. The owner's latest decision counts before the site has seen it."""
        decision, stance = self._history.decision(job["hash"]), job["stance"]
        is_open = stance in (Cause.DONE, Cause.DECLINED, *UNDECIDED)
        if job["is_over"] or stance is None:
            state, words = (
                ("over", "It has ended.")
                if job["is_over"]
                else ("checking", "The site is checking it.")
            )
        elif not is_open:
            state, words = "refused", f"The site refuses it, since {Report(Cause(stance))}."
        elif decision is False or (decision is None and stance == Cause.DECLINED):
            state, words = "declined", "It is declined, and gets no answers."
        elif decision or stance == Cause.DONE:
            state, words = "approved", "It is approved, and may run."
        else:
            state, words = "waiting", "It waits for your decision."
        detail = job["detail"] * (
            state == "refused" or (state == "waiting" and stance != Cause.NOT_APPROVED)
        )
        # A decision holds only for what its page showed.
        seen = xxhash.xxh3_128_hexdigest(f"{job['hash']} {detail}".encode())
        return dict(job) | {"state": state, "in_words": words, "detail": detail, "seen": seen}

    def _found(self, request: web.Request) -> sqlite3.Row:
        if not (job := self._history.job_by_id(request.match_info["id"])) or not job["hash"]:
            raise web.HTTPNotFound(text="This site has no such job.")
        return job

    def _job(self, request: web.Request) -> tuple[str, dict[str, Any]]:
        job, sections = self._found(request), list[tuple[str, list[str]]]()
        for line in job["words"].splitlines():
            if line.startswith(" "):
                sections[-1][1].append(line.strip())
            else:
                sections.append((line.removesuffix(":"), []))
        preview = (
            [*forecast(job, self._settings, self._history)] if "preview" in request.query else None
        )
        entries = self._history.record.of_job(job["id"])
        return "job", {
            "job": self._standing(job),
            "sections": sections,
            "preview": preview,
            "entries": entries,
        }

    async def _decide(self, request: web.Request) -> web.Response:
        form = {key: str(value).strip() for key, value in (await request.post()).items()}
        job, fault = self._standing(self._found(request)), ""
        name, reason, decision = (form.get(key, "") for key in ("name", "reason", "decision"))
        if not (0 < len(name) <= _MAX_NAME and 0 < len(reason) <= _MAX_REASON):
            fault = "Nothing was decided. Give your name and a reason."
        elif decision not in ("approve", "decline"):
            raise web.HTTPBadRequest(text="A decision is to approve or to decline.")
        elif decision == "approve" and form.get("seen") != job["seen"]:
            fault = "Nothing was decided, since the review has changed. Read it again."
        if fault:
            page, values = self._job(request)
            return self._rendered(page, values | {"fault": fault, "form": form}, 400)
        self._history.decide(job["hash"], decision == "approve", name, reason)
        raise web.HTTPSeeOther(f"{self.root}/jobs/{job['id']}")

    def _data(self, request: web.Request) -> tuple[str, dict[str, Any]]:
        found = []
        for name, data_set in self._settings.data.items():
            _, passed, words = preflight.checked(self._settings, name)
            sources = {column: source_of(data_set, column) for column in data_set.columns or ()}
            spent = data_set.budget and balance(self._history, name, data_set.budget)
            found.append(
                {
                    "name": name,
                    "set": data_set,
                    "passed": passed,
                    "words": words,
                    "sources": sources,
                    "spent": spent,
                }
            )
        return "data", {"data_sets": found}

    def _record(self, request: web.Request) -> tuple[str, dict[str, Any]]:
        entries = self._searched(request)
        values = {
            "entries": entries[::-1][:_SHOWN],
            "count": len(entries),
            "search": request.query.get("search", ""),
        }
        return "record", values | {"faults": self._history.record.faults()}

    async def _csv(self, request: web.Request) -> web.Response:
        body = await asyncio.to_thread(lambda: in_csv(self._searched(request)))
        kind = {
            "Content-Type": "text/csv; charset=utf-8",
            "Content-Disposition": "attachment; filename=record.csv",
        }
        return web.Response(body=body, headers=_HEADERS | kind)

    def _searched(self, request: web.Request) -> list[Entry]:
        return self._history.record.entries(request.query.get("search", ""))
