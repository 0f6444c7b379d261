"""What clients have asked of a server, and how loaded it is. Field names are public JSON keys; None is unknown."""

from dataclasses import dataclass, field
from typing import Any, Self


@dataclass(frozen=True)
class Served:
    """One client's request."""

    ended_at: float
    """In seconds since the epoch."""
    slot: int
    reused_tokens: int | None = None
    read_tokens: int | None = None
    first_token_seconds: float | None = None
    saved_seconds: float | None = None
    miss: bool = False
    reason: str | None = None
    """Of a miss. Only the gateway sees prompts, so only it can tell."""


@dataclass(frozen=True)
class SlotLoad:
    id: int
    busy: bool
    tokens: int | None


@dataclass(frozen=True)
class GpuLoad:
    name: str
    utilization: float | None
    used_bytes: int | None
    total_bytes: int | None


@dataclass(frozen=True)
class Load:
    slots: list[SlotLoad]
    queue: int | None
    kv_use: float | None
    """The tokens in all slots, over the tokens that they can hold."""
    memory_bytes: int
    asleep: bool = False
    gpus: list[GpuLoad] = field(default_factory=list)

    @property
    def running(self) -> int:
        return sum(slot.busy for slot in self.slots)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Self:
        nested: dict[str, Any] = {
            "slots": [SlotLoad(**slot) for slot in document["slots"]],
            "gpus": [GpuLoad(**gpu) for gpu in document["gpus"]],
        }
        return cls(**(document | nested))


@dataclass(frozen=True)
class Alert:
    name: str
    """That of the shipped Prometheus rule."""
    summary: str
    remedy: str
    since: float
