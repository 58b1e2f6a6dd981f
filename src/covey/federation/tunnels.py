"""Passing a proxy that ends TLS: the federation's own TLS goes inside a WebSocket (RFC 6455).

The proxy carries bytes that it can neither read nor change, and both ends still show and check
their certificates.
"""

import asyncio
import contextlib
import socket
import ssl
import weakref
from collections.abc import Callable
from typing import Any

import aiohttp
from aiohttp import web
from cryptography import x509
from yarl import URL

from covey.federation.messages import PREFIX

ROUTE = f"{PREFIX}/tunnel"
HANDSHAKE = 20  # seconds
MAX_FRAME = 2**18  # bytes

WebSocket = aiohttp.ClientWebSocketResponse | web.WebSocketResponse


class Revoked(aiohttp.ClientError):
    """The coordinator showed a certificate that has been revoked."""


class Unverified(aiohttp.ClientError):
    """The certificate inside a tunnel failed its check, with this `code` of OpenSSL's."""

    def __init__(self, code: int) -> None:
        self.code = code


class NoTunnel(aiohttp.ClientError):
    """What answers is trusted, but opens no tunnel. It gave this HTTP `status`."""

    def __init__(self, status: int) -> None:
        self.status = status


async def pump(outer: WebSocket, inner: socket.socket) -> None:
    """Copy bytes both ways until either side ends, and then close both."""
    reader, writer = await asyncio.open_connection(sock=inner, limit=MAX_FRAME)

    async def outward() -> None:
        while block := await reader.read(MAX_FRAME // 2):
            await outer.send_bytes(block)

    async def inward() -> None:
        async for message in outer:
            if message.type is not aiohttp.WSMsgType.BINARY:
                return
            writer.write(message.data)
            await writer.drain()

    both = [asyncio.create_task(each()) for each in (outward, inward)]
    try:
        await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in both:
            task.cancel()
        writer.close()
        await asyncio.gather(*both, return_exceptions=True)
        with contextlib.suppress(TimeoutError, ConnectionError):
            await asyncio.wait_for(outer.close(), 1)


class Connector(aiohttp.TCPConnector):
    """Connects directly, or by a tunnel if another party's TLS answers.

    That party must be one that `outer` trusts. `is_revoked` is given the serial number of the
    coordinator's certificate.
    """

    def __init__(
        self,
        tls: ssl.SSLContext,
        outer: Callable[[], ssl.SSLContext],
        is_revoked: Callable[[int], bool],
    ) -> None:
        super().__init__(ssl=tls, limit=0)
        self._tls, self._outer_tls, self._is_revoked = tls, outer, is_revoked
        self._outer: aiohttp.ClientSession | None = None
        self._pumps = set[asyncio.Task[None]]()
        self._transports = weakref.WeakSet[asyncio.Transport]()
        self.is_tunnelled = False

    async def close_tunnels(self) -> None:
        for transport in self._transports:  # whose polite end might outlast the event loop
            transport.abort()
        for task in self._pumps:
            task.cancel()
        await asyncio.gather(*self._pumps, return_exceptions=True)
        if self._outer:
            await self._outer.close()

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> Any:
        protocol = None
        if not self.is_tunnelled:
            try:
                protocol = await super()._create_connection(req, traces, timeout)
            except aiohttp.ClientSSLError as error:
                if not _is_foreign(error):
                    raise
        if protocol is None:
            try:
                protocol, self.is_tunnelled = await self._tunnel(req.url, req.proxy), True
            except BaseException:
                self.is_tunnelled = False
                raise
        assert protocol.transport
        shown = protocol.transport.get_extra_info("ssl_object").getpeercert(binary_form=True)
        if self._is_revoked(x509.load_der_x509_certificate(shown).serial_number):
            protocol.transport.abort()
            raise Revoked
        return protocol

    async def _tunnel(self, url: URL, proxy: URL | None) -> Any:
        self._outer = self._outer or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self._outer_tls(), limit=0),
            middlewares=[self._opening],
        )
        try:
            outer = await self._outer.ws_connect(
                url.with_path(ROUTE), proxy=proxy, max_msg_size=MAX_FRAME
            )
        except aiohttp.WSServerHandshakeError as error:
            raise NoTunnel(error.status) from None
        near, far = socket.socketpair()
        self._pumps.add(task := asyncio.create_task(pump(outer, far)))
        task.add_done_callback(self._pumps.discard)
        try:
            _, protocol = await asyncio.get_running_loop().create_connection(
                self._factory, sock=near, ssl=self._tls, server_hostname=url.raw_host
            )
        except ssl.SSLCertVerificationError as error:
            raise Unverified(error.verify_code) from None
        return protocol

    async def _opening(self, request: Any, send: Any) -> Any:
        """Follow no redirect, since a member connects to no other host than its coordinator."""
        response = await send(request)
        if transport := response.connection and response.connection.transport:
            self._transports.add(transport)
        if response.status != 101:
            if transport:
                transport.abort()
            response.close()
            raise NoTunnel(response.status)
        return response


def _is_foreign(error: aiohttp.ClientSSLError) -> bool:
    """Whether another authority signed what answers, or that lacks TLS 1.3."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return getattr(error.certificate_error, "verify_code", 0) in (2, 18, 19, 20, 21)
    return "PROTOCOL" in str(getattr(error.os_error, "reason", ""))
