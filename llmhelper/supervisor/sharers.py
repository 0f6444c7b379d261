"""The supervisor's servers that use a shared store, and those that have ended with uploads still to make."""

import logging
import math
import time
from typing import TYPE_CHECKING

from llmhelper.progress import Progress

if TYPE_CHECKING:
    from llmhelper.engine.managed.sharing import Sharing

# A drain asks again well within this time, so one that was cut off leaves nothing behind.
_HANDOVER_S = 60
# With the drain, these fit a service's time to stop.
_ONE_ROUND_S, _LAST_UPLOADS_S = 30, 90

_log = logging.getLogger(__name__)


class Sharers:
    def __init__(self) -> None:
        self._all: list[Sharing] = []

    def add(self, sharing: "Sharing") -> None:
        for ended in [each for each in self._all if not each.is_uploading]:
            self._all.remove(ended)
        self._all.append(sharing)

    def hand_over(self) -> bool:
        """Returns whether every server's chats are in the shared store."""
        done = [each.hand_over(_HANDOVER_S, _ONE_ROUND_S) for each in self._running()]
        return bool(done) and all(done)

    def hand_over_for_stop(self, drain_s: float, progress: Progress) -> None:
        deadline = time.monotonic() + min(drain_s, _ONE_ROUND_S)
        for sharing in self._running():
            sharing.hand_over(math.inf, deadline - time.monotonic(), progress)

    def wait_for_uploads(self, progress: Progress) -> None:
        deadline = time.monotonic() + _LAST_UPLOADS_S
        done = [
            each.wait_for_the_rest(deadline - time.monotonic(), progress) for each in self._all if each.is_uploading
        ]
        if not all(done):
            _log.warning("Not every snapshot has reached the shared store. The next start uploads the rest.")

    def _running(self) -> "list[Sharing]":
        return [each for each in self._all if each.shares_chats]
