"""A request's way through the gateway: admitted, screened, held if need be, given a slot, and relayed."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from aiohttp import web

from llmhelper.errors import LlmhelperError
from llmhelper.gateway import limits
from llmhelper.gateway.admission import Bodies, Keys, check_headers, invalid_key
from llmhelper.gateway.asking import key_in, takes_slot
from llmhelper.gateway.connections import connection_of
from llmhelper.gateway.door import Backend, Door
from llmhelper.gateway.limits import TurnedAwayError
from llmhelper.gateway.paths import RequestPath, read_path
from llmhelper.gateway.quarantine import Quarantine, fingerprint_of
from llmhelper.gateway.relay import Exchange, Relay, ResendError
from llmhelper.gateway.screening import BodySize, screen
from llmhelper.gateway.seating import GoneError, Job
from llmhelper.gateway.steering import Passage, Steering
from llmhelper.units import KIB, MIB

# Requests that are parsed and wait for a slot. Later ones wait as bytes.
_STEERED_AT_ONCE = 16
_KEYLESS_AT_ONCE = 16
_ATTEMPTS = 3
_READING_METHODS = ("GET", "HEAD", "OPTIONS")
# A larger body is screened on a thread, so that streams go on meanwhile.
_SCREENED_IN_LINE = 256 * KIB
# Text beyond this many bytes for each token of the context is unlikely to fit. The server takes 35 times a text's
# size to find that out, so such requests go to it one at a time.
_LIKELY_BYTES_PER_TOKEN = 8

Tap = Callable[[str, bytes], None]

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rules:
    """What admission must know of the server, even while there is none."""

    keys: Keys
    context: int


# For `warmup record`, which leaves the judging to the server behind it.
_OPEN_RULES = Rules(Keys(), context=MIB)


class Proxy:
    """Make it on the event loop that will run it."""

    def __init__(self, door: Door) -> None:
        self._door, self._relay, self._bodies = door, Relay(), Bodies()
        self.rules, self.quarantine = _OPEN_RULES, Quarantine()
        self._workers = ThreadPoolExecutor(_STEERED_AT_ONCE)
        self._keyless, self._screening = asyncio.Semaphore(_KEYLESS_AT_ONCE), asyncio.Lock()
        self._overlong = asyncio.Lock()
        self.unsteered = 0
        """Requests that wait for a worker or a slot."""
        self.taps: list[Tap] = []
        """Each is shown the route and body of every request that the server accepts."""

    async def close(self) -> None:
        self._workers.shutdown(wait=False, cancel_futures=True)
        await self._relay.close()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        has_key = self.rules.keys.admit(request)
        try:
            check_headers(request)
            path = read_path(request.rel_url.raw_path, request.rel_url.raw_query_string)
            response = await (self._serve(request, path) if has_key else self._serve_keyless(request, path))
        except TurnedAwayError as refusal:
            _log.debug("A request was refused with %d: %s", refusal.status, refusal.message, exc_info=True)
            response = _response_for(refusal, request)
        except Exception:
            _log.exception("The gateway failed on a request.")
            raise
        if not (has_key and request.content.is_eof()):
            response.force_close()
        return response

    async def _serve_keyless(self, request: web.BaseRequest, path: RequestPath) -> web.StreamResponse:
        """Which routes are open depends on the build, so the server is asked. It is sent no body."""
        if request.method not in _READING_METHODS or (self._door.backend is None and not _is_open(request, path)):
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
        backend = self._door.backend
        with contextlib.suppress(ResendError):
            if backend and backend.origin:
                return await self._relay.carry(Exchange(request, path), backend)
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
            arrived_at = asyncio.get_running_loop().time()
            for _ in range(_ATTEMPTS):
                backend = await self._door.enter(arrived_at)
                try:
                    return await self._deliver(request, path, body, backend, arrived_at)
                except (ResendError, GoneError, LlmhelperError):
                    _log.debug("A request did not get through to the server.", exc_info=True)
                finally:
                    self._door.leave()
                if not await self._door.closes_on(backend):
                    break
        raise TurnedAwayError(502, "llama-server cannot be reached. See `llmhelper status`.")

    async def _deliver(
        self, request: web.BaseRequest, path: RequestPath, body: bytes, backend: Backend, arrived_at: float
    ) -> web.StreamResponse:
        if not self.rules.keys.admit(request):  # they may have changed while it was held
            raise invalid_key()
        # The server reads its prefix as a regular expression, and would take other paths for it.
        if (route := path.route(backend.api_prefix)) is None:
            raise TurnedAwayError(404, "File Not Found")
        size = await self._screened(request, route, body)
        if backend.origin is None:
            self._show(route, body)
            raise TurnedAwayError(400, "llmhelper is recording this request. No server runs to answer it.")
        is_overlong = size.text_bytes > max(_SCREENED_IN_LINE, _LIKELY_BYTES_PER_TOKEN * self.rules.context)
        async with self._overlong if is_overlong else contextlib.nullcontext():
            self.quarantine.check(fingerprint := fingerprint_of(path.path, body))
            passage = Passage(body)
            if backend.steering and request.method == "POST" and takes_slot(route):
                job = Job(arrived_at=arrived_at, json_values=size.values)
                job.on_broken_off = lambda: self.quarantine.note_suspect(fingerprint, was_running=bool(job.trail))
                passage = await self._steered(backend.steering, job, route, body, key_in(request.headers))
            exchange = Exchange(request, path, passage.body, lambda: self._show(route, body))
            return await self._relayed(exchange, backend, passage, fingerprint if body else None)

    async def _screened(self, request: web.BaseRequest, route: str, body: bytes) -> BodySize:
        is_form = request.headers.get("Content-Type", "").lower().startswith("multipart/form-data")
        if len(body) <= _SCREENED_IN_LINE:
            return screen(route, body, self.rules.context, is_form=is_form)
        async with self._screening:
            return await asyncio.to_thread(screen, route, body, self.rules.context, is_form=is_form)

    async def _relayed(
        self, exchange: Exchange, backend: Backend, passage: Passage, fingerprint: str | None
    ) -> web.StreamResponse:
        try:
            return await self._relay.carry(exchange, backend)
        except asyncio.CancelledError:
            if fingerprint and not (exchange.has_reply or passage.is_running()):
                self.quarantine.note_suspect(fingerprint, was_running=False)  # the server may go on parsing it
            raise
        finally:
            if fingerprint and exchange.server_broke_off:
                self.quarantine.note_suspect(fingerprint, was_running=exchange.has_reply or passage.is_running())
            passage.end(exchange.answered)

    def _show(self, route: str, body: bytes) -> None:
        for tap in list(self.taps):
            tap(route, body)

    async def _steered(self, steering: Steering, job: Job, route: str, body: bytes, key: str) -> Passage:
        def give_up(done: Future[Passage]) -> None:
            if not (done.cancelled() or done.exception()):
                done.result().end(False)

        future = self._workers.submit(steering.admit, job, route, body, key)
        self.unsteered += 1
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            steering.cancel(job)
            future.add_done_callback(give_up)
            raise
        finally:
            self.unsteered -= 1


def _is_open(request: web.BaseRequest, path: RequestPath) -> bool:
    return request.method == "OPTIONS" or (request.method in _READING_METHODS and path.may_be_open)


def _response_for(refusal: TurnedAwayError, request: web.BaseRequest) -> web.Response:
    headers = {"Retry-After": "5"} if refusal.status == 503 else {}
    # Without this a web page could not read why it was refused.
    if (origin := request.headers.get("Origin", "")).isascii() and origin:
        headers["Access-Control-Allow-Origin"] = origin
    return web.json_response(text=refusal.as_json(), status=refusal.status, headers=headers)
