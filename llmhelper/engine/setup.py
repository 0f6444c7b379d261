"""What warming needs to know about one server, all of it settled before that server starts."""

from dataclasses import dataclass
from pathlib import Path

from llmhelper.plan.plan import Plan
from llmhelper.snapshots.identity import Identity
from llmhelper.snapshots.store import SnapshotStore


@dataclass(frozen=True)
class CacheSetup:
    plan: Plan
    markers: tuple[str, ...]
    identity: Identity | None
    store: SnapshotStore
    exchange: Path
    daily_writes: int = 0
    """The bytes that a gateway may add to the store in a day."""
