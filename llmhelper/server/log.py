"""Find each request's usage in the server's log. Until b11434, /metrics has no count of reused tokens."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from llmhelper.server.usage import Usage

_SLOT = re.compile(r"\bslot +\S+: id +(\d+) \| task -?\d+ \|")
_LAUNCH = re.compile(r"\| processing task(?:, is_child = (\d))?")
_TIMING = re.compile(r"(?:^|\|) *(prompt )?eval time = +\S+ ms / +(\d+) tokens")
_STOP = re.compile(r"\| stop processing: n_tokens = (\d+), truncated = (\d)")


@dataclass
class _Request:
    is_child: bool
    read: int | None = None
    generated: int | None = None


class UsageParser:
    """Calls `on_request` as each request ends; with None if the log does not tell, as after an abort."""

    def __init__(self, on_request: Callable[[Usage | None], None]) -> None:
        self._on_request = on_request
        self._running: dict[str, _Request] = {}
        self._slot = ""

    def feed(self, line: str) -> None:
        # b9222's timing lines name no slot: they continue the line before.
        if slot := _SLOT.search(line):
            self._slot = slot[1]
        if launch := _LAUNCH.search(line):
            self._running[self._slot] = _Request(is_child=launch[1] == "1")
        elif self._slot not in self._running:
            return
        elif timing := _TIMING.search(line):
            setattr(self._running[self._slot], "read" if timing[1] else "generated", int(timing[2]))
        elif stop := _STOP.search(line):
            self._finish(self._running.pop(self._slot), held=int(stop[1]), truncated=stop[2] == "1")

    def _finish(self, request: _Request, held: int, truncated: bool) -> None:
        if request.is_child:  # one of `n` answers to a prompt that was read once
            return
        if request.read is None or request.generated is None or truncated:
            self._on_request(None)
            return
        # The last token generated is never put in the slot.
        reused = held - (request.generated - 1) - request.read
        self._on_request(Usage(reused, request.read) if reused >= 0 else None)
