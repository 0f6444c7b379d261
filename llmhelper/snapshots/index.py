"""The snapshot index: what is stored, in which tier, and what is evicted when room is short. It does no I/O."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from llmhelper.prompts.sequence import TokenSequence
from llmhelper.snapshots.snapshot import Kind, Snapshot, Tier

# These bound the index's own memory.
MOST_SNAPSHOTS, _MOST_TOKENS = 512, 8 << 20
# Guesses may use this share of the day's writes, so that a client whose prefix never repeats leaves some for others.
_GUESS_SHARE = 0.5
# A conversation that leaves memory is written to disk only if it was used this lately.
_WORTH_WRITING_S = 4 * 3600


@dataclass(frozen=True)
class Limits:
    """In bytes."""

    memory: int
    disk: int
    daily_writes: int


@dataclass(frozen=True)
class Move:
    """Put a snapshot's file in another tier. To make room on disk, the expendable snapshots may be evicted."""

    snapshot: Snapshot
    tier: Tier
    expendable: tuple[Snapshot, ...] = ()


@dataclass(frozen=True)
class Delete:
    """Delete the file of a snapshot that has left the index."""

    snapshot: Snapshot


class SnapshotIndex:
    def __init__(self, identity: str, key_prefix: str, limits: Limits, can_cut_back: bool) -> None:
        """With `can_cut_back`, a snapshot serves every prefix of itself."""
        self._identity, self._key_prefix, self.limits, self._can_cut_back = identity, key_prefix, limits, can_cut_back
        # Replaced whole, so that other threads may read it.
        self.snapshots: tuple[Snapshot, ...] = ()
        self.version = self.written_today = 0
        self.removed: list[Snapshot] = []
        self._moving: Snapshot | None = None

    def new(self, tokens: TokenSequence, tenant: str, kind: Kind, now: float) -> Snapshot:
        return Snapshot(key_for(self._identity, self._key_prefix, tenant, tokens), tenant, kind, tokens, now)

    def find(self, tokens: TokenSequence, tenant: str) -> Snapshot | None:
        return next((each for each in self.snapshots if each.tokens == tokens and each.is_open_to(tenant)), None)

    def conversations(self) -> list[Snapshot]:
        """The last snapshot of each chat, the most recently used first."""
        return sorted(leaves([each for each in self.snapshots if each.is_of_a_chat]), key=lambda each: -each.used_at)

    def bytes_in(self, tier: Tier) -> int:
        return sum(each.size for each in (*self.snapshots, *self.removed) if each.tier is tier)

    @property
    def is_moving(self) -> bool:
        return self._moving is not None

    @property
    def backlog(self) -> int:
        """The new files that still wait for a tier."""
        return sum(each.tier is Tier.EXCHANGE for each in self.snapshots)

    def can_keep(self, kind: Kind, size: int) -> bool:
        return self.fits_on_disk(kind, size) or (kind != "guess" and size <= self.limits.memory)

    def fits_on_disk(self, kind: Kind, size: int) -> bool:
        budget = self.limits.daily_writes * (_GUESS_SHARE if kind == "guess" else 1)
        return size <= self.limits.disk and (kind == "warm" or self.written_today + size <= budget)

    def is_worth_writing(self, snapshot: Snapshot, now: float) -> bool:
        """Whether a snapshot that must leave memory goes to disk. Of a chat, the last two do."""
        is_live = snapshot.successors < 2 and now - snapshot.used_at < _WORTH_WRITING_S
        return (is_live or not snapshot.is_of_a_chat) and self.fits_on_disk(snapshot.kind, snapshot.size)

    def add(self, snapshot: Snapshot) -> None:
        """Take in a snapshot, in place of any with the same key."""
        for other in self.snapshots:
            if other.key == snapshot.key:
                snapshot.hits, snapshot.kind = other.hits, snapshot.kind if other.is_of_a_chat else other.kind
                self.remove(other)
            elif _succeeds(snapshot, other):
                other.successors += 1
                if self._can_cut_back:
                    self.remove(other)
            elif _succeeds(other, snapshot):
                snapshot.successors += 1
        self.snapshots, self.version = (*self.snapshots, snapshot), self.version + 1

    def remove(self, snapshot: Snapshot) -> None:
        """Stop offering a snapshot. Its file is deleted once nothing uses it."""
        if snapshot in self.snapshots:
            self.snapshots = tuple(each for each in self.snapshots if each is not snapshot)
            self.removed.append(snapshot)
            self.version += 1

    def note_hit(self, snapshot: Snapshot, now: float) -> None:
        snapshot.hits, snapshot.used_at = snapshot.hits + 1, now
        snapshot.kind = "prefix" if snapshot.kind == "guess" else snapshot.kind

    def note_moved(self, move: Move, succeeded: bool, evicted: list[Snapshot], written_today: int) -> None:
        self._moving, self.written_today = None, written_today
        for snapshot in evicted:
            self.remove(snapshot)
        if succeeded:
            move.snapshot.tier = move.tier
        else:
            move.snapshot.refused_by.add(move.tier)

    def upkeep(self, now: float) -> list[Move | Delete]:
        """What must be done to the files next, in order. One move runs at a time."""
        actions: list[Move | Delete] = [*self._deletions()]
        for snapshot in (each for each in self.snapshots if each.tier is Tier.EXCHANGE):
            self._enforce_count(now)
            # An earlier file of this key must be gone first, or its deletion would take the new one.
            if self._moving or snapshot not in self.snapshots or any(snapshot.key == old.key for old in self.removed):
                continue
            move = self._move_for(snapshot, now)
            actions += self._deletions()
            if move:
                self._moving = move.snapshot
                actions.append(move)
        return [*actions, *self._deletions()]

    def to_disk(self, snapshot: Snapshot, now: float) -> Move:
        value = snapshot.value_per_byte(now)
        on_disk = (each for each in self.snapshots if each.tier is Tier.DISK and not each.pins)
        return Move(snapshot, Tier.DISK, tuple(each for each in on_disk if each.value_per_byte(now) < value))

    def _deletions(self) -> Iterator[Delete]:
        for snapshot in [each for each in self.removed if not each.pins and each is not self._moving]:
            self.removed.remove(snapshot)
            yield Delete(snapshot)

    def _enforce_count(self, now: float) -> None:
        while len(self.snapshots) > MOST_SNAPSHOTS or sum(len(each.tokens) for each in self.snapshots) > _MOST_TOKENS:
            if not (unpinned := [each for each in self.snapshots if not each.pins]):
                return
            self.remove(min(unpinned, key=lambda each: each.value(now)))

    def _move_for(self, snapshot: Snapshot, now: float) -> Move | None:
        """The next move towards storing a new snapshot. A chat's goes to memory if it can, and others go to disk."""
        fits = {
            Tier.DISK: self.fits_on_disk(snapshot.kind, snapshot.size),
            Tier.MEMORY: snapshot.kind != "guess" and snapshot.size <= self.limits.memory,
        }
        tiers = [tier for tier in fits if fits[tier] and tier not in snapshot.refused_by]
        if not tiers:
            if not snapshot.pins:
                self.remove(snapshot)
            return None
        if tiers[-1 if snapshot.is_of_a_chat else 0] is Tier.DISK:
            return self.to_disk(snapshot, now)
        lacking = self.bytes_in(Tier.MEMORY) + snapshot.size - self.limits.memory
        unpinned = (each for each in self.snapshots if each.tier is Tier.MEMORY and not each.pins)
        for victim in sorted(unpinned, key=lambda each: each.value_per_byte(now)):
            if lacking <= 0:
                break
            if Tier.DISK not in victim.refused_by and self.is_worth_writing(victim, now):
                return self.to_disk(victim, now)
            self.remove(victim)
            lacking -= victim.size
        return Move(snapshot, Tier.MEMORY) if lacking <= 0 else None


def key_for(identity: str, key_prefix: str, tenant: str, tokens: TokenSequence) -> str:
    return key_prefix + hashlib.sha256(f"{identity}/{tenant}/".encode() + tokens.packed).hexdigest()[:40]


def leaves(snapshots: list[Snapshot]) -> list[Snapshot]:
    """The snapshots that no other among these extends."""
    return [
        each
        for each in snapshots
        if not any(len(other.tokens) > len(each.tokens) and other.tokens.extends(each.tokens) for other in snapshots)
    ]


def _succeeds(later: Snapshot, earlier: Snapshot) -> bool:
    """Whether it is a later state of the same chat. Only the next question succeeds one that will be gone back to."""
    is_alike = later.is_of_a_chat and earlier.kind in ("conversation", later.kind) and later.tenant == earlier.tenant
    return is_alike and later.tokens.extends(earlier.tokens)
