"""What is on disk about one pool."""

from dataclasses import asdict, dataclass
from pathlib import Path

from llmhelper.errors import LlmhelperError
from llmhelper.files import read_json, write_json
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
    path = folder / _FILE
    if not path.exists():
        return None
    document = read_json(path) or {}
    if document.get("version", _VERSION) != _VERSION:
        raise LlmhelperError(f"{path} was written by a newer llmhelper.", "Upgrade llmhelper.")
    try:
        members = [Member(**each) for each in document["members"]]
        return PoolState(
            document["url"], document["model"], document["metrics_url"], members, ProcessId(**document["router"])
        )
    except (KeyError, TypeError):
        raise LlmhelperError(f"{path} is damaged.", "End the pool's smg process, then delete the file.") from None
