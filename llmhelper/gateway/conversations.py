"""Named saves behind the gateway. They are copies of its own snapshots, which it restores when a chat returns."""

import contextlib
import secrets
import time
from pathlib import Path

from llmhelper.cache.saves import Outcome, Save, SavedSlot, Saves
from llmhelper.cache.served import ServedCache
from llmhelper.cache.slot_file import tokens_in
from llmhelper.cache.store import NAMED_MARK
from llmhelper.errors import LlmhelperError
from llmhelper.gateway.entries import SHARED, Entry, entry_from
from llmhelper.gateway.seating import Job
from llmhelper.gateway.steering import Steering
from llmhelper.gateway.trail import Trail
from llmhelper.progress import Progress
from llmhelper.shortage import warning_only


class SteeredConversations:
    def __init__(self, cache: ServedCache, steering: Steering) -> None:
        self._cache, self._steering, self._catalog, self._store = cache, steering, steering.catalog, cache.setup.store

    def set_all_aside(self, progress: Progress) -> list[Entry | None]:
        """Those in idle slots, the most recently used first. None stands for one that could not be saved."""
        job, steering = Job(), self._steering
        steering.notice_sleep()
        try:
            seats = [seat for seat in steering.seating.seat_wherever_free(job) if seat.holding.ask]
            saved = []
            for number, seat in enumerate(sorted(seats, key=lambda seat: -seat.used_at)):
                progress("Saving conversations", number / len(seats))
                saved.append(steering.moves.set_aside(seat, at_any_cost=True))
            return saved
        finally:
            steering.seating.release(job)

    def save(self, name: str, server: str, profile: str, progress: Progress) -> list[Outcome]:
        """The slots' conversations, and those that the gateway has set aside, up to as many as there are slots."""
        failed = self.set_all_aside(progress).count(None)
        chats = self._catalog.chats()
        slots = [slot for entry in chats[: self._cache.plan.slots] if (slot := self._copy(entry))]
        failed += min(len(chats), self._cache.plan.slots) - len(slots)
        saves, kind = Saves(self._store), self._cache.plan.footprint.shape.kind
        if failed and saves.find(name):
            for slot in slots:
                self._store.discard(slot.key)
            raise LlmhelperError(f"A conversation could not be saved. The earlier {name!r} is kept.", "Try again.")
        if slots:
            saves.put(
                Save(name, server, profile, kind, self._catalog.snapshots.identity, False, tuple(slots), time.time())
            )
        lost = Outcome(0, False, "not saved: there is no room, or this template's turns do not extend each other.")
        return [Outcome(slot.tokens, True, "saved") for slot in slots] + [lost] * failed

    def restore(self, slots: tuple[SavedSlot, ...]) -> list[Outcome]:
        notes = {True: "the gateway has it ready", False: "its file is gone or damaged, or there is no room for it"}
        return [Outcome(slot.tokens, done := self._adopt(slot), notes[done]) for slot in slots]

    def _copy(self, entry: Entry) -> SavedSlot | None:
        key = NAMED_MARK + secrets.token_hex(16)
        with warning_only("A conversation was not saved"):
            if self._catalog.with_file(entry, lambda file: self._store.check_in(key, file)):
                self._store.write_note(key, entry.note())
                return SavedSlot(key, len(entry.trail))
        self._store.discard(key)
        return None

    def _adopt(self, slot: SavedSlot) -> bool:
        with contextlib.suppress(OSError), self._catalog.snapshots.transit() as file:
            if self._store.check_out(slot.key, file) and (entry := self._entry_of(slot, file)):
                self._catalog.add(entry, file)
                return entry in self._catalog.entries
        return False

    def _entry_of(self, slot: SavedSlot, file: Path) -> Entry | None:
        """One that was saved without the gateway has no note."""
        noted = entry_from(slot.key, 0, self._store.read_note(slot.key))
        trail, tenant = (noted.trail, noted.tenant) if noted else (Trail.of(tokens_in(file)), SHARED)
        return self._catalog.new_entry(trail, tenant, "conversation") if len(trail) else None
