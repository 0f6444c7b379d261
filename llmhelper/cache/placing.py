"""Put a prefix in a slot so that a chat can branch off at any of its cuts."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle

from llmhelper.cache.cuts import Prefix, Tokens
from llmhelper.cache.slot import Slot, Slots, SlotTakenError, stray_tokens
from llmhelper.cache.snapshots import Snapshots
from llmhelper.plan.plan import Plan
from llmhelper.progress import Progress
from llmhelper.status import Method
from llmhelper.units import MIB

# The server takes a checkpoint this many tokens before a prompt's end.
_CHECKPOINT_LEAD = 4
_ATTEMPTS = 3


@dataclass(frozen=True)
class Placement:
    method: Method
    tokens_read: int


class Placer:
    def __init__(self, slots: Slots, plan: Plan, snapshots: Snapshots | None, progress: Progress) -> None:
        self._slots, self._plan, self._snapshots, self._progress = slots, plan, snapshots, progress
        kind = plan.footprint.shape.kind
        self._cuts_back_freely = kind == "attention"
        # On resuming from a sliding window's checkpoint, the server reads its last token again.
        self._overshoot = _CHECKPOINT_LEAD + (kind == "sliding")
        # A later chat can thereby erase that checkpoint, so a second one stands just before it.
        self._needs_backstop = kind == "sliding" and plan.checkpoint_gap < self._overshoot
        # New each time, or the host cache would take a prefix for its older copy with other checkpoints.
        self._runway = stray_tokens(self._overshoot)
        self._filled: set[int] = set()

    def place(self, prefix: Prefix, *, from_scratch: bool = False, missed_in: Slot | None = None) -> Placement:
        """Raises SlotTakenError if clients keep every slot busy.

        A slot where a proof missed resembles the prefix but lacks its checkpoint. It would draw every such
        chat away from a better one, so it is the slot to fill.
        """
        for attempt in range(_ATTEMPTS):
            is_decoy = missed_in and not attempt and missed_in.number not in self._filled
            slot = missed_in if missed_in and is_decoy else self._slots.claim()
            with contextlib.suppress(SlotTakenError):
                method = self._fill(slot, prefix, from_scratch)
                self._filled.add(slot.number)
                return Placement(method, slot.tokens_read)
        raise SlotTakenError

    def fill_spare_slots(self, prefixes: Sequence[Prefix], *, replace_copies: bool) -> None:
        """A chat that lands on an empty slot reads everything, so give each a copy, if one is nearly free.

        The server hands out unused slots from the top, and breaks ties from the bottom: newcomers land
        on these copies first.
        """
        if not self._plan.split_kv:  # idle slots are cleared
            return
        spare = [slot for slot in self._slots.spare(replace_copies) if slot.number not in self._filled]
        cache_holds_all = self._plan.copies_idle_slots and self._cache_holds(prefixes)
        for slot, prefix in zip(spare, cycle(prefixes)):
            with contextlib.suppress(SlotTakenError):
                if replace_copies:
                    slot.drop_checkpoints()
                self._copy(slot, prefix, cache_holds_all)

    def _fill(self, slot: Slot, prefix: Prefix, from_scratch: bool) -> Method:
        if from_scratch:
            slot.erase()
        if from_scratch or self._snapshots is None:
            self._plant(slot, prefix, prefix.cuts)
            return "replayed"
        if self._cuts_back_freely:
            return self._restore_deepest(slot, prefix, self._snapshots)
        # Slot files hold no checkpoints, so one slot must pass through every cut, from the shallowest.
        method = self._restore_shallowest(slot, prefix, self._snapshots)
        self._plant(slot, prefix, prefix.cuts)
        return method

    def _restore_deepest(self, slot: Slot, prefix: Prefix, snapshots: Snapshots) -> Method:
        held = next((cut for cut in reversed(prefix.cuts) if slot.restore(snapshots, prefix.tokens[:cut])), 0)
        if not held:
            slot.erase()
        for cut in prefix.cuts:
            if cut > held:
                self._read(slot, prefix, prefix.tokens[:cut])
                snapshots.save(slot.number, prefix.tokens[:cut])
        return "restored" if held == len(prefix.tokens) else "read"

    def _restore_shallowest(self, slot: Slot, prefix: Prefix, snapshots: Snapshots) -> Method:
        tokens = prefix.tokens[: prefix.cuts[0]]
        if slot.restore(snapshots, tokens):
            return "restored"
        slot.erase()
        self._read(slot, prefix, tokens)
        if snapshots.save(slot.number, tokens):
            # The read left a checkpoint just short of the cut, which would crowd out the one on it.
            slot.drop_checkpoints()
            slot.restore(snapshots, tokens)
        return "read"

    def _plant(self, slot: Slot, prefix: Prefix, cuts: Sequence[int]) -> None:
        for cut in cuts:
            if self._needs_backstop:
                self._read(slot, prefix, prefix.tokens[:cut])
            self._read(slot, prefix, (prefix.tokens + self._runway)[: cut + self._overshoot])

    def _copy(self, slot: Slot, prefix: Prefix, cache_holds_all: bool) -> None:
        snapshots = self._snapshots
        if snapshots and self._cuts_back_freely:
            slot.restore(snapshots, prefix.tokens)
        elif not self._slots.may_pin():  # only a pinned read lands on this very slot
            return
        elif cache_holds_all and not (snapshots and len(prefix.cuts) == 1):
            # The first request copies the idle slots to the host cache. The second, finding nothing of
            # use in its slot, loads the copy with its checkpoints.
            slot.park()
            slot.read(prefix.tokens + self._runway + stray_tokens())
        elif snapshots and slot.restore(snapshots, prefix.tokens[: prefix.cuts[0]]):
            self._plant(slot, prefix, prefix.cuts[:1])

    def _cache_holds(self, prefixes: Sequence[Prefix]) -> bool:
        """With room to spare for the proofs' entries. Each cut leaves up to three checkpoints."""
        needed = sum(self._plan.footprint.entry_bytes(len(each.tokens), 3 * len(each.cuts)) for each in prefixes)
        return 2 * needed <= self._plan.memory.cache_ram_mib * MIB

    def _read(self, slot: Slot, prefix: Prefix, tokens: Tokens) -> None:
        slot.read(tokens, lambda fraction: self._progress(f"Warming {prefix.name}", fraction))
