"""How much of a prompt's end a template writes differently once the chat has gone on."""

import json
from functools import lru_cache

from llmhelper.cache.checkpoints import CHECKPOINT_LEAD
from llmhelper.cache.conversion import Json
from llmhelper.cache.cuts import common_length
from llmhelper.cache.habits import PROBE_CHAT, PROBE_TOOLS
from llmhelper.cache.prompts import Prompt, settings_of
from llmhelper.server.api import RefusedError, ServerApi

# More than an answer's opening tags: the template moves the tools, say.
_LONGEST = 16


class Tails:
    def __init__(self, api: ServerApi) -> None:
        self._api = api
        self._probe = lru_cache(maxsize=32)(self._measure)

    def of(self, chat: Json) -> int | None:
        """The tokens to leave off for the next turn to extend the rest; None if there is no such number.

        It is at least three, since going back to the server's last checkpoint must read a token.
        """
        return self._probe(json.dumps(settings_of(chat) | ({"tools": PROBE_TOOLS} if chat.get("tools") else {})))

    def _measure(self, settings: str) -> int | None:
        try:
            first, later = (
                Prompt.of(self._api, json.loads(settings) | {"messages": messages}).tokens
                for messages in (PROBE_CHAT[:2], PROBE_CHAT)
            )
        except RefusedError:
            return None
        tail = len(first) - common_length(first, later)
        return max(tail, CHECKPOINT_LEAD - 1) if tail <= _LONGEST else None
