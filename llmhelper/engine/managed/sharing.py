"""One server's use of the shared store: at its start, on a command, while it hands its chats over, and at its end."""

import contextlib
import math
import time

from llmhelper.cache.protocol import Fetch, Fetched, Offer
from llmhelper.cache.request import Goal, Request
from llmhelper.digests import digest_of
from llmhelper.engine.managed.executor import Executor
from llmhelper.engine.managed.fetcher import Fetcher
from llmhelper.engine.managed.hardware_check import HardwareChecker
from llmhelper.engine.managed.survey import Survey
from llmhelper.engine.served import ServedCache
from llmhelper.errors import LlmhelperError
from llmhelper.progress import Progress, silent
from llmhelper.sharing.access import StoreAccess
from llmhelper.sharing.finding import Finding
from llmhelper.sharing.layout import Layout, NoteName
from llmhelper.sharing.link import Link
from llmhelper.sharing.place import Place
from llmhelper.sharing.uploader import Uploader
from llmhelper.snapshots.budget import WriteBudget
from llmhelper.snapshots.snapshot import PUBLIC, SHARED
from llmhelper.snapshots.tiers import Tiers
from llmhelper.snapshots.transfer import SlotTransfer
from llmhelper.status import SharedStoreStatus

# A start pulls this many prefixes for each slot, within this time. `cache pull` takes more, and has no limit of time.
_PULLED_FOR_A_SLOT, _PULLING_S, _MOST_PULLED = 2, 60, 256
_PULLED_SHARE_OF_DISK = 0.5
# A hand-over gives up on a store that is silent for this long, and holds a reply no longer than this.
_HANDOVER_PATIENCE_S, _LONGEST_HOLD_S = 5, 30
_LAST_PATIENCE_S = 15


class Sharing:
    def __init__(
        self, access: StoreAccess, cache: ServedCache, executor: Executor, tiers: Tiers, transfer: SlotTransfer
    ) -> None:
        test, self._setting, self._executor, self._plan = cache.setup.self_test, access.setting, executor, cache.plan
        assert test is not None
        self._index = index = executor.state.index
        place = Place(access.open(), Layout(_setup_of(cache)), test.arithmetic)
        budget = WriteBudget(cache.setup.store.root, "uploaded")
        self._uploader = Uploader(place, tiers, access.setting, budget, lambda: index.snapshots if self._writes else ())
        checker = HardwareChecker(cache, executor, transfer, place)
        self._survey = Survey(place, checker, self._writes, self._uploader.check_again)
        self._fetcher = executor.fetcher = Fetcher(place, self._survey, index, tiers, transfer, cache.plan.context)
        self._fetcher.on_fetched = self._uploader.note_fetched
        self._hands_over_until = 0.0

    @property
    def _writes(self) -> bool:
        return self._setting.upload != "none"

    @property
    def shares_chats(self) -> bool:
        return self._setting.upload == "all" and not self._executor.is_closed

    @property
    def is_handing_over(self) -> bool:
        return self.shares_chats and time.monotonic() < self._hands_over_until

    @property
    def is_uploading(self) -> bool:
        return self._uploader.is_running

    def start(self, progress: Progress) -> None:
        progress("Asking the shared store")
        self._survey.run(progress)
        self._survey.start()
        self._uploader.start()

    def pull_for_start(self, progress: Progress) -> None:
        self._pull(_PULLED_FOR_A_SLOT * self._plan.slots, _PULLING_S, progress)

    def pull(self, progress: Progress) -> None:
        """Raises StoreError."""
        self._survey.run(progress)
        self._pull(_MOST_PULLED, math.inf, progress)
        if self._survey.problem:
            raise self._survey.problem

    def push(self, progress: Progress) -> None:
        """Raises LlmhelperError."""
        if not self._writes:
            raise LlmhelperError("This server only reads the shared store.", "Change `upload` in its `shared_store`.")
        self._survey.run(progress)
        if self._survey.problem:
            raise self._survey.problem
        if self.shares_chats:
            progress("Saving conversations")
            self._executor.run(Request(Goal.SAVE_ALL))
        self._uploader.push(progress)

    def save_quiet_chats(self) -> None:
        """A chat that lies in a slot would otherwise reach the store only when it leaves it."""
        if self.shares_chats:
            self._executor.run(Request(Goal.SAVE_ALL, spares_answers=True))

    def hand_over(self, for_s: float, limit_s: float, progress: Progress = silent) -> bool:
        """Upload the chats, and for a while each one again before its reply ends. Returns whether all went up."""
        self._hands_over_until = time.monotonic() + for_s
        return self._upload_chats(limit_s, 0, progress)

    def hand_over_turn(self, request: Request) -> None:
        """Once the server is done with a request: block until the next turn would find it at any machine."""
        deadline = time.monotonic() + _HANDOVER_PATIENCE_S
        while request.slots and time.monotonic() < deadline:
            time.sleep(0.002)
        self._upload_chats(_LONGEST_HOLD_S, request.arrived_at)

    def close(self) -> None:
        """Call it when the server has ended."""
        self._fetcher.is_closed = True
        self._survey.close()

    def upload_the_rest(self) -> None:
        """Call it once the snapshots are on disk. It does not wait, since another server may be due to start."""
        self._uploader.finish()

    def wait_for_the_rest(self, limit_s: float, progress: Progress) -> bool:
        return not self._survey.problem and self._uploader.wait(_LAST_PATIENCE_S, limit_s, progress=progress)

    def status(self) -> SharedStoreStatus:
        fetcher, uploader, problem = self._fetcher, self._uploader, self._survey.problem or self._uploader.problem
        return SharedStoreStatus(
            self._setting.location,
            self._setting.upload,
            problem=problem.message if problem else None,
            uploaded_snapshots=uploader.uploaded,
            uploaded_bytes=uploader.uploaded_bytes,
            waiting_snapshots=len(uploader.pending()),
            fetched_snapshots=fetcher.fetched,
            fetched_bytes=fetcher.fetched_bytes,
            fetched_tokens=fetcher.fetched_tokens,
            fetch_bytes_per_second=self._executor.state.costs.link.measured_speed,
            other_hardware=list(self._survey.checks.copy().values()),
        )

    def _upload_chats(self, limit_s: float, since: float, progress: Progress = silent) -> bool:
        with contextlib.suppress(LlmhelperError):
            if self.shares_chats and not self._survey.problem:
                self._executor.run(Request(Goal.SAVE_ALL))
                return self._uploader.wait(_HANDOVER_PATIENCE_S, limit_s, since, progress)
        return False

    def _pull(self, count: int, limit_s: float, progress: Progress) -> None:
        """The most valuable prefixes that this server's callers may use."""
        if self._survey.problem:
            return
        deadline, room = time.monotonic() + limit_s, _PULLED_SHARE_OF_DISK * self._index.limits.disk
        with self._fetcher.link() as link:
            for name, hits in self._fetcher.finder.prefixes(link, time.time())[:_MOST_PULLED]:
                if not count or self._survey.problem or time.monotonic() > deadline:
                    return
                if not (finding := self._usable(link, name)):
                    continue
                count, offer = count - 1, self._fetcher.offer_of(finding)
                if offer and not self._index.find(finding.note.tokens, finding.note.tenant):
                    if (room := room - offer.size) < 0:
                        return
                    self._fetch(offer, hits, min(deadline - time.monotonic(), limit_s), progress)

    def _usable(self, link: Link, name: NoteName) -> Finding | None:
        note = self._fetcher.finder.note_of(link, name)
        is_ours = note and (note.tenant == PUBLIC or (note.tenant == SHARED) != self._executor.state.settings.per_key)
        return Finding(name, note, note.length) if note and is_ours else None

    def _fetch(self, offer: Offer, hits: int, limit_s: float, progress: Progress) -> None:
        def report(count: int) -> None:
            progress(f"Fetching a prefix of {offer.hit:,} tokens", round(min(1, count / offer.size), 2))

        fetched: Fetched = self._fetcher.fetch(Fetch(offer, limit_s), self._executor.now(), report)
        if fetched.snapshot:
            fetched.snapshot.hits, fetched.snapshot.kind = hits, "prefix"
            self._uploader.note_fetched(fetched.snapshot)
        self._executor.post(fetched)
        # Each file lies whole in the exchange folder until it has been split.
        while self._executor.with_index(lambda index: index.backlog) and not self._executor.is_closed:
            time.sleep(0.01)


def _setup_of(cache: ServedCache) -> str:
    """What two servers must have in common for one to use the other's snapshots."""
    identity, test, plan = cache.setup.identity, cache.setup.self_test, cache.plan
    assert identity is not None and test is not None
    scales = [each.get("scale") for each in cache.api.get("/lora-adapters")]
    files = [test.joins, test.needs_window_cell, test.cuts_back, test.joins or [plan.slots, plan.context]]
    return digest_of([identity.shared_digest, scales, files])[:32]
