"""All that the supervisor does to one server's cache, one thing at a time."""

import contextlib
import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from datetime import date
from typing import TYPE_CHECKING, Any

from llmhelper.cache import keeping
from llmhelper.cache.bodies import Body
from llmhelper.cache.conversations import Conversations
from llmhelper.cache.conversion import Json
from llmhelper.cache.explaining import Explainer, Explanation
from llmhelper.cache.holdings import LIVE_FOR_S
from llmhelper.cache.saves import Outcome
from llmhelper.cache.served import NoSnapshotsError, ServedCache
from llmhelper.cache.warming import Found, Warmer, Warming, failed_warming
from llmhelper.errors import LlmhelperError
from llmhelper.progress import Progress, silent
from llmhelper.supervisor.launch import Launch
from llmhelper.supervisor.patience import SERVER_GRACE_S
from llmhelper.telemetry.ledger import Ledger

if TYPE_CHECKING:
    from llmhelper.gateway.catalog import Catalog
    from llmhelper.gateway.steering import Steering

_log = logging.getLogger(__name__)


class Tending:
    def __init__(
        self,
        launch: Launch,
        cache: ServedCache,
        ledger: Ledger,
        update: Callable[..., None],
        events: Counter[str],
    ) -> None:
        """`update` changes the server's status."""
        self._events, self._ledger = events, ledger
        self.steering: Steering | None = None
        self._unwritten: Catalog | None = None
        """An earlier server's, with any conversations that a full disk did not take."""
        self._launch, self._cache, self._update = launch, cache, update
        status = launch.record.status
        self._warmer, self._conversations = Warmer(cache), Conversations(cache, status.name, status.profile or "")
        self._keeper = keeping.Keeper(cache, self._warmer)
        self._warming = Warming(Found(), [], [])
        self._requests_at_look = self._requests_at_dawn = self._sleeps = 0
        self._day, self._looked_at = date.today(), time.monotonic()
        self._lock = threading.RLock()
        self.is_ending = self._has_restored_by_hand = False

    def inherit(self, earlier: "Tending") -> None:
        """Before the server starts: keep what the last one left in memory, or free it if it is of no use here."""
        left = earlier.steering.catalog if earlier.steering else earlier._unwritten
        mine, theirs = self._launch.cache.identity, earlier._launch.cache.identity
        if left and self._launch.cache.plan.steered and mine and theirs and mine.digest == theirs.digest:
            self._unwritten = left
        elif left:
            left.memory.clear()

    def bring_up(self, progress: Progress) -> None:
        """Warm the prefixes, around the conversations that the last stop saved."""
        with self._reporting(self._launch.bodies):
            progress("Finding the prefixes")
            found, returning = self._warmer.find(self._launch.bodies), None
            with contextlib.suppress(NoSnapshotsError):
                returning = self._conversations.returning(None, found.prefixes)
                returning.into_host_cache(progress)
            self._conclude(self._warmer.warm(found, progress))
            if returning:
                returning.into_slots(progress)
                self._note("restore", returning.outcomes)
                self._update(restored_conversations=sum(each.done for each in returning.outcomes))

    def warm(self, bodies: Sequence[Body], progress: Progress) -> None:
        with self._reporting(bodies):
            progress("Finding the prefixes")
            self._conclude(self._warmer.warm(self._warmer.find(bodies), progress))

    def save(self, name: str, progress: Progress) -> dict[str, Any]:
        with self._lock:
            return {"slots": list(map(asdict, self._conversations.save(name, progress)))}

    def restore(self, name: str, progress: Progress) -> dict[str, Any]:
        with self._lock:
            self._has_restored_by_hand = True
            returning = self._conversations.returning(name, self._warming.warm_prefixes)
            returning.into_host_cache(progress)
            returning.into_slots(progress)
            return {"slots": list(map(asdict, returning.outcomes))}

    def identity(self) -> dict[str, Any]:
        try:
            return {"identity": self._conversations.snapshots().identity}
        except NoSnapshotsError as error:
            return {"identity": None, "reason": error.message}

    def explain(self, first: Json, second: Json) -> Explanation:
        with self._lock:
            return Explainer(self._cache).explain(first, second, self._warming.warm_prefixes)

    def save_for_next_start(self, progress: Progress) -> None:
        """With no client since the start, the save that this start restored still stands."""
        if not self._lock.acquire(timeout=SERVER_GRACE_S):
            return
        try:
            if self._cache.client_requests() or self._has_restored_by_hand:
                self._note("save", self._conversations.save(None, progress))
        except NoSnapshotsError:
            pass
        except (LlmhelperError, OSError) as error:
            _log.info("the conversations were not saved: %s", error, exc_info=error)
        finally:
            self._lock.release()

    def after_server(self, progress: Progress) -> None:
        """Once the server has ended, however it did."""

    def keep_warm(self) -> None:
        """Call it every second or so. Only clients' traffic ever leads to a request."""
        if not self._lock.acquire(blocking=False):
            return
        try:
            self._look()
        except LlmhelperError as error:
            _log.info("could not warm again: %s", error.message, exc_info=error)
        finally:
            self._lock.release()

    def _look(self) -> None:
        if self._is_due():
            requests = self._requests_at_look = self._cache.client_requests()
            self._looked_at = time.monotonic()
            self._conclude(self._keeper.look(self._warming, silent, lambda: self._is_quiet(requests)))

    def _notice_new_day(self, requests: int) -> None:
        if self._day != date.today():
            self._day = date.today()
            if any(source.is_dated for prefix in self._warming.found.prefixes for source in prefix.sources):
                self._conclude(keeping.lapsed(self._warming, keeping.NEW_DAY))
                # Yesterday's clients will be back, and should not be the ones to find out.
                self._requests_at_look = min(self._requests_at_look, self._requests_at_dawn)
            self._requests_at_dawn = requests

    def _is_quiet(self, requests: int) -> bool:
        return not self.is_ending and requests == self._cache.client_requests() and not self._cache.api.is_busy()

    def _is_due(self) -> bool:
        log, requests, now = self._cache.log, self._cache.client_requests(), time.monotonic()
        if self._sleeps != log.sleeps:
            self._sleeps = log.sleeps
            self._conclude(keeping.lapsed(self._warming, keeping.ASLEEP))
        self._notice_new_day(requests)
        waits = any(each.reason == keeping.WAITING for each in self._warming.statuses)
        has_cause = requests > self._requests_at_look or (
            waits and self._looked_at < log.last_activity + LIVE_FOR_S < now
        )
        is_idle = not (log.is_busy or log.asleep) and now - log.last_activity >= self._launch.patience.idle_s
        return bool(self._warming.found.prefixes) and has_cause and is_idle and not self.is_ending

    @contextlib.contextmanager
    def _reporting(self, bodies: Sequence[Body]) -> Iterator[None]:
        with self._lock:
            try:
                self._sleeps, self._day = self._cache.log.sleeps, date.today()
                yield
            except LlmhelperError as error:
                self._conclude(failed_warming(bodies, error.message))
                raise

    def _conclude(self, warming: Warming) -> None:
        earlier, self._warming = self._warming.statuses, warming
        for prefix in (each for each in warming.statuses if each not in earlier):
            if prefix.reason not in keeping.LAPSES:
                self._events["warm" if prefix.warm else "not_warm"] += 1
            verdict = f"warm, {prefix.method}" if prefix.warm else "not warm"
            _log.info("%r is %s: %d of %d reused", prefix.name, verdict, prefix.reused_tokens, prefix.prompt_tokens)
        self._update(
            prefixes=warming.statuses,
            warm=bool(warming.statuses) and all(prefix.warm for prefix in warming.statuses),
            warnings=self._launch.record.status.warnings + warming.warnings,
        )

    def _note(self, verb: str, outcomes: list[Outcome]) -> None:
        for each in outcomes:
            _log.info("%s of a conversation of %d tokens: %s", verb, each.tokens, each.note)
