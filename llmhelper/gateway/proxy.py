"""A request's way through the gateway: admitted, screened, held if need be, given a slot, and relayed."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import urlsplit

from aiohttp import web

from llmhelper.engine.managed import adapters
from llmhelper.engine.managed.lease import Lease
from llmhelper.errors import LlmhelperError
from llmhelper.gateway import limits
from llmhelper.gateway.admission import Admission, Backend
from llmhelper.gateway.checks import Bodies, Keys, check_headers, invalid_key, key_in
from llmhelper.gateway.connections import connection_of
from llmhelper.gateway.limits import TurnedAwayError
from llmhelper.gateway.paths import RequestPath, read_path
from llmhelper.gateway.quarantine import Quarantine, fingerprint_of
from llmhelper.gateway.relay import Exchange, Relay, ResendError
from llmhelper.gateway.reply import Reply
from llmhelper.gateway.screening import BodySize, screen
from llmhelper.prompts.request import understand
from llmhelper.prompts.routes import takes_slot
from llmhelper.units import KIB, MIB

_KEYLESS_AT_ONCE = 16
_ATTEMPTS = 3
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
_HANDLED_IN_LINE = 256 * KIB
# Text beyond this many bytes for each token of the context is unlikely to fit. The server takes 35 times a text's
# size to find that out, so such requests go to it one at a time.
_LIKELY_BYTES_PER_TOKEN = 8

_T = TypeVar("_T")
Tap = Callable[[str, bytes], None]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rules:
    """What admission must know of the server, even while there is none."""

    keys: Keys
    context: int
    api_prefix: str = ""
    ping_s: float = -1
    """The server's --sse-ping-interval."""
    cors_origins: str = "*"

    def cors_headers(self, request: web.BaseRequest) -> dict[str, str]:
        """What lets a web page read the gateway's own answer, if the server would let it read the server's."""
        origin, allowed = request.headers.get("Origin", ""), self.cors_origins
        with contextlib.suppress(ValueError):
            is_local = allowed == "localhost" and urlsplit(origin).hostname in ("localhost", "127.0.0.1", "::1")
            if origin and origin.isascii() and (is_local or allowed in ("*", origin)):
                return {"Access-Control-Allow-Origin": origin}
        return {}


@dataclass
class _Arrival:
    request: web.BaseRequest
    path: RequestPath
    body: bytes
    reply: Reply
    screened: tuple[Rules, BodySize] | None = None


# For `warmup record`, which leaves the judging to the server behind it.
_OPEN_RULES = Rules(Keys(), context=MIB)


class Proxy:
    """Make it on the event loop that will run it."""

    def __init__(self, admission: Admission) -> None:
        self._admission, self._relay, self._bodies = admission, Relay(), Bodies()
        self.rules, self.quarantine = _OPEN_RULES, Quarantine()
        self._keyless, self._large_body = asyncio.Semaphore(_KEYLESS_AT_ONCE), asyncio.Lock()
        self._overlong = asyncio.Lock()
        self.taps: list[Tap] = []
        """Each is shown the route and body of every request that the server accepts."""

    async def close(self) -> None:
        await self._relay.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        has_key = self.rules.keys.admit(request)
        try:
            check_headers(request)
            path = read_path(request.rel_url.raw_path, request.rel_url.raw_query_string)
            response = await (self._serve(request, path) if has_key else self._serve_keyless(request, path))
        except TurnedAwayError as refusal:
            _log.debug("A request was refused with %d: %s", refusal.status, refusal.message, exc_info=True)
            response = _response_for(refusal, self.rules.cors_headers(request))
        except Exception:
            _log.exception("The gateway failed on a request.")
            raise
        if not (has_key and request.content.is_eof()):
            response.force_close()
        return response

    async def _serve_keyless(self, request: web.BaseRequest, path: RequestPath) -> web.StreamResponse:
        """Which routes are open depends on the build, so the server is asked. It is sent no body."""
        if request.method not in _READING_METHODS or (self._admission.backend is None and not _is_open(request, path)):
            raise invalid_key()
        try:
            async with asyncio.timeout(limits.KEYLESS_S), contextlib.nullcontext() if path.is_probe else self._keyless:
                return await self._pass_on_now(request, path)
        except TimeoutError:
            if request.transport:
                request.transport.abort()
            raise asyncio.CancelledError from None

    async def _pass_on_now(self, request: web.BaseRequest, path: RequestPath) -> web.StreamResponse:
        """Without holding it, and without making a switch wait for it."""
        backend = self._admission.backend
        with contextlib.suppress(ResendError):
            if backend and backend.origin:
                return await self._relay.carry(Exchange(request, path, Reply(request)), backend)
        if _is_open(request, path):
            raise TurnedAwayError(503, "Loading model")
        raise invalid_key()

    async def _serve(self, request: web.BaseRequest, path: RequestPath) -> web.StreamResponse:
        if _is_open(request, path):
            with connection_of(request).in_use():
                return await self._pass_on_now(request, path)
        # Any client could otherwise read or replace any other's conversation.
        if "/slots/" in path.path and request.method not in _READING_METHODS:
            raise TurnedAwayError(403, "Slots are llmhelper's to manage. Use `llmhelper slots`.")
        async with self._bodies.of(request) as body:
            rules, route = self.rules, path.route(self.rules.api_prefix) or ""
            arrival = _Arrival(request, path, body, Reply(request, route))
            # A refusal waits until the request's server is known, which may be another than these rules'.
            with contextlib.suppress(TurnedAwayError):
                arrival.screened = rules, await self._screened(arrival, route)
                arrival.reply.keep_alive(arrival.screened[1].options, rules.ping_s, rules.cors_headers(request))
            try:
                return await self._serve_when_ready(arrival)
            except TurnedAwayError as refusal:
                if not arrival.reply.is_open:
                    raise
                await arrival.reply.fail(refusal.status, refusal.as_json().encode())
                return arrival.reply.response
            finally:
                arrival.reply.stop_pinging()

    async def _serve_when_ready(self, arrival: _Arrival) -> web.StreamResponse:
        arrived_at = asyncio.get_running_loop().time()
        for _ in range(_ATTEMPTS):
            backend = await self._admission.enter(arrived_at)
            try:
                return await self._deliver(arrival, backend)
            except (ResendError, LlmhelperError):
                _log.debug("A request did not get through to the server.", exc_info=True)
            finally:
                self._admission.leave()
            if not await self._admission.closes_on(backend):
                break
        raise TurnedAwayError(502, "llama-server cannot be reached. See `llmhelper status`.")

    async def _deliver(self, arrival: _Arrival, backend: Backend) -> web.StreamResponse:
        request, path, body = arrival.request, arrival.path, arrival.body
        if not self.rules.keys.admit(request):  # they may have changed while it was held
            raise invalid_key()
        # The server reads its prefix as a regular expression, and would take other paths for it.
        if (route := path.route(backend.api_prefix)) is None:
            raise TurnedAwayError(404, "File Not Found")
        is_screened = arrival.screened and arrival.screened[0] is self.rules
        size = arrival.screened[1] if arrival.screened and is_screened else await self._screened(arrival, route)
        if backend.origin is None:
            self._show(route, body)
            raise TurnedAwayError(400, "llmhelper is recording this request. No server runs to answer it.")
        is_overlong = size.text_bytes > max(_HANDLED_IN_LINE, _LIKELY_BYTES_PER_TOKEN * self.rules.context)
        async with self._overlong if is_overlong else contextlib.nullcontext():
            self.quarantine.check(fingerprint := fingerprint_of(path.path, body))
            async with _adapters_may_change(backend, request, route):
                lease = await self._lease(arrival, backend, route, size, fingerprint)
                exchange = Exchange(request, path, arrival.reply, lease, lambda: self._show(route, body))
                return await self._relayed(exchange, backend, fingerprint if body else None)

    async def _lease(self, arrival: _Arrival, backend: Backend, route: str, size: BodySize, fingerprint: str) -> Lease:
        request, body = arrival.request, arrival.body
        if request.method != "POST" or not takes_slot(route):
            return Lease(body)
        if backend.manager is None:
            return await backend.queue.lease(body) if backend.queue else Lease(body)
        return await backend.manager.lease(
            await self._off_loop(body, lambda: understand(route, body, size.values, size.options)),
            key_in(request.headers),
            request.remote or "",
            arrival.reply.report_progress,
            lambda was_rendered: self.quarantine.note_suspect(fingerprint, was_running=was_rendered),
        )

    async def _screened(self, arrival: _Arrival, route: str) -> BodySize:
        body, context = arrival.body, self.rules.context
        is_form = arrival.request.headers.get("Content-Type", "").lower().startswith("multipart/form-data")
        return await self._off_loop(body, lambda: screen(route, body, context, is_form=is_form))

    async def _off_loop(self, body: bytes, work: Callable[[], _T]) -> _T:
        """Work on a large body runs on a thread, so that streams go on meanwhile."""
        if len(body) <= _HANDLED_IN_LINE:
            return work()
        async with self._large_body:
            return await asyncio.to_thread(work)

    async def _relayed(self, exchange: Exchange, backend: Backend, fingerprint: str | None) -> web.StreamResponse:
        def was_running() -> bool:
            return exchange.has_headers or exchange.lease.is_running()

        try:
            return await self._relay.carry(exchange, backend)
        except asyncio.CancelledError:
            if fingerprint and not was_running():
                self.quarantine.note_suspect(fingerprint, was_running=False)  # the server may go on parsing it
            raise
        finally:
            if fingerprint and exchange.server_broke_off:
                self.quarantine.note_suspect(fingerprint, was_running=was_running())

    def _show(self, route: str, body: bytes) -> None:
        for tap in list(self.taps):
            tap(route, body)


def _adapters_may_change(
    backend: Backend, request: web.BaseRequest, route: str
) -> contextlib.AbstractAsyncContextManager[None]:
    is_change = request.method == "POST" and route == adapters.ROUTE
    return backend.manager.adapters.changing() if backend.manager and is_change else contextlib.nullcontext()


def _is_open(request: web.BaseRequest, path: RequestPath) -> bool:
    return request.method == "OPTIONS" or (request.method in _READING_METHODS and path.may_be_open)


def _response_for(refusal: TurnedAwayError, headers: dict[str, str]) -> web.Response:
    retry = {"Retry-After": "5"} if refusal.status == 503 else {}
    return web.json_response(text=refusal.as_json(), status=refusal.status, headers=headers | retry)
