"""All that a supervisor needs, checked and settled by the command that starts it."""

from dataclasses import dataclass, field
from pathlib import Path

from llmhelper.cache.bodies import Body
from llmhelper.cache.setup import CacheSetup
from llmhelper.supervisor.record import Record


@dataclass(frozen=True)
class Launch:
    """Passed over a pipe and never stored: it holds prompts and the key."""

    record: Record
    folder: Path
    working_folder: Path
    url: str
    cache: CacheSetup
    bodies: list[Body] = field(repr=False)
    environment: dict[str, str] = field(repr=False)
    api_key: str | None = field(repr=False)
