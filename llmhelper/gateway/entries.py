"""What the gateway knows of one snapshot, and its note beside the slot file."""

import base64
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from llmhelper.gateway.trail import Trail

Kind = Literal["warm", "prefix", "guess", "conversation", "turn"]
"""From a warm-up file; where chats are known to part; where they may; a chat's last prompt; its last question."""

# Whose a snapshot is: everyone's, that of all clients where they share a cache, or else one key's digest.
PUBLIC, SHARED = "", "shared"

_VERSION = 1
_HOUR = 3600
# The uses that one is expected to have before it has had any, and the time in which its worth halves.
_PROSPECTS: dict[Kind, tuple[float, float]] = {
    "warm": (1e6, 1e12),
    "prefix": (1, 72 * _HOUR),
    "conversation": (1, 2 * _HOUR),
    "turn": (1, 2 * _HOUR),
    "guess": (0.1, 24 * _HOUR),
}


@dataclass(eq=False)
class Entry:
    key: str
    tenant: str
    kind: Kind
    trail: Trail
    """On an attention model the file may hold an answer's tokens after these."""
    size: int = 0
    hits: int = 0
    used_at: float = field(default_factory=time.time)

    @property
    def is_one_chats(self) -> bool:
        return self.kind in ("conversation", "turn")

    def is_passed_by(self, others: "list[Entry]") -> bool:
        return any(other is not self and other.trail.extends(self.trail) for other in others)

    def is_open_to(self, tenant: str) -> bool:
        return self.tenant in (PUBLIC, tenant)

    @property
    def value(self) -> float:
        """The tokens that it can be expected to spare."""
        uses, half_life_s = _PROSPECTS[self.kind]
        return float(len(self.trail) * (uses + self.hits) * 0.5 ** (max(0, time.time() - self.used_at) / half_life_s))

    @property
    def value_per_byte(self) -> float:
        return self.value / max(1, self.size)

    def note(self) -> dict[str, Any]:
        # The next start's warm-up files say which are theirs.
        kind = "prefix" if self.kind == "warm" else self.kind
        facts = {"tenant": self.tenant, "kind": kind, "hits": self.hits, "used_at": self.used_at}
        return {"version": _VERSION} | facts | {"tokens": base64.b64encode(self.trail.packed).decode()}


def entry_from(key: str, size: int, note: dict[str, Any] | None) -> Entry | None:
    """None if the note is missing, damaged or a newer release's."""
    try:
        if note and note["version"] == _VERSION and note["kind"] in _PROSPECTS:
            trail = Trail(base64.b64decode(note["tokens"], validate=True))
            return Entry(key, str(note["tenant"]), note["kind"], trail, size, int(note["hits"]), float(note["used_at"]))
    except (KeyError, TypeError, ValueError):
        pass
    return None
