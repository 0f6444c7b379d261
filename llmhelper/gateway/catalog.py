"""The gateway's snapshots: which serves a prompt best, where each lies, and which goes when room is short."""

import contextlib
import hashlib
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from llmhelper.cache.served import ServedCache
from llmhelper.cache.slot_file import starts_with
from llmhelper.cache.snapshots import NotSavedError, Snapshots
from llmhelper.cache.store import GATEWAY_MARK
from llmhelper.gateway.allowance import Allowance
from llmhelper.gateway.costs import Costs
from llmhelper.gateway.entries import Entry, Kind, entry_from
from llmhelper.gateway.memory_shelf import MemoryShelf
from llmhelper.gateway.trail import Trail
from llmhelper.progress import Progress
from llmhelper.shortage import warn_of, warning_only
from llmhelper.units import MIB

# These bound the index.
_MOST_ENTRIES, _MOST_TOKENS = 512, 8 * MIB
# Guesses may use this share of the day's writes, so that a client whose prefix never repeats leaves some for others.
_GUESS_SHARE = 0.5
# A conversation that leaves memory is written to disk only if it was used this lately.
_WORTH_WRITING_S = 4 * 3600

_log = logging.getLogger(__name__)


class Catalog:
    def __init__(self, cache: ServedCache, snapshots: Snapshots, costs: Costs) -> None:
        self._cache, self.snapshots, self._costs, self._store = cache, snapshots, costs, cache.setup.store
        self.memory = MemoryShelf(cache.plan.memory.cache_ram_mib * MIB)
        self.allowance = Allowance(self._store.root, cache.setup.daily_writes)
        self._mark = f"{GATEWAY_MARK}{snapshots.identity[:16]}-"
        self._lock = threading.RLock()
        self._unwritten_hits: set[str] = set()
        # Replaced whole, so that looking something up never waits for a write.
        self.entries: tuple[Entry, ...] = ()
        with warning_only("The stored snapshots were not read"):
            mine = {key: size for key, size in self._store.sizes().items() if key.startswith(self._mark)}
            self.entries = tuple(filter(None, (self._read(key, size) for key, size in mine.items())))

    def reach(self, entry: Entry, trail: Trail) -> int:
        """The tokens of a prompt that it would spare. The last is always read."""
        if self._cache.needs_checkpoints:
            return len(entry.trail) if len(entry.trail) < len(trail) and trail.extends(entry.trail) else 0
        return min(entry.trail.common(trail), len(trail) - 1)

    def best(self, trail: Trail, tenant: str) -> tuple[Entry | None, int]:
        """That which spares the most time, and its reach."""
        useful = [(each, reach) for each in self._open_to(tenant) if (reach := self.reach(each, trail)) > 0]
        return max(useful, key=lambda pair: (self.seconds_spared(*pair), -pair[0].size), default=(None, 0))

    def seconds_spared(self, entry: Entry, tokens: int) -> float:
        return self._costs.read_s(tokens) - self._costs.transfer_s("restore", entry.size)

    def longest_common(self, trail: Trail, tenant: str) -> int:
        return max((each.trail.common(trail) for each in self._open_to(tenant)), default=0)

    def exactly(self, trail: Trail, tenant: str) -> Entry | None:
        return next((each for each in self._open_to(tenant) if each.trail == trail), None)

    def chats(self) -> list[Entry]:
        """The last snapshot of each conversation, the most recently used first."""
        own = [each for each in self.entries if each.is_one_chats]
        return sorted((each for each in own if not each.is_passed_by(own)), key=lambda each: -each.used_at)

    def can_keep(self, kind: Kind, tokens: int) -> bool:
        size = self._costs.size_of(tokens)
        return self._fits_on_disk(kind, size) or (kind != "guess" and size <= self.memory.limit)

    def is_there(self, entry: Entry) -> bool:
        """`slots prune`, or another server's need of room, may have removed its file."""
        return entry in self.entries and (entry.key in self.memory or self._store.file_of(entry.key) is not None)

    def save(self, slot: int, trail: Trail, tenant: str, kind: Kind, *, is_exact: bool = True) -> Entry | None:
        """Store a slot, if its file shows that it holds these tokens."""
        entry = self.new_entry(trail, tenant, kind)
        words = (len(trail), *trail.tokens) if is_exact else trail.tokens
        try:
            with self._costs.timing("save", slot, len(trail)):
                self.snapshots.save_with(
                    slot, lambda file: starts_with(file, words), lambda file: self.add(entry, file)
                )
        except NotSavedError as error:
            _log.warning("A snapshot was not saved: %s", error)
        return entry if entry in self.entries else None

    def restore(self, slot: int, entry: Entry) -> int:
        """Returns the number of tokens restored. If that is none, the entry is forgotten. Raises NotNowError."""
        with self._costs.timing("restore", slot, len(entry.trail)):
            restored = self.snapshots.restore_with(slot, entry.key, self._check_out)
        if not restored:
            self._drop(entry)
        return restored

    def note_use(self, entry: Entry) -> None:
        entry.hits, entry.used_at = entry.hits + 1, time.time()
        entry.kind = "prefix" if entry.kind == "guess" else entry.kind
        self._unwritten_hits.add(entry.key)

    def new_entry(self, trail: Trail, tenant: str, kind: Kind) -> Entry:
        digest = hashlib.sha256(f"{self.snapshots.identity}/{tenant}/".encode() + trail.packed).hexdigest()
        return Entry(self._mark + digest[:40], tenant, kind, trail)

    def add(self, entry: Entry, file: Path) -> None:
        """Conversations go to memory if they can, and the others to disk. It is left out if there is no room."""
        entry.size = file.stat().st_size
        with self._lock:
            for older in [each for each in self.entries if each.key == entry.key or _supersedes(entry, each)]:
                self._drop(older)
            places = [self._to_disk] if entry.kind == "guess" else [self._to_disk, self._to_memory]
            if any(place(entry, file) for place in (reversed(places) if entry.is_one_chats else places)):
                self.entries += (entry,)
            while len(self.entries) > _MOST_ENTRIES or sum(len(each.trail) for each in self.entries) > _MOST_TOKENS:
                self._drop(min(self.entries, key=lambda each: each.value))

    def with_file(self, entry: Entry, use: Callable[[Path], bool]) -> bool:
        with self.snapshots.transit() as file:
            return self._check_out(entry.key, file) and use(file)

    def write_notes(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            changed, self._unwritten_hits = self._unwritten_hits, set()
            for entry in self.entries:
                if entry.key in changed and entry.key not in self.memory:
                    self._store.write_note(entry.key, entry.note())

    def close(self, progress: Progress) -> None:
        """Move what is in memory to disk, the most valuable first. What a full disk does not take stays."""
        with self._lock:
            held = sorted((each for each in self.entries if each.key in self.memory), key=lambda each: -each.value)
            for number, entry in enumerate(held):
                progress("Writing conversations to disk", number / len(held))
                with warning_only("A conversation was not written to disk"):
                    self._move_to_disk(entry)
            self.memory.limit = 0
            self.write_notes()

    def take_over(self, closed: "Catalog") -> None:
        """Adopt what an earlier server's catalog still has in memory, as far as it fits."""
        with self._lock:
            known = {each.key for each in self.entries}
            for entry in sorted(closed.entries, key=lambda each: -each.value):
                is_wanted = entry.key.startswith(self._mark) and entry.key not in known
                if is_wanted and self.memory.take_from(closed.memory, entry.key):
                    self.entries += (entry,)
        closed.memory.clear()

    def _check_out(self, key: str, target: Path) -> bool:
        return self.memory.check_out(key, target) or self._store.check_out(key, target)

    def _open_to(self, tenant: str) -> list[Entry]:
        return [each for each in self.entries if each.is_open_to(tenant)]

    def _read(self, key: str, size: int) -> Entry | None:
        return entry_from(key, size, self._store.read_note(key))

    def _fits_on_disk(self, kind: Kind, size: int) -> bool:
        is_allowed = kind == "warm" or self.allowance.covers(size, _GUESS_SHARE if kind == "guess" else 1)
        return is_allowed and size <= self._store.limit

    def _to_memory(self, entry: Entry, file: Path) -> bool:
        if entry.size > self.memory.limit:
            return False
        held = sorted((each for each in self.entries if each.key in self.memory), key=lambda each: -each.value_per_byte)
        while held and self.memory.used + entry.size > self.memory.limit:
            leaving = held.pop()
            try:
                self._move_to_disk(leaving)
            except OSError as error:  # the memory is needed all the same
                warn_of(error, "A conversation was not written to disk")
                self._drop(leaving)
        return self.memory.check_in(entry.key, file)

    def _move_to_disk(self, entry: Entry) -> None:
        """It stays in memory if this raises OSError."""
        is_wanted = not entry.is_one_chats or time.time() - entry.used_at < _WORTH_WRITING_S
        is_wanted = is_wanted and self._fits_on_disk(entry.kind, entry.size)
        is_kept = is_wanted and self.with_file(entry, lambda file: self._to_disk(entry, file))
        self.memory.discard(entry.key)
        if not is_kept:
            self._drop(entry)

    def _to_disk(self, entry: Entry, file: Path) -> bool:
        if not (self._fits_on_disk(entry.kind, entry.size) and self._make_room_on_disk(entry)):
            return False
        # A file that a power cut tears fails its checksum, so no request need wait for the disk.
        if not self._store.check_in(entry.key, file, durable=False):
            return False
        try:
            self._store.write_note(entry.key, entry.note())
        except OSError:
            self._store.discard(entry.key)  # without its note, nothing would find it again
            raise
        self.allowance.spend(entry.size)
        return True

    def _make_room_on_disk(self, entry: Entry) -> bool:
        """Only what is worth less gives way, be it this model's or another's. Named saves never do."""
        sizes = self._store.sizes()
        lacking = sum(sizes.values()) + entry.size - self._store.limit
        if lacking <= 0:
            return True
        mine = {each.key: each for each in self.entries}
        known = (mine.get(key) or self._read(key, size) for key, size in sizes.items() if key.startswith(GATEWAY_MARK))
        cheaper = [each for each in known if each and each.value_per_byte < entry.value_per_byte]
        if sum(each.size for each in cheaper) < lacking:
            return entry.kind == "warm"  # the store then evicts as it does for any warm-up
        for each in sorted(cheaper, key=lambda each: each.value_per_byte):
            if lacking > 0:
                self._drop(each)
                lacking -= each.size
        return True

    def _drop(self, entry: Entry) -> None:
        with self._lock, contextlib.suppress(OSError):
            self.entries = tuple(each for each in self.entries if each is not entry)
            self.memory.discard(entry.key)
            self._store.discard(entry.key)


def _supersedes(entry: Entry, older: Entry) -> bool:
    is_same_chat = entry.is_one_chats and (entry.kind, entry.tenant) == (older.kind, older.tenant)
    return is_same_chat and entry.trail.extends(older.trail)
