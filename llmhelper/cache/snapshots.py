"""Move snapshots between the store and a server's slots. No bad file reaches either."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from llmhelper.cache.cuts import Tokens
from llmhelper.cache.slot_file import starts_with
from llmhelper.cache.store import LIMIT_VARIABLE, SnapshotStore
from llmhelper.cache.window import make_reusable
from llmhelper.digests import digest_of
from llmhelper.errors import LlmhelperError
from llmhelper.files import private_folder
from llmhelper.server.api import RefusedError, ServerApi
from llmhelper.units import format_size


class NotSavedError(LlmhelperError):
    pass


class Snapshots:
    """Any client may ask the server to read or write its exchange folder, so the store lies elsewhere."""

    def __init__(self, api: ServerApi, store: SnapshotStore, exchange: Path, identity: str, window: int = 0) -> None:
        self._api, self._store, self._exchange, self._window = api, store, exchange, window
        self.identity = identity
        self.problems: set[str] = set()

    def restore(self, slot: int, key: str, check_out: Callable[[str, Path], bool] | None = None) -> int:
        """Returns the number of tokens restored. `check_out` stands in for the store's."""
        try:
            with self.transit() as file:
                return self._load(slot, file, key) if (check_out or self._store.check_out)(key, file) else 0
        except RefusedError:
            return 0
        except OSError as error:
            self.problems.add(f"A snapshot could not be read: {error.strerror}.")
            return 0

    def save(self, slot: int, tokens: Tokens) -> bool:
        """Store the slot, if it holds exactly these tokens."""
        try:
            self.save_key(slot, self.key_of(tokens), lambda file: starts_with(file, (len(tokens), *tokens)))
        except NotSavedError as error:
            self.problems.add(f"The next start must read a prefix again, as its snapshot was not saved: {error}")
            return False
        return True

    def save_key(self, slot: int, key: str, is_wanted: Callable[[Path], bool] = lambda file: True) -> int:
        """Returns the number of tokens saved."""

        def keep(file: Path) -> None:
            size = file.stat().st_size
            if not self._store.check_in(key, file):
                raise NotSavedError(f"at {format_size(size)} it is over {LIMIT_VARIABLE}.")

        return self.save_with(slot, is_wanted, keep)

    def save_with(self, slot: int, is_wanted: Callable[[Path], bool], keep: Callable[[Path], None]) -> int:
        """`keep` gets the file only if it is whole, wanted and fit to restore."""
        try:
            with self.transit() as file:
                tokens, written = self._api.save_slot(slot, file.name)
                # A save can report success with nothing written.
                if not written or not file.is_file() or file.stat().st_size != written:
                    raise NotSavedError("the server did not write all of it; is the disk full?")
                if not (tokens and is_wanted(file)):
                    raise NotSavedError("a client took its slot first." if tokens else "the slot is empty.")
                if self._window and not make_reusable(file, self._window):
                    raise NotSavedError("this build's files for a sliding window are not known to restore.")
                keep(file)
                return tokens
        except RefusedError as refusal:
            raise NotSavedError(f"the server refused: {refusal.message}.") from None
        except OSError as error:
            raise NotSavedError(f"{error.strerror}.") from None

    def extends(self, key: str, tokens: Tokens) -> bool:
        """Whether a stored slot begins with these tokens."""
        file = self._store.file_of(key)
        with contextlib.suppress(OSError):
            return file is not None and starts_with(file, tokens)
        return False

    def _load(self, slot: int, file: Path, key: str) -> int:
        try:
            return self._api.restore_slot(slot, file.name)
        except LlmhelperError:
            # Whether the server refused the file or died of it, it must not be offered again.
            self._store.discard(key)
            raise

    def key_of(self, tokens: Tokens) -> str:
        return digest_of([self.identity, tokens])

    @contextlib.contextmanager
    def transit(self) -> Iterator[Path]:
        file = private_folder(self._exchange) / f"{secrets.token_hex(16)}.transit"
        try:
            yield file
        finally:
            file.unlink(missing_ok=True)
