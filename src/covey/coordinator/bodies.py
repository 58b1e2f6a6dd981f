"""Reading requests and writing replies, in bounded memory."""

import asyncio
import os
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from covey import wire
from covey.federation import records
from covey.federation.messages import MAX_REQUEST, SILENCE
from covey.federation.records import R, Record

_BLOCK = 2**17


class Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def length_of(request: web.Request, limit: int) -> int:
    """The size of the body, refused before any of it is read."""
    if request.content_length is None or "Content-Encoding" in request.headers:
        raise Refusal(411, "a request needs a Content-Length, and no Content-Encoding")
    if request.content_length > limit:
        raise Refusal(413, f"this request may have at most {limit:,} bytes")
    return request.content_length


async def blocks_in(request: web.Request) -> AsyncIterator[bytes]:
    while True:
        try:
            async with asyncio.timeout(SILENCE):
                block = await request.content.readany()
        except OSError:  # of the network, which must not pass for one of the disk
            raise Refusal(408, "the rest of the request did not come") from None
        if not block:
            return
        yield block


async def body_of(request: web.Request, limit: int) -> bytes:
    length_of(request, limit)
    return b"".join([block async for block in blocks_in(request)])


async def record_in(request: web.Request, kind: type[R]) -> R:
    return records.read(await body_of(request, MAX_REQUEST), kind)


def number_in(request: web.Request, name: str) -> int:
    text = request.query.get(name, "0")
    if not (text.isascii() and text.isdigit() and len(text) < 19):
        raise Refusal(400, f"`{name}` must be a whole number")
    return int(text)


def reply(record: Record) -> web.Response:
    return web.Response(body=bytes(wire.dumps(record)))


async def send_file(request: web.Request, path: Path, missing: Refusal) -> web.StreamResponse:
    """The file from where `Range` says. Over TLS, aiohttp's own way is several times slower."""
    try:
        start, file = request.http_range.start or 0, path.open("rb")
    except ValueError:
        raise Refusal(416, "a range must have the form bytes=N-") from None
    except FileNotFoundError:
        raise missing from None
    with file:
        facts = os.fstat(file.fileno())
        version, size = f'"{facts.st_mtime_ns:x}-{facts.st_size:x}"', facts.st_size
        if request.headers.get("If-Match", version) != version:
            raise Refusal(412, "the file has changed")
        if request.http_range.stop is not None or not 0 <= start <= size:
            raise Refusal(416, "a range must have the form bytes=N-, within the file")
        response = web.StreamResponse(status=206 if start else 200, headers={"ETag": version})
        if start:
            response.headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        response.content_length = size - file.seek(start)
        await response.prepare(request)
        while block := file.read(min(_BLOCK, size - file.tell())):
            try:
                async with asyncio.timeout(SILENCE):
                    await response.write(block)
            except OSError as error:
                if request.transport:
                    request.transport.abort()
                raise ConnectionError from error
            await asyncio.sleep(0)  # a fast reader must not keep the other sites waiting
    return response
