"""The gateway's event loop, on a thread of its own. It outlives each server, and so do its clients' connections."""

import asyncio
import logging
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

from aiohttp import web

from llmhelper.gateway.door import Backend, Door
from llmhelper.gateway.proxy import Proxy

_T = TypeVar("_T")
_LAST_ANSWERS_S = 2


class Listener:
    def __init__(self) -> None:
        # aiohttp quotes a malformed request in its log.
        logging.getLogger("aiohttp.server").disabled = True
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.door, self.proxy, self._runner = self._wait_for(self._build())
        self._site: web.TCPSite | None = None
        self._address: tuple[str, int] | None = None

    def listen(self, address: tuple[str, int] | None) -> None:
        """With None, only the connections that are open are still served. Raises OSError if it cannot."""
        if address != self._address:
            self._wait_for(self._move_to(address))

    def hold(self) -> None:
        self._wait_for(self._set(None))

    def open(self, backend: Backend) -> None:
        self._wait_for(self._set(backend))

    def refuse(self, why: str) -> None:
        self._wait_for(self._set(None, why))

    def close(self) -> None:
        self._wait_for(self._runner.cleanup())
        self._wait_for(self.proxy.close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _wait_for(self, work: Coroutine[Any, Any, _T]) -> _T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _build(self) -> tuple[Door, Proxy, web.AppRunner]:
        door, app = Door(), web.Application()
        proxy = Proxy(door)
        app.router.add_route("*", "/{path:(?s:.*)}", proxy.handle)
        runner = web.AppRunner(
            app, access_log=None, handler_cancellation=True, auto_decompress=False, shutdown_timeout=_LAST_ANSWERS_S
        )
        await runner.setup()
        return door, proxy, runner

    async def _move_to(self, address: tuple[str, int] | None) -> None:
        if self._site:
            await self._site.stop()
        self._site = self._address = None
        if address:
            site = web.TCPSite(self._runner, *address, backlog=512)
            await site.start()
            self._site, self._address = site, address

    async def _set(self, backend: Backend | None, refusal: str | None = None) -> None:
        self.door.set(backend, refusal)
