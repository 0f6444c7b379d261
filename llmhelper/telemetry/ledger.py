"""Total the clients' reuse: every request in the server's log, less llmhelper's own."""

import threading
from collections import deque
from dataclasses import replace

from llmhelper.server.usage import Usage
from llmhelper.status import Reuse

_REMEMBERED = 256


class Ledger:
    """A request's log lines and its reply arrive in either order, and are paired by their counts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counted: deque[Usage] = deque(maxlen=_REMEMBERED)
        self._own_not_yet_logged: deque[Usage] = deque(maxlen=_REMEMBERED)
        self.totals = Reuse()

    def logged(self, usage: Usage | None) -> None:
        with self._lock:
            if usage is None:
                totals = self.totals
                self.totals = replace(
                    totals, requests=totals.requests + 1, unknown_requests=totals.unknown_requests + 1
                )
            elif usage in self._own_not_yet_logged:
                self._own_not_yet_logged.remove(usage)
            else:
                self._counted.append(usage)
                self._add(usage, +1)

    def own(self, usage: Usage) -> None:
        with self._lock:
            if usage in self._counted:
                self._counted.remove(usage)
                self._add(usage, -1)
            else:
                self._own_not_yet_logged.append(usage)

    def _add(self, usage: Usage, sign: int) -> None:
        self.totals = replace(
            self.totals,
            requests=self.totals.requests + sign,
            reused_tokens=self.totals.reused_tokens + sign * usage.reused,
            read_tokens=self.totals.read_tokens + sign * usage.read,
        )
