"""Tell the clients' requests from llmhelper's own, in one server's log."""

import contextlib
import threading
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from llmhelper.server.log import Finished, ServerLog
from llmhelper.server.own import OwnRequest, OwnUse
from llmhelper.status import Reuse
from llmhelper.telemetry.history import History
from llmhelper.traffic import Served

_REMEMBERED = 256
# Without the prompts, a miss is a request that read most of itself, and enough to be felt.
_LEAST_MISS = 256


class Ledger(OwnUse):
    """A request's log lines and its reply arrive in either order, and are paired by their counts.

    Lines that could be those of an own request in flight wait for its reply, so nothing is ever taken back.
    """

    def __init__(self, history: History, model: str) -> None:
        """`model` names whatever decides how fast tokens are read."""
        self._history, self._model = history, model
        self._lock = threading.Lock()
        self._in_flight: list[OwnRequest] = []
        self._not_yet_logged: deque[OwnRequest] = deque(maxlen=_REMEMBERED)
        self._undecided: list[tuple[Finished, list[OwnRequest]]] = []
        self.log = ServerLog(self._logged)
        self.totals = Reuse()

    def client_requests(self) -> int:
        with self._lock:
            return self.totals.requests + len(self._undecided)

    def read_speed(self) -> float | None:
        """In tokens a second."""
        return self._history.read_speed(self._model)

    @contextlib.contextmanager
    def sending(self, request: OwnRequest) -> Iterator[OwnRequest]:
        with self._lock:
            self._in_flight.append(request)
        try:
            yield request
        finally:
            with self._lock:
                self._in_flight.remove(request)
                self._settle(request)

    def slot_filled(self, slot: int, tokens: int) -> None:
        self.log.tokens_held[slot] = tokens

    def _logged(self, finished: Finished) -> None:
        self._history.note_read(self._model, finished)
        with self._lock:
            if own := next((each for each in self._not_yet_logged if _is(each, finished)), None):
                self._not_yet_logged.remove(own)
            elif suspects := [each for each in self._in_flight if _could_be(each, finished)]:
                self._undecided.append((finished, suspects))
            else:
                self._count(finished)

    def _settle(self, own: OwnRequest) -> None:
        found = next((each for each in self._undecided if own in each[1] and _is(own, each[0])), None)
        if found:
            self._undecided.remove(found)
        elif own.usage:
            self._not_yet_logged.append(own)
        undecided, self._undecided = self._undecided, []
        for finished, suspects in undecided:
            if any(each in self._in_flight for each in suspects):
                self._undecided.append((finished, suspects))
            else:
                self._count(finished)

    def _count(self, finished: Finished) -> None:
        served, totals = self._served(finished), self.totals
        reused = totals.reused_tokens + (served.reused_tokens or 0)
        self.totals = Reuse(
            requests=totals.requests + 1,
            reused_tokens=reused,
            read_tokens=totals.read_tokens + (served.read_tokens or 0),
            unknown_requests=totals.unknown_requests + (finished.usage is None),
            misses=totals.misses + served.miss,
            saved_seconds=self._seconds_to_read(reused),
        )
        self._history.add(served)

    def _served(self, finished: Finished) -> Served:
        served, usage = Served(self._history.now(), finished.slot), finished.usage
        if usage is None:
            return served
        return replace(
            served,
            reused_tokens=usage.reused,
            read_tokens=usage.read,
            first_token_seconds=finished.read_s,
            saved_seconds=self._seconds_to_read(usage.reused),
            miss=usage.read >= max(_LEAST_MISS, usage.reused),
        )

    def _seconds_to_read(self, tokens: int) -> float | None:
        speed = self.read_speed()
        return round(tokens / speed, 3) if speed else None


def _is(own: OwnRequest, finished: Finished) -> bool:
    return own.usage == finished.usage and own.slot in (None, finished.slot)


def _could_be(own: OwnRequest, finished: Finished) -> bool:
    usage = finished.usage
    is_like = usage is None or (finished.generated <= 1 and own.prompt_tokens in (None, usage.prompt))
    return is_like and own.slot in (None, finished.slot)
