"""What the gateway believes that each slot holds.

A wrong belief costs a read and never an answer: the server compares tokens itself, and a slot file is checked
against the tokens that it should hold.
"""

import time
from dataclasses import dataclass, field

from llmhelper.gateway.asking import Ask
from llmhelper.gateway.entries import PUBLIC
from llmhelper.gateway.trail import Trail

NOBODY = "unknown"


@dataclass(eq=False)
class Holding:
    """A slot's content, from one restore or erase to the next."""

    tenant: str = PUBLIC
    trail: Trail = field(default_factory=Trail)
    """It begins with these tokens."""
    is_exact: bool = True
    """Nothing follows them."""
    checkpoints: list[int] = field(default_factory=list)
    ask: Ask | None = None
    """The last turn of the conversation in it."""
    is_behind: bool = False
    """`trail` is an earlier turn's: the later ones were passed on without being rendered."""
    prompt_tokens: int = 0
    """Of that last turn, by the server's log."""
    tail: int | None = None
    """The tokens at the end of `trail` that the next turn may not have, if that is known."""

    def is_open_to(self, tenant: str) -> bool:
        return self.tenant in (PUBLIC, tenant)

    def leads_to(self, trail: Trail) -> bool:
        """The prompt is a later turn of its conversation, or the same one again."""
        return self.ask is not None and self.trail.common(trail) >= len(self.trail) - (self.tail or 0) - 1

    def covers(self, trail: Trail) -> bool:
        """No other slot can be made more like the prompt than this one is."""
        return self.trail.common(trail) >= len(trail) - 1

    def reach(self, trail: Trail, cuts_back_freely: bool) -> int:
        """The tokens of a prompt that the server would reuse. The last is always read."""
        common = min(self.trail.common(trail), len(trail) - 1)
        if cuts_back_freely or (self.is_exact and common == len(self.trail)):
            return common
        return max((each for each in self.checkpoints if each <= common), default=0)


@dataclass(eq=False)
class Seat:
    number: int
    holding: Holding = field(default_factory=Holding)
    is_taken: bool = False
    released_at: float = 0
    used_at: float = 0
    """By a client, or for a prefix that should stay."""
    has_checkpoints: bool = False
    """It may have some, which a restore must not inherit."""

    def forget(self) -> None:
        self.holding, self.has_checkpoints = Holding(NOBODY, is_exact=False), True

    def touch(self) -> None:
        self.used_at = time.monotonic()
