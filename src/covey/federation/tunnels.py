"""Passing a proxy that ends TLS: the federation's own TLS goes inside a WebSocket (RFC 6455).

The proxy carries bytes that it can neither read nor change, and both ends still show and check
their certificates.
"""

import asyncio
import contextlib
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


class Tunnel(asyncio.Transport):
    """A WebSocket as a stream of bytes, which a TLS connection can run on."""

    _start_tls_compatible = True  # asyncio's mark of a transport that feeds a BufferedProtocol

    def __init__(self, outer: WebSocket) -> None:
        super().__init__()
        self._outer, self._unsent, self._is_closing = outer, bytearray(), False
        self._has_work, self._may_read, self._is_full = asyncio.Event(), asyncio.Event(), False
        self._protocol: Any = None

    async def secure(self, protocol: asyncio.Protocol, tls: ssl.SSLContext, **side: Any) -> None:
        """Shake hands, and connect `protocol`. `run` must be running."""
        inner = await asyncio.get_running_loop().start_tls(
            self, _Handover(protocol), tls, ssl_handshake_timeout=HANDSHAKE, **side
        )
        if inner is None or self._is_closing:
            raise ConnectionResetError
        inner.get_protocol().hand_over(inner)  # type: ignore[attr-defined]

    async def run(self) -> None:
        """Carry bytes both ways until either side ends, and then close both."""
        both = [asyncio.create_task(each()) for each in (self._send, self._receive)]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._is_closing = True
            for task in both:
                task.cancel()
            if self._protocol:
                self._protocol.connection_lost(None)
            await asyncio.gather(*both, return_exceptions=True)
            with contextlib.suppress(TimeoutError, ConnectionError):
                await asyncio.wait_for(self._outer.close(), 1)

    async def _send(self) -> None:
        while not self._is_closing or self._unsent:
            await self._has_work.wait()
            self._has_work.clear()
            while self._unsent:
                block = bytes(memoryview(self._unsent)[: MAX_FRAME // 2])
                del self._unsent[: len(block)]
                await self._outer.send_bytes(block)
            if self._is_full:
                self._is_full = False
                self._protocol.resume_writing()

    async def _receive(self) -> None:
        async for message in self._outer:
            if message.type is not aiohttp.WSMsgType.BINARY:
                return
            left = memoryview(message.data)
            while left:
                await self._may_read.wait()
                size = min(len(room := self._protocol.get_buffer(len(left))), len(left))
                room[:size], left = left[:size], left[size:]
                self._protocol.buffer_updated(size)

    def write(self, data: Any) -> None:
        self._unsent += data
        self._has_work.set()
        if len(self._unsent) > MAX_FRAME and not self._is_full:
            self._is_full = True
            self._protocol.pause_writing()

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol

    def pause_reading(self) -> None:
        self._may_read.clear()

    def resume_reading(self) -> None:
        self._may_read.set()

    def is_closing(self) -> bool:
        return self._is_closing

    def close(self) -> None:
        self._is_closing = True
        self._has_work.set()

    def abort(self) -> None:
        self._unsent.clear()
        self.close()

    def _force_close(self, error: Exception | None) -> None:  # which asyncio's TLS calls
        self.abort()


class _Handover(asyncio.Protocol):
    """Keeps what arrives with the handshake's end, before its protocol has a transport."""

    def __init__(self, protocol: asyncio.Protocol) -> None:
        self._protocol, self._early = protocol, list[bytes]()

    def data_received(self, data: bytes) -> None:
        self._early.append(data)

    def hand_over(self, transport: asyncio.Transport) -> None:
        transport.set_protocol(self._protocol)
        self._protocol.connection_made(transport)
        for data in self._early:
            self._protocol.data_received(data)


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
        tunnel, protocol = Tunnel(outer), self._factory()
        self._pumps.add(task := asyncio.create_task(tunnel.run()))
        task.add_done_callback(self._pumps.discard)
        try:
            await tunnel.secure(protocol, self._tls, server_hostname=url.raw_host)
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
