"""One saved slot as the gateway knows it, and the note that describes it beside its file."""

import base64
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Literal

from llmhelper.prompts.sequence import TokenSequence

Kind = Literal["warm", "prefix", "guess", "conversation", "turn"]
"""Where it ends: at a warm-up file's cut; where chats are known to branch; where they may; at a chat's prompt or
question; at a question whose answers the template will rewrite."""

# A tenant is everyone (a warm-up file's prefixes), all clients that share a cache, or else one key's digest.
PUBLIC, SHARED = "", "shared"

_VERSION = 1
_HOUR = 3600
# The uses that a new snapshot is expected to have, and the seconds in which its value halves.
_PROSPECTS: dict[Kind, tuple[float, float]] = {
    "warm": (1e6, 1e12),
    "prefix": (1, 72 * _HOUR),
    "conversation": (1, 2 * _HOUR),
    "turn": (1, 2 * _HOUR),
    "guess": (0.1, 24 * _HOUR),
}


class Tier(Enum):
    """Where a snapshot's file lies. Files move only in this order."""

    EXCHANGE = auto()
    """The folder into which the server has just saved it."""
    MEMORY = auto()
    DISK = auto()


@dataclass(eq=False)
class Snapshot:
    key: str
    tenant: str
    kind: Kind
    tokens: TokenSequence
    """On an attention model the file may hold an answer's tokens after these."""
    used_at: float
    size: int = 0
    hits: int = 0
    tier: Tier = Tier.EXCHANGE
    refused_by: set[Tier] = field(default_factory=set)
    pins: int = 0
    """The requests that plan to restore it. While there are any, it is neither evicted nor deleted."""
    successors: int = 0
    """The later snapshots of the same chat. With any, it serves only an edit or a fork."""

    @property
    def is_of_a_chat(self) -> bool:
        return self.kind in ("conversation", "turn")

    def is_open_to(self, tenant: str) -> bool:
        return self.tenant in (PUBLIC, tenant)

    def value(self, now: float) -> float:
        """The tokens of prefill that it can be expected to save."""
        uses, half_life_s = _PROSPECTS[self.kind]
        freshness: float = 0.5 ** (max(0, now - self.used_at) / half_life_s)
        return len(self.tokens) * (uses + self.hits) * freshness / (1 + self.successors) ** 2

    def value_per_byte(self, now: float) -> float:
        return self.value(now) / max(1, self.size)

    def note(self) -> dict[str, Any]:
        # The next start's warm-up files say which snapshots are theirs.
        kind = "prefix" if self.kind == "warm" else self.kind
        facts = {"tenant": self.tenant, "kind": kind, "hits": self.hits, "used_at": self.used_at}
        return {"version": _VERSION} | facts | {"tokens": base64.b64encode(self.tokens.packed).decode()}


def snapshot_from(key: str, size: int, note: dict[str, Any] | None) -> Snapshot | None:
    """The snapshot on disk that a note describes; None if the note is missing, damaged or a newer release's."""
    try:
        if note and note["version"] == _VERSION and note["kind"] in _PROSPECTS:
            tokens = TokenSequence(base64.b64decode(note["tokens"], validate=True))
            used_at, hits = float(note["used_at"]), int(note["hits"])
            return Snapshot(key, str(note["tenant"]), note["kind"], tokens, used_at, size, hits, Tier.DISK)
    except (KeyError, TypeError, ValueError):
        pass
    return None
