"""The thread that puts a server's snapshots in the shared store, and goes on for a while after the server has ended."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable, Sequence

from llmhelper.profile.values import SharedStore
from llmhelper.progress import Progress, silent
from llmhelper.sharing.layout import SHORTEST
from llmhelper.sharing.link import Link
from llmhelper.sharing.objects import StoreError
from llmhelper.sharing.place import Place
from llmhelper.sharing.upload import OverBudgetError, Upload
from llmhelper.snapshots.budget import WriteBudget
from llmhelper.snapshots.parts import DamagedError
from llmhelper.snapshots.snapshot import PUBLIC, Snapshot, Tier
from llmhelper.snapshots.tiers import Tiers

# A slow link may take this long over one block.
_PATIENCE_S = 60
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2, 60
# Unless it is pushed, a snapshot goes up only while it has this much of its value: a chat for four hours.
_LEAST_FRESHNESS = 1 / 4
_URGENT_S, _DAY_S = 3600, 86400
_SPENT = "The day's uploads to the shared store are spent. Raise `daily_limit`, or run `llmhelper cache push`."

_log = logging.getLogger(__name__)


class Uploader:
    def __init__(
        self,
        place: Place,
        tiers: Tiers,
        setting: SharedStore,
        budget: WriteBudget,
        snapshots: Callable[[], Sequence[Snapshot]],
    ) -> None:
        self._place, self._tiers, self._setting, self._budget, self._snapshots = (
            place,
            tiers,
            setting,
            budget,
            snapshots,
        )
        self._done: dict[str, object] = {}
        """By a snapshot's key, its mark when it was last seen to."""
        self._woken = threading.Event()
        self._link: Link | None = None
        self._retry_at, self._pause_s, self._is_pushing, self._is_last_round = 0.0, _FIRST_PAUSE_S, False, False
        self.problem: StoreError | None = None
        self.uploaded = self.uploaded_bytes = 0
        self._thread = threading.Thread(target=self._run, daemon=True)

    def start(self) -> None:
        self._thread.start()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def pending(self) -> list[Snapshot]:
        """In the order in which they will go: new prefixes, and then the latest first."""
        now = time.time()
        wanted = (each for each in self._snapshots() if self._is_wanted(each, now) and not self._is_done(each))
        return sorted(wanted, key=lambda it: (it.is_of_a_chat or now - it.used_at > _URGENT_S, -it.used_at))

    def note_fetched(self, snapshot: Snapshot) -> None:
        self._done[snapshot.key] = _mark_of(snapshot)

    def check_again(self) -> None:
        """The store may have lost what it had."""
        self._done, self._retry_at = {}, 0
        self._woken.set()

    def push(self, progress: Progress) -> None:
        """Upload all that may be shared, whatever its age and the day's budget. Raises StoreError."""
        self._is_pushing, self.problem = True, None
        try:
            self.check_again()
            if not self.wait(_PATIENCE_S, progress=progress):
                raise self.problem or StoreError("does not answer")
        finally:
            self._is_pushing = False

    def wait(self, patience_s: float, limit_s: float = math.inf, since: float = 0, progress: Progress = silent) -> bool:
        """Until what is pending now, and was used since a moment, has gone up. False if the store fails or stalls."""
        wanted, began = {each for each in self.pending() if each.used_at >= since}, time.monotonic()
        while left := wanted.intersection(self.pending()):
            link, now = self._link, time.monotonic()
            if self.problem or not self.is_running or now - began > limit_s:
                return wanted.isdisjoint(self.pending())
            if link and now - link.moved_at > patience_s:
                return False
            sent = min(link.bytes if link else 0, max(each.size for each in left))
            done = 1 - (sum(each.size for each in left) - sent) / max(1, sum(each.size for each in wanted))
            progress("Uploading to the shared store", round(done, 2))
            self._woken.set()
            time.sleep(0.01)
        return True

    def finish(self) -> None:
        """Once its server's snapshots are on disk: upload those that are pending, and end."""
        last = [each for each in self.pending() if each.tier is not Tier.EXCHANGE]
        self._snapshots, self._retry_at, self.problem, self._is_last_round = lambda: last, 0, None, True
        self._woken.set()

    def _is_wanted(self, snapshot: Snapshot, now: float) -> bool:
        is_public = snapshot.tenant == PUBLIC
        if snapshot.length < SHORTEST or (self._setting.upload != "all" and not (is_public or snapshot.is_opening)):
            return False
        if (snapshot.kind == "guess" and not is_public) or (snapshot.is_of_a_chat and snapshot.successors):
            return False
        return self._is_pushing or snapshot.freshness(now) >= _LEAST_FRESHNESS

    def _is_done(self, snapshot: Snapshot) -> bool:
        return self._done.get(snapshot.key) == _mark_of(snapshot)

    def _run(self) -> None:
        while True:
            self._woken.clear()
            is_last_round, pending = self._is_last_round, self.pending()
            snapshot = next((each for each in pending if each.tier is not Tier.EXCHANGE), None)
            if snapshot and time.monotonic() >= self._retry_at:
                self._upload(snapshot)
            elif is_last_round:
                return
            else:
                keys = {each.key for each in self._snapshots()}
                self._done = {key: mark for key, mark in self._done.copy().items() if key in keys}
                self._woken.wait(0.5)

    def _upload(self, snapshot: Snapshot) -> None:
        mark, is_free = _mark_of(snapshot), self._is_pushing or snapshot.kind == "warm"
        self._link = link = Link(self._place.store, _PATIENCE_S)
        try:
            room = math.inf if is_free else self._setting.daily_limit - self._budget.used()
            with contextlib.suppress(DamagedError):
                self.uploaded += Upload(self._place, self._tiers, snapshot, link).run(room)
                self.problem, self._pause_s = None, _FIRST_PAUSE_S
        except StoreError as error:
            _log.warning("%s Snapshots stay on this machine meanwhile. %s", error.message, error.remedy)
            self.problem, self._retry_at = error, time.monotonic() + self._pause_s
            self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S)
            return
        except OverBudgetError:
            _log.warning(_SPENT)
        except Exception:
            _log.exception("A snapshot was not uploaded.")
        finally:
            link.close()
            self._link, self.uploaded_bytes = None, self.uploaded_bytes + link.bytes
            if link.bytes:
                self._budget.spend(link.bytes)
        self._done[snapshot.key] = mark


def _mark_of(snapshot: Snapshot) -> object:
    """A prefix is seen to again when the store should hear of its use."""
    if snapshot.is_of_a_chat:
        return True
    return snapshot.kind == "guess", snapshot.used_at // _DAY_S, snapshot.hits.bit_length()
