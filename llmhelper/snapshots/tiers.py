"""The files of a gateway's snapshots, in the exchange folder, in memory and on disk. The index says what goes where."""

import contextlib
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from llmhelper.shortage import warning_only
from llmhelper.snapshots.budget import WriteBudget
from llmhelper.snapshots.index import Move
from llmhelper.snapshots.memory import MemoryTier
from llmhelper.snapshots.snapshot import Snapshot, Tier, snapshot_from
from llmhelper.snapshots.store import GATEWAY_MARK, SnapshotStore, gateway_prefix
from llmhelper.snapshots.transfer import SlotTransfer


class Tiers:
    """One thread moves and deletes files. Any thread may bring one in or check one out."""

    def __init__(self, transfer: SlotTransfer, store: SnapshotStore, memory_limit: int, daily_writes: int) -> None:
        self._transfer, self._store = transfer, store
        self.memory, self.budget = MemoryTier(memory_limit), WriteBudget(store.root)
        self._daily_writes = daily_writes
        self.key_prefix = gateway_prefix(transfer.identity)
        self._in_exchange: dict[Snapshot, Path] = {}
        self._on_disk: set[str] = set()

    def stored(self, key_prefix: str) -> list[Snapshot]:
        """The snapshots on disk that belong to one model, build and set of flags."""
        with warning_only("The stored snapshots were not read"):
            sizes = {key: size for key, size in self._store.sizes().items() if key.startswith(key_prefix)}
            self._on_disk.update(sizes if key_prefix == self.key_prefix else ())
            return list(filter(None, (self._read(key, size) for key, size in sizes.items())))
        return []

    def missing(self, snapshots: Iterable[Snapshot]) -> list[Snapshot]:
        """The snapshots whose files `slots prune`, or another server's need of room, has removed."""
        on_disk = [each for each in snapshots if each.tier is Tier.DISK]
        with contextlib.suppress(OSError):
            keys = self._store.sizes()
            return [each for each in on_disk if each.key not in keys]
        return []

    def bring_in(self, snapshot: Snapshot, file: Path) -> int:
        """Keep a file that lies in the exchange folder. Returns its size."""
        self._in_exchange[snapshot] = kept = file.rename(file.with_name(f"kept-{file.name}"))
        return kept.stat().st_size

    def check_out(self, snapshot: Snapshot, target: Path) -> bool:
        """Put a sound copy at `target`. The tiers are tried in the order in which a file may be moving meanwhile."""
        if file := self._in_exchange.get(snapshot):
            with contextlib.suppress(FileNotFoundError):
                _link(file, target)
                return True
        return self.memory.check_out(snapshot.key, target) or self._store.check_out(snapshot.key, target)

    def move(self, move: Move, now: float) -> tuple[bool, list[Snapshot]]:
        """Returns whether the file has moved, and the snapshots that were evicted for it."""
        snapshot, evicted = move.snapshot, list[Snapshot]()
        with warning_only("A snapshot was not stored"):
            if move.tier is Tier.MEMORY:
                is_moved = self.memory.check_in(snapshot.key, self._in_exchange[snapshot])
            elif is_moved := self._make_room_on_disk(move, now, evicted) and self._write(snapshot):
                self.memory.discard(snapshot.key)
            if is_moved:
                self._leave_exchange(snapshot)
            return is_moved, evicted
        return False, evicted

    def delete(self, snapshot: Snapshot) -> None:
        with contextlib.suppress(OSError):
            self._leave_exchange(snapshot)
            if snapshot.tier is Tier.MEMORY:
                self.memory.discard(snapshot.key)
            elif snapshot.tier is Tier.DISK:
                self._on_disk.discard(snapshot.key)
                self._store.discard(snapshot.key)

    def clear_exchange(self) -> None:
        with contextlib.suppress(OSError):
            for snapshot in list(self._in_exchange):
                self._leave_exchange(snapshot)

    def write_note(self, snapshot: Snapshot) -> None:
        with contextlib.suppress(OSError):
            self._store.write_note(snapshot.key, snapshot.note())

    def _leave_exchange(self, snapshot: Snapshot) -> None:
        if file := self._in_exchange.pop(snapshot, None):
            file.unlink(missing_ok=True)

    def _read(self, key: str, size: int) -> Snapshot | None:
        return snapshot_from(key, size, self._store.read_note(key))

    def _write(self, snapshot: Snapshot) -> bool:
        with self._transfer.transit() as file:
            # A file that a power cut tears fails its checksum, so no request need wait for the disk.
            if not (self.check_out(snapshot, file) and self._store.check_in(snapshot.key, file, durable=False)):
                return False
        try:
            self._store.write_note(snapshot.key, snapshot.note())
        except OSError:
            self._store.discard(snapshot.key)  # without its note, nothing would find it again
            raise
        self.budget.spend(snapshot.size)
        self._on_disk.add(snapshot.key)
        return True

    def _make_room_on_disk(self, move: Move, now: float, evicted: list[Snapshot]) -> bool:
        """Only snapshots of less value give way, be they this server's or another's. Named saves never do."""
        snapshot, sizes = move.snapshot, self._store.sizes()
        if snapshot.kind != "warm" and self.budget.used() + snapshot.size > self._daily_writes:
            return False
        lacking = sum(sizes.values()) + snapshot.size - self._store.limit
        if lacking <= 0:
            return True
        foreign = (key for key in sizes if key.startswith(GATEWAY_MARK) and key not in self._on_disk)
        known = filter(None, (*move.expendable, *(self._read(key, sizes[key]) for key in foreign)))
        cheaper = [each for each in known if each.value_per_byte(now) < snapshot.value_per_byte(now) and not each.pins]
        if sum(each.size for each in cheaper) < lacking:
            return snapshot.kind == "warm"  # the store then evicts as it does for any warm-up
        for victim in sorted(cheaper, key=lambda each: each.value_per_byte(now)):
            if lacking > 0:
                self._store.discard(victim.key)
                evicted.append(victim)
                lacking -= sizes.get(victim.key, 0)
        return True


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # the file system has no hard links
        shutil.copyfile(source, target)
