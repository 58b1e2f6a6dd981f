"""What every request passes first: its certificate, its role and its rate."""

import contextlib
import datetime as dt
import functools
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from typing import Any

from aiohttp import web
from cryptography import x509

from covey.coordinator.bodies import Refusal
from covey.coordinator.monitoring import Monitor
from covey.coordinator.store import Store, storage_fault
from covey.errors import CoveyError
from covey.federation.certificates import Member, Role, read_revoked
from covey.federation.identity import REVOKED, Identity
from covey.federation.messages import PREFIX, SiteRecord
from covey.wire import files

Handler = Callable[[web.Request, Member], Awaitable[web.StreamResponse]]
Endpoint = tuple[str, str, Collection[Role], Handler]

_AUDIT_EVERY = 60  # seconds between entries for one member's refusals of one kind

log = logging.getLogger("covey")


class Gate:
    """TLS has proved that the authority issued the certificate. `rate` is a member's, a second."""

    def __init__(self, identity: Identity, store: Store, monitor: Monitor, rate: float) -> None:
        self._identity, self._store, self._monitor, self._rate = identity, store, monitor, rate
        self._allowances: dict[int, tuple[float, float]] = {}
        self._audited: dict[tuple[str, int], float] = {}
        self.revoked: set[int] = set()
        if (path := identity.folder / REVOKED).exists():
            with files.explaining(path):
                self.revoked = read_revoked(path.read_bytes(), identity.authority)

    def revoke(self, pem: bytes) -> None:
        """Take a newer list. Nothing that is revoked ever comes back."""
        revoked = read_revoked(pem, self._identity.authority)
        if not revoked >= self.revoked:
            raise CoveyError("this list of revoked certificates is older than the one in force")
        with files.replacing(self._identity.folder / REVOKED) as file:
            file.write(pem)
        self.revoked = revoked

    def bars(self, site: SiteRecord) -> str | None:
        if int(site.serial, 16) in self.revoked:
            return "its certificate is revoked"
        if site.expires and time.time() > site.expires:
            day = dt.datetime.fromtimestamp(site.expires, dt.UTC)
            advice = "The federation's owner makes a new one with `covey federation renew`."
            return f"its certificate expired on {day:%F}. {advice}"
        return None

    def route(self, method: str, path: str, roles: Collection[Role], handler: Handler) -> Any:
        async def guarded(request: web.Request) -> web.StreamResponse:
            member = member_on(request.transport)
            if member is None:
                return web.Response(status=499)
            try:
                self._admit(member, roles)
                return await handler(request, member)
            except ConnectionError:  # the member went away, and nobody reads this
                return web.Response(status=499)
            except (Refusal, CoveyError, OSError) as error:
                status, text = error.status if isinstance(error, Refusal) else 400, str(error)
                if fault := storage_fault(error):
                    log.error("%s: %s", self._identity.folder, error)
                    status, text = 503, fault
                with contextlib.suppress(CoveyError):
                    self._record(member, status, f"{method} {path}: {error}")
                response = web.Response(status=status, text=text)
                if request.can_read_body:
                    response.force_close()
                return response

        return web.route(method, PREFIX + path, guarded)

    def _admit(self, member: Member, roles: Collection[Role]) -> None:
        now, burst, serial = time.monotonic(), 2 * self._rate, member.certificate.serial_number
        left, then = self._allowances.get(serial, (burst, now))
        left = min(burst, left + (now - then) * self._rate)
        self._allowances[serial] = max(left - 1, 0) if left >= 1 else left, now
        if left < 1:
            raise Refusal(429, f"a member may make {self._rate:g} requests a second")
        if serial in self.revoked:
            raise Refusal(403, f"the certificate of {member.name} is revoked")
        if fault := member.out_of_date():  # a connection can outlast it
            raise Refusal(403, fault)
        if member.role not in roles:
            raise Refusal(403, f"{member.name} has the role {member.role}, which may not do this")

    def _record(self, member: Member, status: int, detail: str) -> None:
        self._monitor.refusals.labels(status).inc()
        last, now = self._audited.get((member.name, status)), time.monotonic()
        if status != 410 and (last is None or now - last > _AUDIT_EVERY):
            self._audited[member.name, status] = now
            self._store.audit(member.name, f"was refused with {status}", detail[:1000])


def member_on(transport: Any) -> Member | None:
    tls = transport and transport.get_extra_info("ssl_object")
    return _member(tls.getpeercert(binary_form=True)) if tls else None


@functools.lru_cache(2**14)
def _member(certificate: bytes) -> Member:
    return Member(x509.load_der_x509_certificate(certificate))
