"""One slot, borrowed from a server that clients may be using."""

import contextlib
import itertools
from collections.abc import Callable
from typing import Self

from llmhelper.cache.cuts import Tokens
from llmhelper.cache.snapshots import Snapshots
from llmhelper.server.api import RefusedError, ServerApi

# Ordinary tokens in any vocabulary, and the start of no prompt. No two in a row are the same,
# because b9222 aborts on a hybrid when a prompt equals what its slot holds.
_stray_tokens = itertools.cycle(range(300, 900))


class SlotTakenError(Exception):
    """A client has used the slot since llmhelper last did."""


def stray_token() -> Tokens:
    return (next(_stray_tokens),)


class Slot:
    def __init__(self, api: ServerApi, number: int, tokens_read: int = 0) -> None:
        self._api, self.number, self.tokens_read = api, number, tokens_read

    @classmethod
    def claim(cls, api: ServerApi) -> Self:
        """Take the slot unused the longest, by sending a prompt that resembles nothing.

        The server moves the slot's conversation to the host cache, and drops its checkpoints.
        """
        number, usage = api.prefill(stray_token())
        return cls(api, number, usage.read)

    def read(self, tokens: Tokens, on_progress: Callable[[float], None] | None = None) -> None:
        # b10012 may load a cache entry into a slot that a request is pinned to, even in the middle
        # of another's answer.
        self._require_ours()
        self.tokens_read += self._api.prefill(tokens, self.number, on_progress)[1].read

    def erase(self) -> None:
        """An empty slot also keeps the host cache out of the next read."""
        self._require_ours()
        self._erase()

    def drop_checkpoints(self) -> None:
        """Before b10011, neither an erase nor a restore does; only a prompt read from its start."""
        self.erase()
        self.read(stray_token())

    def restore(self, snapshots: Snapshots, tokens: Tokens) -> bool:
        self._require_ours()
        if not snapshots.restore(self.number, tokens):
            return False
        if not self._is_ours():
            # Before b10011 the client's checkpoints would now pass for this prefix's, and change answers.
            self._erase()
            raise SlotTakenError
        return True

    def _erase(self) -> None:
        with contextlib.suppress(RefusedError):  # with a projector, every slot action is refused
            self._api.erase_slot(self.number)

    def _is_ours(self) -> bool:
        state = self._api.slots()[self.number]
        return not state.busy and (state.last_used_by_us or not state.used)

    def _require_ours(self) -> None:
        if not self._is_ours():
            raise SlotTakenError
