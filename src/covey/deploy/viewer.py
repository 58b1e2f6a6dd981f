"""A local relay that shows a browser the coordinator's pages, which need a certificate."""

import asyncio
import secrets
import socket
from collections.abc import Callable

from aiohttp import web

from covey.errors import CoveyError
from covey.federation.link import Link, Refused
from covey.report import HEADERS

_MAX_PAGE = 2**24


async def relay(link: Link, port: int, on_ready: Callable[[str], None]) -> None:
    """Serve the coordinator's pages on loopback, under a secret path, until cancelled.

    `on_ready` is given their address.
    """
    secret = secrets.token_urlsafe(24)

    async def page(request: web.Request) -> web.Response:
        given, job = request.match_info["secret"], request.match_info.get("job")
        if not secrets.compare_digest(given.encode(errors="replace"), secret.encode()):
            raise web.HTTPNotFound
        try:
            async with link.request("GET", f"/view/{job}" if job else "/view") as response:
                if (response.content_length or 2**63) > _MAX_PAGE:
                    raise CoveyError("the coordinator's page is too large")
                return web.Response(body=await response.read(), headers=HEADERS)
        except Refused as refusal:
            return web.Response(status=refusal.status, text=str(refusal))
        except CoveyError as error:
            return web.Response(status=502, text=str(error), headers={"Refresh": "5"})

    app = web.Application()
    app.add_routes(web.get("/{secret}/view" + end, page) for end in ("", "/{job:[0-9a-f]{16}}"))
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise CoveyError(f"cannot listen on port {port}: {error.strerror}") from None
    try:
        await web.SockSite(runner, listener).start()
        on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/{secret}/view")
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()
