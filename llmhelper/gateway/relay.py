"""Carry one request to the server and its answer back, unchanged and as it comes."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

from llmhelper.gateway import limits
from llmhelper.gateway.door import Backend
from llmhelper.gateway.limits import TurnedAwayError
from llmhelper.gateway.pacing import Pacer
from llmhelper.gateway.paths import RequestPath
from llmhelper.shortage import is_shortage, warn_of

_HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding")
) | {"upgrade", "expect"}


class ResendError(Exception):
    """The client has seen nothing of an answer, and the request has done no harm, so another server may have it."""


@dataclass
class Exchange:
    """One request on its way through, and how far it got."""

    request: web.BaseRequest
    path: RequestPath
    body: bytes = b""
    on_accepted: Callable[[], None] = lambda: None
    has_reply: bool = False
    """The server's headers have come."""
    answered: bool | None = None
    """True once the server has begun to answer, and False if it refused or was not reached."""
    server_broke_off: bool = False


class Relay:
    """Make it on the event loop that will run it."""

    def __init__(self) -> None:
        # The server gives each open connection a thread, so none is kept open.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def close(self) -> None:
        await self._session.close()

    async def carry(self, exchange: Exchange, backend: Backend) -> web.StreamResponse:
        """If the client hangs up this is cancelled, which closes the connection, which stops the server's work."""
        request, response = exchange.request, web.StreamResponse()
        url = URL(f"{backend.origin}{exchange.path.for_server}", encoded=True)
        headers = [(name, value) for name, value in _end_to_end(request.headers) if name.lower() != "content-length"]
        try:
            async with self._session.request(
                request.method, url, headers=headers, data=exchange.body or None, allow_redirects=False
            ) as upstream:
                await _pass_on(exchange, backend, upstream, response)
            return response
        except aiohttp.ClientConnectorError as error:
            exchange.answered = False
            if is_shortage(error):
                warn_of(error, "A request was refused")
                raise TurnedAwayError(503, "The gateway has too many open files.") from None
            raise ResendError from None
        except ResendError:
            if not response.prepared:
                raise
        except (aiohttp.ClientError, ConnectionError):
            exchange.server_broke_off = True
            if not response.prepared and backend.weights and backend.weights.may_have_crashed_it():
                raise ResendError from None
            if not response.prepared:
                raise TurnedAwayError(502, "llama-server broke off its answer. See `llmhelper status`.") from None
        if request.transport:  # a clean end would pass half an answer for a whole one
            request.transport.close()
        return response


async def _pass_on(
    exchange: Exchange, backend: Backend, upstream: aiohttp.ClientResponse, response: web.StreamResponse
) -> None:
    exchange.has_reply, exchange.answered = True, None if upstream.ok else False
    if exchange.body and await backend.has_torn_weights():
        raise ResendError
    if upstream.ok:
        exchange.on_accepted()
    response.set_status(upstream.status, upstream.reason)
    response.headers.extend(_end_to_end(upstream.headers))
    await _send(exchange.request, response, b"")
    with contextlib.closing(Pacer(upstream.connection and upstream.connection.transport)) as pacer:
        async for chunk in upstream.content.iter_any():
            if exchange.body and "Content-Length" not in upstream.headers and await backend.has_torn_weights():
                raise ResendError
            exchange.answered = upstream.ok
            await _send(exchange.request, response, chunk)
            pacer.passed_on(chunk)


async def _send(request: web.BaseRequest, response: web.StreamResponse, chunk: bytes) -> None:
    """The first call sends the headers. A client that has stopped reading is treated as one that has hung up."""
    try:
        async with asyncio.timeout(limits.SEND_S):
            await (response.write(chunk) if response.prepared else response.prepare(request))
    except (TimeoutError, ConnectionError):
        if request.transport:
            request.transport.abort()
        raise asyncio.CancelledError from None


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]
