"""What the supervisor does to the cache of a server whose slots the gateway manages."""

import contextlib
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from llmhelper.cache import keeping
from llmhelper.cache.bodies import Body
from llmhelper.cache.conversion import Json
from llmhelper.cache.explaining import Explainer, Explanation
from llmhelper.cache.prompts import Prompt
from llmhelper.cache.warming import Warming
from llmhelper.errors import LlmhelperError
from llmhelper.gateway.conversations import SteeredConversations
from llmhelper.gateway.seating import GoneError
from llmhelper.gateway.steering import Steering
from llmhelper.gateway.warming import SteeredWarmer
from llmhelper.progress import Progress, silent
from llmhelper.supervisor.tending import Tending

_LOST = "Its snapshot has gone from the store. It is warmed again after the next client."
_LOOK_EVERY_S = 30

_log = logging.getLogger(__name__)


class SteeredTending(Tending):
    """`steering` is there from `bring_up` on, which is before the server is given any client."""

    def bring_up(self, progress: Progress) -> None:
        snapshots = self._conversations.snapshots()
        per_key = self._launch.profile.cache_sharing == "per_key"
        self.steering = self._steering = Steering(self._cache, snapshots, self._ledger, per_key)
        if self._unwritten:
            self._steering.catalog.take_over(self._unwritten)
            self._unwritten = None
        self._steered = SteeredWarmer(self._cache, self._steering, self._warmer)
        self._chats = SteeredConversations(self._cache, self._steering)
        self.warm(self._launch.bodies, progress)
        with self._steering_errors():
            self._steered.stock(progress)
        self._publish(self._warming)
        self._update(restored_conversations=len(self._steering.catalog.chats()))

    def warm(self, bodies: Sequence[Body], progress: Progress) -> None:
        with self._reporting(bodies), self._steering_errors():
            progress("Finding the prefixes")
            self._publish(self._steered.warm(self._warmer.find(bodies), progress))

    def save(self, name: str, progress: Progress) -> dict[str, Any]:
        status = self._launch.record.status
        with self._lock:
            return {"slots": list(map(asdict, self._chats.save(name, status.name, status.profile or "", progress)))}

    def restore(self, name: str, progress: Progress) -> dict[str, Any]:
        with self._lock:
            slots = self._conversations.saved_slots(name, self._steering.catalog.snapshots)
            return {"slots": list(map(asdict, self._chats.restore(slots)))}

    def explain(self, first: Json, second: Json) -> Explanation:
        def foresee(one: Prompt, other: Prompt, shared: int) -> tuple[int, str]:
            reusable = self._steering.foresee(one, other, shared)
            return reusable, f"The gateway's last cut before the parting is at {reusable:,}. After B it has one there."

        return Explainer(self._cache, foresee).explain(first, second, ())

    def save_for_next_start(self, progress: Progress) -> None:
        try:
            self._chats.set_all_aside(progress)
        except (LlmhelperError, OSError) as error:
            _log.info("the conversations were not saved: %s", error, exc_info=error)

    def after_server(self, progress: Progress) -> None:
        if self.steering:
            self.steering.seating.close()
            self.steering.catalog.close(progress)

    def _look(self) -> None:
        log, requests, now = self._cache.log, self._cache.client_requests(), time.monotonic()
        is_quiet = self._steering.seating.is_idle and now - log.last_activity >= self._launch.patience.idle_s
        self._notice_new_day(requests)
        has_had_clients = requests > self._requests_at_look
        if now - self._looked_at > _LOOK_EVERY_S or (has_had_clients and is_quiet):
            self._looked_at = now
            self._publish(keeping.lapsed(self._warming, _LOST) if self._steered.has_lost_some() else self._warming)
        if has_had_clients and is_quiet and not (log.asleep or self.is_ending):
            self._requests_at_look = requests
            self._rest()

    def _rest(self) -> None:
        self._steering.catalog.write_notes()
        if any(status.reason in (_LOST, keeping.NEW_DAY) for status in self._warming.statuses):
            self.warm(self._warming.found.bodies, silent)
        if self._launch.profile.may_sleep:  # sleep empties the slots
            self._chats.set_all_aside(silent)

    def _publish(self, warming: Warming) -> None:
        """With the learnt prefixes that are still there, and whatever has gone wrong with snapshots."""
        statuses = [each for each in warming.statuses if each.files] + self._steered.learnt()
        warnings = [*warming.found.warnings, *sorted(self._steering.catalog.snapshots.problems.copy())[:3]]
        if (current := replace(warming, statuses=statuses, warnings=warnings)) != self._warming:
            self._conclude(current)

    @contextlib.contextmanager
    def _steering_errors(self) -> Iterator[None]:
        try:
            yield
        except GoneError:
            raise LlmhelperError("The server has ended.", "See `llmhelper status`.") from None
