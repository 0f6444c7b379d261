"""Move snapshots between the store and a server's slots. No bad file reaches either."""

import contextlib
import secrets
from array import array
from collections.abc import Iterator
from pathlib import Path

from llmhelper.cache.cuts import Tokens
from llmhelper.cache.store import LIMIT_VARIABLE, SnapshotStore
from llmhelper.digests import digest_of
from llmhelper.errors import LlmhelperError
from llmhelper.files import private_folder
from llmhelper.server.api import RefusedError, ServerApi
from llmhelper.units import format_size

# A slot file's tokens follow a header of a few words.
_LONGEST_HEADER = 256


class Snapshots:
    """Any client may ask the server to read or write its exchange folder, so the store lies elsewhere."""

    def __init__(self, api: ServerApi, store: SnapshotStore, exchange: Path, identity: str) -> None:
        self._api, self._store, self._exchange, self._identity = api, store, exchange, identity
        self.problems: set[str] = set()

    def restore(self, slot: int, tokens: Tokens) -> bool:
        """True if the slot now holds exactly these tokens. Otherwise it holds nothing of use."""
        key = self._key(tokens)
        try:
            with self._transit() as file:
                return self._store.check_out(key, file) and self._load(slot, file, key) == len(tokens)
        except RefusedError:
            return False
        except OSError as error:
            self.problems.add(f"A snapshot could not be read: {error.strerror}.")
            return False

    def save(self, slot: int, tokens: Tokens) -> bool:
        """Store the slot, if it holds exactly these tokens."""
        try:
            with self._transit() as file:
                written = self._api.save_slot(slot, file.name)
                # A save can report success with nothing written.
                if not written or not file.is_file() or file.stat().st_size != written:
                    problem = "the server did not write all of it; is the disk full?"
                elif not _holds(file, tokens):
                    problem = "a client took its slot first."
                elif self._store.check_in(self._key(tokens), file):
                    return True
                else:
                    problem = f"at {format_size(written)} it is over {LIMIT_VARIABLE}."
        except RefusedError as refusal:
            problem = f"the server refused: {refusal.message}."
        except OSError as error:
            problem = f"{error.strerror}."
        self.problems.add(f"The next start must read a prefix again, as its snapshot was not saved: {problem}")
        return False

    def _load(self, slot: int, file: Path, key: str) -> int:
        try:
            return self._api.restore_slot(slot, file.name)
        except LlmhelperError:
            # Whether the server refused the file or died of it, it must not be offered again.
            self._store.discard(key)
            raise

    def _key(self, tokens: Tokens) -> str:
        return digest_of([self._identity, tokens])

    @contextlib.contextmanager
    def _transit(self) -> Iterator[Path]:
        file = private_folder(self._exchange) / f"{secrets.token_hex(16)}.transit"
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)


def _holds(file: Path, tokens: Tokens) -> bool:
    counted = array("i", (len(tokens), *tokens)).tobytes()
    with file.open("rb") as opened:
        return counted in opened.read(len(counted) + _LONGEST_HEADER)
