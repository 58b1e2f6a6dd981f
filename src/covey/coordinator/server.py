"""The coordinator's process: one HTTPS port, and the routes that are about itself."""

import asyncio
import asyncio.sslproto
import functools
import logging
import resource
import shutil
import ssl
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from pathlib import Path

from aiohttp import web
from yarl import URL

from covey.coordinator.dispatch import Dispatcher
from covey.coordinator.http import AccessControl, Endpoint, body_of, member_on, number_in, reply
from covey.coordinator.job_routes import PEOPLE, JobRoutes, ViewRoutes
from covey.coordinator.jobs import Jobs
from covey.coordinator.monitoring import Monitor
from covey.coordinator.site_routes import SiteRoutes
from covey.coordinator.store import Store
from covey.errors import CoveyError
from covey.federation import tunnels
from covey.federation.identity import MAX_PEM, Identity, Member, Role
from covey.federation.messages import AuditPage, Hello, JobState, Sites, Versions
from covey.ir import allocator
from covey.wire.files import explaining, sole_use

_MAX_REVOCATIONS = 2**24  # bytes
_GRACE = 30  # seconds that jobs have to stop. Their folders are safe from a crash at any moment.

log = logging.getLogger("covey")


async def serve(
    folder: Path,
    bind: str,
    port: int | None,
    rate: float,
    python: Mapping[str, Path],
    has_tunnels: bool,
    is_rehearsal: bool,
) -> None:
    """Run until cancelled. `port` defaults to the one that members dial.

    With `has_tunnels`, a connection needs no certificate to open a tunnel, inside which it does.
    With `is_rehearsal`, each run records that its sites were only processes of one user.
    """
    identity = Identity(folder, Role.COORDINATOR)
    _allow_many_connections()
    allocator.suit_transfers()
    with sole_use(folder), closing(Store(folder)) as store:
        shutil.rmtree(folder / "incoming", ignore_errors=True)
        with explaining(folder):
            (folder / "incoming").mkdir()
        server = _Server(identity, store, rate, python, is_rehearsal)
        await server.run(bind, port or URL(identity.member.address).port or 443, has_tunnels)


class _Server:
    def __init__(
        self,
        identity: Identity,
        store: Store,
        rate: float,
        python: Mapping[str, Path],
        is_rehearsal: bool,
    ) -> None:
        self._identity, self._store, self._monitor = identity, store, Monitor()
        self._access = AccessControl(identity, store, self._monitor, rate)
        self._dispatcher = dispatcher = Dispatcher(store.sites(), self._access.bars)
        self._jobs = jobs = Jobs(identity, dispatcher, store, self._monitor, python, is_rehearsal)
        watchers = [Role.MONITOR, Role.ADMIN]
        self.routes: list[Endpoint] = [
            ("GET", "/hello", set(Role) - {Role.COORDINATOR}, self._hello),
            ("GET", "/health", watchers, self._health),
            ("GET", "/metrics", watchers, self._metrics),
            ("GET", "/sites", PEOPLE, self._sites),
            ("GET", "/audit", [Role.ADMIN], self._audit),
            ("PUT", "/revoked", [Role.ADMIN], self._revoke),
            ("PUT", "/certificates", [Role.ADMIN], self._renew),
            *SiteRoutes(jobs, self._access).routes,
            *JobRoutes(jobs).routes,
            *ViewRoutes(jobs, self._access).routes,
        ]
        app = web.Application()
        app.add_routes(self._access.route(*route) for route in self.routes)
        app.router.add_get(tunnels.ROUTE, self._tunnel)
        self._inner = self._tls()
        self._http = web.AppRunner(
            app,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=0.1,
            auto_decompress=False,
            read_bufsize=2**16,
        )
        self._monitor.gauge("jobs_running", "Jobs that run or wait", lambda: len(jobs.running))
        self._monitor.gauge(
            "sites_connected",
            "Sites heard from lately",
            lambda: sum(map(dispatcher.is_connected, dispatcher.sites)),
        )
        self._monitor.gauge(
            "certificate_expiry_seconds",
            "When the coordinator's certificate expires, in Unix time",
            lambda: identity.member.expires.timestamp(),
        )

    async def run(self, bind: str, port: int, has_tunnels: bool) -> None:
        await self._http.setup()
        try:
            self._store.audit("coordinator", "started")
            for status in list(self._jobs.statuses.values()):
                if status.state is JobState.RUNNING:
                    self._jobs.start(status)
            tls = self._tls()
            tls.verify_mode = ssl.CERT_OPTIONAL if has_tunnels else ssl.CERT_REQUIRED
            try:
                await web.TCPSite(self._http, bind, port, ssl_context=tls, backlog=4096).start()
            except OSError as error:
                raise CoveyError(f"cannot listen on {bind}:{port}: {error.strerror}") from None
            log.info(
                "listening on %s:%s. Members dial %s", bind, port, self._identity.member.address
            )
            while not (fault := self._identity.member.out_of_date()):
                await asyncio.sleep(1)
            log.error("No member can connect, since %s Then start the coordinator again.", fault)
            await asyncio.Event().wait()
        finally:
            runners = list(self._jobs.running.values())
            for runner in runners:
                runner.halt.set()
            await self._http.cleanup()
            end = time.monotonic() + _GRACE
            for runner in runners:
                await asyncio.to_thread(runner.thread.join, end - time.monotonic())

    def _tls(self) -> ssl.SSLContext:
        tls = self._identity.tls()
        tls.sslobject_class = _Connection
        return tls

    async def _tunnel(self, request: web.Request) -> web.StreamResponse:
        """Serve a member's own TLS connection, which arrives inside a WebSocket."""
        if member_on(request.transport):
            return web.Response(status=400, text="a connection with a certificate needs no tunnel")
        await (
            outer := web.WebSocketResponse(max_msg_size=tunnels.MAX_FRAME, compress=False)
        ).prepare(request)
        tunnel = tunnels.Tunnel(outer)

        async def accept() -> None:
            assert self._http.server
            with suppress(OSError):
                await tunnel.secure(self._http.server(), self._inner, server_side=True)

        await asyncio.gather(accept(), tunnel.run())
        return outer

    async def _hello(self, request: web.Request, member: Member) -> web.Response:
        news = self._access.renewals.news(member, bool(self._access.revoked))
        return reply(Hello(time.time(), Versions.here(), news))

    async def _renew(self, request: web.Request, member: Member) -> web.Response:
        self._access.renewals.deliver(await body_of(request, MAX_PEM))
        self._store.audit(member.name, "delivered certificates")
        return web.Response(status=204)

    async def _health(self, request: web.Request, member: Member) -> web.Response:
        """Report healthy if the database answers and the disk has room."""
        self._store.audit_after(2**62)
        if shutil.disk_usage(self._identity.folder).free < 2**26:
            return web.Response(status=503, text="the disk is full\n")
        return web.Response(text="ok\n")

    async def _metrics(self, request: web.Request, member: Member) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=self._monitor.text(), headers={"Content-Type": kind})

    async def _sites(self, request: web.Request, member: Member) -> web.Response:
        return reply(Sites(self._dispatcher.known(self._access.revoked)))

    async def _audit(self, request: web.Request, member: Member) -> web.Response:
        return reply(AuditPage(self._store.audit_after(number_in(request, "after"))))

    async def _revoke(self, request: web.Request, member: Member) -> web.Response:
        before = self._access.revoked
        self._identity.revoke(await body_of(request, _MAX_REVOCATIONS))
        serials = self._access.revoked - before
        self._store.audit(member.name, "revoked", " ".join(f"{serial:x}" for serial in serials))
        for connection in self._http.server.connections if self._http.server else ():
            peer, is_this_one = member_on(connection.transport), connection is request.protocol
            if peer and peer.certificate.serial_number in serials and not is_this_one:
                connection.force_close()
        return web.Response(status=204)


class _Connection(ssl.SSLObject):
    """A TLS connection that logs a refused certificate, which asyncio would drop silently."""

    def do_handshake(self) -> None:
        try:
            super().do_handshake()
        except ssl.SSLCertVerificationError as error:
            _log_refusal(error.verify_message, time.strftime("%F %R", time.gmtime()))
            raise


@functools.lru_cache(16)  # which makes it once a minute for each reason
def _log_refusal(reason: str, minute: str) -> None:
    log.warning("refused a connection: %s. This machine's clock says %s UTC.", reason, minute)


def _allow_many_connections() -> None:
    asyncio.sslproto.SSLProtocol.max_size = 2**16  # bytes that each holds, in place of 256 KiB
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2**16 if hard == resource.RLIM_INFINITY else min(hard, 2**16)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
