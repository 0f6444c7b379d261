"""What is on disk about one pool."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from llmhelper.files import read_state, write_json
from llmhelper.pool.members import Member
from llmhelper.server.process import ProcessId

_VERSION, _FILE = 1, "state.json"


@dataclass(frozen=True)
class PoolState:
    url: str
    model: str
    metrics_url: str
    members: list[Member]
    router: ProcessId

    def save(self, folder: Path) -> None:
        write_json(folder / _FILE, {"version": _VERSION} | asdict(self))


def load_state(folder: Path) -> PoolState | None:
    return read_state(folder / _FILE, _VERSION, _parsed, "End the pool's smg process")


def forget_state(folder: Path) -> None:
    (folder / _FILE).unlink(missing_ok=True)


def _parsed(document: dict[str, Any]) -> PoolState:
    members, router = [Member(**each) for each in document["members"]], ProcessId(**document["router"])
    return PoolState(document["url"], document["model"], document["metrics_url"], members, router)
