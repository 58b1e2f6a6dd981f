"""A member's way to the coordinator: mutual TLS, outbound only, through a proxy if one is set."""

import asyncio
import random
import ssl
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

import aiohttp
from yarl import URL

from covey import wire
from covey.errors import CoveyError
from covey.federation import records
from covey.federation.identity import Identity
from covey.federation.messages import PREFIX
from covey.federation.records import R, Record, printable
from covey.wire import Secret, files

T = TypeVar("T")

BLOCK = 2**20
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_MAX_REPLY = 2**24
_SILENCE = 120  # seconds without a byte, after which a connection counts as dead
_CERTIFICATE_FAULTS = {  # by OpenSSL's codes
    9: "is not valid yet. Check this machine's clock.",
    10: "has expired. Check this machine's clock, or have the federation's owner renew it.",
    **dict.fromkeys((62, 64), "is for another name. Dial one that was given to it with --host."),
}
_FOREIGN = "is not from this federation. Check the address, and that no proxy inspects TLS."


class Unreachable(CoveyError):
    """A fault that may pass, so that it is worth trying again."""


class Refused(CoveyError):
    """The coordinator said no. Asking again will not help."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Link:
    """Use it with `async with`. `address` defaults to the one in the member's certificate."""

    def __init__(
        self, identity: Identity, address: str | None = None, proxy: Secret[str] | None = None
    ) -> None:
        self._identity = identity
        self.address = _url(
            address or identity.member.address, "https", "the coordinator's address"
        )
        named = proxy.reveal() if proxy else urllib.request.getproxies().get("https")
        host = self.address.host or ""
        if proxy is None and (host in _LOOPBACK or urllib.request.proxy_bypass(host)):
            named = None
        self._proxy = Secret(_url(named, "http", "the proxy") if named else None)

    @property
    def route(self) -> str:
        proxy = self._proxy.reveal()
        return f"{self.address}" + (f" through the proxy {proxy.origin()}" if proxy else "")

    async def __aenter__(self) -> Self:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._identity.tls()),
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=_SILENCE),
            proxy=self._proxy.reveal(),
            auto_decompress=False,
            read_bufsize=BLOCK,
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def ask(self, method: str, path: str, kind: type[R], **options: Any) -> R:
        """The reply to a request. The options are aiohttp's, but `data` may be a record."""
        async with self.request(method, path, **options) as response:
            if (response.content_length or 2**63) > _MAX_REPLY:
                raise CoveyError(f"the coordinator's reply is over {_MAX_REPLY:,} bytes")
            return records.read(await response.read(), kind)

    async def tell(self, method: str, path: str, **options: Any) -> None:
        async with self.request(method, path, **options):
            pass

    async def fetch(
        self, path: str, target: Path, limit: int, tries: int | None = None, sync: bool = False
    ) -> None:
        """Download to a file. After a broken connection, it goes on from where it was."""
        version: dict[str, str] = {}
        with files.replacing(target, sync) as file:

            async def the_rest() -> None:
                headers = version | {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
                try:
                    async with self.request("GET", path, headers=headers) as response:
                        version["If-Match"] = response.headers.get("ETag", "*")
                        if file.tell() + (response.content_length or 0) > limit:
                            raise CoveyError(f"the download is over {limit:,} bytes")
                        async for block in response.content.iter_any():
                            if file.tell() + len(block) > limit:
                                raise CoveyError(f"the download is over {limit:,} bytes")
                            file.write(block)
                except Refused as refusal:
                    if refusal.status not in (412, 416):
                        raise
                    file.truncate(file.seek(0))
                    raise Unreachable("the file changed while it was fetched") from None

            await persistently(the_rest, tries)

    @asynccontextmanager
    async def request(
        self, method: str, path: str, data: Any = None, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        body = bytes(wire.dumps(data)) if isinstance(data, Record) else data
        url = self.address.with_path(PREFIX + path)
        try:
            async with self._session.request(
                method, url, data=body, allow_redirects=False, **options
            ) as response:
                if response.status >= 300:
                    said = (await response.content.read(4096)).decode(errors="replace")
                    reason = "\n  ".join(printable(s.strip(), 1000) for s in said.splitlines())
                    if response.status in (408, 429, 500, 502, 503, 504):
                        raise Unreachable(f"the coordinator cannot answer now: {reason}")
                    raise Refused(response.status, f"the coordinator refused: {reason}")
                yield response
        except (aiohttp.ClientError, TimeoutError, ConnectionError, ssl.SSLError) as error:
            raise self._explained(error) from None

    def _explained(self, error: Exception) -> CoveyError:
        if isinstance(error, aiohttp.ClientConnectorCertificateError):
            code = getattr(error.certificate_error, "verify_code", 0)
            fault = _CERTIFICATE_FAULTS.get(code, _FOREIGN)
            return Refused(495, f"the certificate of {self.route} {fault}")
        if fault := self._identity.member.out_of_date() or "":  # TLS says nothing of the cause
            return Refused(403, fault)
        if isinstance(error, aiohttp.ClientHttpProxyError):  # whose text has the proxy's password
            cause = f"the proxy answered {error.status} {printable(error.message)}"
        elif isinstance(error, aiohttp.ClientConnectorDNSError):
            cause = f"the name {error.host} is not found"
        elif isinstance(error, aiohttp.ClientSSLError):
            cause = "what answers there does not speak TLS 1.3"
        elif isinstance(error, aiohttp.ClientConnectorError):
            cause = f"nothing answers at {error.host}:{error.port}"
        else:
            cause = "it timed out" if isinstance(error, TimeoutError) else "the connection broke"
        return Unreachable(f"cannot reach {self.route}: {cause}")


def pauses() -> Iterator[float]:
    """Seconds to wait before each new try: growing to 30, with jitter."""
    pause = 0.2
    while True:
        yield pause * random.uniform(0.5, 1)
        pause = min(pause * 1.5, 30)


async def persistently(attempt: Callable[[], Awaitable[T]], tries: int | None = None) -> T:
    """`attempt` again and again, for as long as its faults may pass."""
    for number, pause in enumerate(pauses(), 1):
        try:
            return await attempt()
        except Unreachable:
            if number == tries:
                raise
        await asyncio.sleep(pause)
    raise AssertionError


async def blocks_of(path: Path, offset: int = 0) -> AsyncIterator[bytes]:
    with path.open("rb") as file:
        file.seek(offset)
        while block := file.read(BLOCK):
            yield block


def _url(text: str, scheme: str, what: str) -> URL:
    try:
        url = URL(text if "://" in text else f"{scheme}://{text}")
        if url.scheme in (scheme, "https") and url.host and url.path == "/":
            return url.with_path("")
    except ValueError:
        pass
    raise CoveyError(f"{what} must have the form {scheme}://host:port")
