"""Why a request missed, by comparing it with the recent one that is most like it."""

import sys
from collections import deque
from dataclasses import replace

from llmhelper.cache.causes import find_cause
from llmhelper.cache.prompts import Prompt
from llmhelper.gateway.trail import Trail
from llmhelper.server.api import ServerApi
from llmhelper.telemetry.ledger import LEAST_MISS
from llmhelper.units import MIB

_MOST_PROMPTS, _MOST_BYTES = 48, 24 * MIB


class Misses:
    """The prompts stay in memory. A reason names at most a tool."""

    def __init__(self, api: ServerApi) -> None:
        self._api = api
        self._recent: deque[tuple[str, Trail, Prompt, int]] = deque(maxlen=_MOST_PROMPTS)

    def remember(self, tenant: str, trail: Trail, prompt: Prompt, chat_bytes: int) -> None:
        size = chat_bytes + sys.getsizeof(prompt.text) + len(trail.packed)
        self._recent.append((tenant, trail, replace(prompt, tokens=()), size))
        while sum(each[3] for each in self._recent.copy()) > _MOST_BYTES:
            self._recent.popleft()

    def nearest(self, tenant: str, trail: Trail) -> tuple[int, Prompt | None]:
        """With the tokens that they share. Of two that share as many, the later."""
        recent = reversed(self._recent.copy())
        found = ((each.common(trail), prompt) for who, each, prompt, _ in recent if who == tenant)
        return max(found, key=lambda pair: pair[0], default=(0, None))

    def reason(self, prompt: Prompt, length: int, nearest: tuple[int, Prompt | None], stored: int, at_hand: int) -> str:
        """Empty if it is no miss. It shares `stored` tokens with a snapshot, and reuses `at_hand`."""
        common, earlier = nearest
        if length - at_hand < LEAST_MISS:
            return ""
        if earlier and common + LEAST_MISS > stored:
            cause = find_cause(earlier, prompt, self._api.render)
            if not cause.is_normal:
                return cause.summary
        if max(common, stored) - at_hand >= LEAST_MISS:
            return f"{max(common, stored):,} of its tokens were seen before, but no snapshot ends near there"
        return "nothing like it was seen before" if at_hand < LEAST_MISS and common < LEAST_MISS else ""
