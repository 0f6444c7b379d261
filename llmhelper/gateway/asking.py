"""What the gateway understands of a client's request."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import date
from typing import Any

from llmhelper.cache.conversion import MALFORMED, Json, has_media, substance
from llmhelper.cache.dialects import DIALECTS, MESSAGES, Dialect
from llmhelper.cache.prompts import settings_of
from llmhelper.units import MIB

# Some 500,000 tokens of text. Parsing takes several times a body's size, and a larger one is mostly images.
LARGEST_UNDERSTOOD = 2 * MIB
# A session of 2,000 messages has about half as many JSON values. Parsed, each takes up to this many bytes.
_MOST_UNDERSTOOD_VALUES, _VALUE_BYTES = 50_000, 100

_DIALECTS = {route: each for each in DIALECTS.values() for route in (each.route, each.route.removeprefix("/v1"))}
del _DIALECTS["/messages"]
_OTHER_SLOT_ROUTES = re.compile(r"(/v1)?/(completions?|infill|embeddings?|rerank(ing)?|systemone|audio/transcriptions)")
# Any other value asks for several slots, or for a state that is not simply the prompt's.
_PLAIN: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "n_cmpl": (1,),
    "cache_prompt": (True,),
    "n_cache_reuse": (0,),
    "lora": ([],),
}


@dataclass(frozen=True)
class Ask:
    dialect: Dialect
    chat: Json = field(repr=False)
    size: int = 0
    """About the bytes that `chat` takes in memory."""
    day: date = field(default_factory=date.today)
    """A template may put the date in."""

    @property
    def can_name_slot(self) -> bool:
        """The server drops `id_slot` from Anthropic's bodies."""
        return self.dialect is not MESSAGES

    def goes_on_from(self, earlier: "Ask") -> bool:
        """It is the same chat, with one answer and more after it. With several, a later turn was served elsewhere."""
        before, now = earlier.chat["messages"], self.chat["messages"]
        added = [message.get("role") for message in now[len(before) :]]
        return (
            len(added) > 1
            and added[0] == "assistant"
            and "assistant" not in added[1:]
            and (self.day, settings_of(self.chat)) == (earlier.day, settings_of(earlier.chat))
            and all(substance(one) == substance(other) for one, other in zip(before, now, strict=False))
            and self.chat.get("tools") == earlier.chat.get("tools")
        )

    def ends_tool_loop_of(self, earlier: "Ask") -> bool:
        """Many templates then drop the thinking of every answer since the last question."""
        before = earlier.chat["messages"]
        added = self.chat["messages"][len(before) :]
        return before[-1].get("role") != "user" and any(message.get("role") == "user" for message in added)


def dialect_at(route: str) -> Dialect | None:
    return _DIALECTS.get(route)


def takes_slot(route: str) -> bool:
    return route in _DIALECTS or bool(_OTHER_SLOT_ROUTES.fullmatch(route))


def understood(route: str, body: bytes, json_values: int) -> Ask | None:
    """None for a request that must go straight through."""
    dialect = dialect_at(route)
    if dialect is None or len(body) > LARGEST_UNDERSTOOD or json_values > _MOST_UNDERSTOOD_VALUES:
        return None
    try:
        request = json.loads(body.decode())
        chat = dialect.to_chat(request)
        is_plain = all(request.get(key) is None or request[key] in plain for key, plain in _PLAIN.items())
        is_sound = all(map(substance, chat["messages"])) and chat["messages"][0] and not has_media(chat)
        return Ask(dialect, chat, len(body) + json_values * _VALUE_BYTES) if is_plain and is_sound else None
    except (*MALFORMED, RecursionError):
        return None


def pinned(body: bytes, slot: int) -> bytes:
    """The client's own bytes with one key more. Of two keys of one name the server takes the last."""
    return body.rstrip()[:-1] + b',"id_slot":%d}' % slot


def key_in(headers: Mapping[str, str]) -> str:
    """As the server finds it."""
    return (headers.get("Authorization") or headers.get("X-Api-Key") or "").removeprefix("Bearer ")
