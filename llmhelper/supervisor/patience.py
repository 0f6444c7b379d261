"""How long the supervisor waits for things."""

import math
import os
from dataclasses import dataclass
from typing import Self

from llmhelper.errors import BadInputError

SERVER_GRACE_S = 10
STOP_DRAIN_S, REPLACE_DRAIN_S = 30, 300


@dataclass(frozen=True)
class Patience:
    hang_s: float = 120
    """With work to do, and neither progress nor CPU time to show."""
    idle_s: float = 10
    """From the last client until prefixes are warmed again."""

    @classmethod
    def from_environment(cls) -> Self:
        return cls(_seconds("LLMHELPER_HANG_SECONDS", cls.hang_s), _seconds("LLMHELPER_IDLE_SECONDS", cls.idle_s))


def _seconds(variable: str, default: float) -> float:
    written = os.environ.get(variable)
    try:
        if 0 < (seconds := float(written or default)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise BadInputError(f"{variable} is {written!r:.60}.", "Give a number of seconds above 0, or unset it.")
