"""Carry each request to the server and its answer back, unchanged and as it comes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from urllib.parse import unquote

import aiohttp
from aiohttp import web
from yarl import URL

from llmhelper.errors import LlmhelperError
from llmhelper.gateway.asking import key_in, takes_slot
from llmhelper.gateway.door import Backend, Door, TurnedAwayError
from llmhelper.gateway.pacing import Pacer
from llmhelper.gateway.seating import GoneError, Job
from llmhelper.gateway.steering import Passage, Steering
from llmhelper.units import MIB, format_size

BODY_LIMIT, _ALL_BODIES_LIMIT = 32 * MIB, 96 * MIB
# Requests that are parsed and wait for a slot. Later ones wait as bytes.
_STEERED_AT_ONCE = 16
_ATTEMPTS = 3
_HOP_BY_HOP = frozenset(
    ("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding")
) | {"upgrade", "expect"}
_ERROR_TYPES = {403: "permission_error", 502: "server_error", 503: "unavailable_error"}

Tap = Callable[[str, bytes], None]


class _UnreachedError(Exception):
    """The server has seen nothing of the request, so it can be sent again."""


class Proxy:
    """Make it on the event loop that will run it."""

    def __init__(self, door: Door) -> None:
        self._door = door
        self._workers = ThreadPoolExecutor(_STEERED_AT_ONCE)
        self._bytes_held = 0
        self.unsteered = 0
        """Requests that wait for a worker or a slot."""
        self.taps: list[Tap] = []
        """Each is shown the route and body of every request that the server accepts."""
        # The server gives each open connection a thread, so none is kept open.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
        )

    async def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        await self._session.close()

    async def handle(self, request: web.Request) -> web.StreamResponse:
        path = unquote(request.rel_url.raw_path)
        try:
            # Any client could otherwise read or replace any other's conversation.
            if "/slots/" in path and request.method not in ("GET", "HEAD", "OPTIONS"):
                raise TurnedAwayError(403, "Slots are llmhelper's to manage. Use `llmhelper slots`.")
            if path.endswith("/health") and self._door.backend is None:
                raise TurnedAwayError(503, "Loading model")
            async with self._body_of(request) as body:
                return await self._deliver(request, path, body)
        except TurnedAwayError as refusal:
            error = {
                "code": refusal.status,
                "message": refusal.message,
                "type": _ERROR_TYPES.get(refusal.status, "invalid_request_error"),
            }
            retry = {"Retry-After": "5"} if refusal.status == 503 else None
            return web.json_response({"error": error}, status=refusal.status, headers=retry)

    @contextlib.asynccontextmanager
    async def _body_of(self, request: web.Request) -> AsyncIterator[bytes]:
        chunks, size = [], 0
        try:
            async for chunk in request.content.iter_any():
                chunks.append(chunk)
                size, self._bytes_held = size + len(chunk), self._bytes_held + len(chunk)
                if max(size, request.content_length or 0) > BODY_LIMIT:
                    raise TurnedAwayError(413, f"The gateway takes bodies of up to {format_size(BODY_LIMIT)}.")
                if self._bytes_held > _ALL_BODIES_LIMIT:
                    raise TurnedAwayError(503, "The gateway holds too many large requests.")
            body = b"".join(chunks)
            chunks.clear()
            yield body
        finally:
            self._bytes_held -= size

    async def _deliver(self, request: web.Request, path: str, body: bytes) -> web.StreamResponse:
        arrived_at = asyncio.get_running_loop().time()
        for _ in range(_ATTEMPTS):
            backend = await self._door.enter(arrived_at)
            route = path.removeprefix(backend.api_prefix)
            try:
                if backend.origin is None:
                    self._show(route, body)
                    raise TurnedAwayError(400, "llmhelper is recording this request. No server runs to answer it.")
                passage = Passage(body)
                if backend.steering and request.method == "POST" and takes_slot(route):
                    passage = await self._steered(backend.steering, Job(arrived_at=arrived_at), route, body, request)
                return await self._relay(request, backend, passage, lambda: self._show(route, body))  # noqa: B023
            except (_UnreachedError, GoneError, LlmhelperError):
                pass
            finally:
                self._door.leave()
            if not await self._door.closes_on(backend):
                break
        raise TurnedAwayError(502, "llama-server cannot be reached. See `llmhelper status`.")

    def _show(self, route: str, body: bytes) -> None:
        for tap in list(self.taps):
            tap(route, body)

    async def _steered(self, steering: Steering, job: Job, route: str, body: bytes, request: web.Request) -> Passage:
        def give_up(done: Future[Passage]) -> None:
            if not (done.cancelled() or done.exception()):
                done.result().end(False)

        future = self._workers.submit(steering.admit, job, route, body, key_in(request.headers))
        self.unsteered += 1
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            steering.cancel(job)
            future.add_done_callback(give_up)
            raise
        finally:
            self.unsteered -= 1

    async def _relay(
        self, request: web.Request, backend: Backend, passage: Passage, on_accepted: Callable[[], None]
    ) -> web.StreamResponse:
        url = URL(f"{backend.origin}{request.rel_url.raw_path_qs}", encoded=True)
        headers = [(name, value) for name, value in _end_to_end(request.headers) if name.lower() != "content-length"]
        answered: bool | None = None
        response = web.StreamResponse()
        try:
            # If the client hangs up this is cancelled, which closes the connection, which stops the server's work.
            async with self._session.request(
                request.method, url, headers=headers, data=passage.body or None, allow_redirects=False
            ) as upstream:
                answered = None if upstream.ok else False
                if upstream.ok:
                    on_accepted()
                response.set_status(upstream.status, upstream.reason)
                response.headers.extend(_end_to_end(upstream.headers))
                await response.prepare(request)
                with contextlib.closing(Pacer(upstream.connection and upstream.connection.transport)) as pacer:
                    async for chunk in upstream.content.iter_any():
                        answered = upstream.ok
                        await response.write(chunk)
                        pacer.passed_on(chunk)
        except aiohttp.ClientConnectorError:
            answered = False
            raise _UnreachedError from None
        except (aiohttp.ClientError, ConnectionError):
            if not response.prepared:
                raise TurnedAwayError(502, "llama-server broke off its answer. See `llmhelper status`.") from None
            if request.transport:  # a clean end would pass half an answer for a whole one
                request.transport.close()
        finally:
            passage.end(answered)
        return response


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP]
