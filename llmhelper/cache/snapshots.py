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
from llmhelper.server.api import BrokenOffError, RefusedError, ServerApi
from llmhelper.shortage import warn_of
from llmhelper.units import format_size


class NotSavedError(LlmhelperError):
    pass


class NotNowError(Exception):
    """A snapshot could not be restored, though nothing is wrong with it."""


class Snapshots:
    """Any client may ask the server to read or write its exchange folder, so the store lies elsewhere."""

    def __init__(
        self,
        api: ServerApi,
        store: SnapshotStore,
        exchange: Path,
        identity: str,
        window: int = 0,
        has_its_weights: Callable[[], bool] = lambda: True,
    ) -> None:
        """`has_its_weights` tells whether the server still runs the weights that `identity` stands for."""
        self._api, self._store, self._exchange, self._window = api, store, exchange, window
        self.identity, self._has_its_weights = identity, has_its_weights
        self.problems: set[str] = set()

    def restore(self, slot: int, key: str) -> int:
        """Returns the number of tokens restored."""
        with contextlib.suppress(NotNowError):
            return self.restore_with(slot, key, self._store.check_out)
        return 0

    def restore_with(self, slot: int, key: str, check_out: Callable[[str, Path], bool]) -> int:
        """Returns the number of tokens restored, which is 0 for a snapshot that is gone or useless."""
        try:
            with self.transit() as file:
                restored = self._load(slot, file, key) if check_out(key, file) else 0
        except RefusedError:
            return 0
        except OSError as error:
            warn_of(error, "A snapshot was not restored")
            raise NotNowError from None
        # Asked only now, since the restore itself may have woken the server, with other weights.
        if not self._has_its_weights():
            self._api.erase_slot(slot)
            raise NotNowError
        return restored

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
                raise NotSavedError(f"at {format_size(size)} it is over what {LIMIT_VARIABLE} leaves.")

        return self.save_with(slot, is_wanted, keep)

    def save_with(self, slot: int, is_wanted: Callable[[Path], bool], keep: Callable[[Path], None]) -> int:
        """`keep` gets the file only if it is whole, wanted and fit to restore."""
        try:
            with self.transit() as file:
                tokens, written = self._api.save_slot(slot, file.name)
                # A save can report success with nothing written.
                if not written or not file.is_file() or file.stat().st_size != written:
                    raise NotSavedError("the server did not write all of it; is the disk full?")
                if not self._has_its_weights():
                    raise NotSavedError("the weights have changed on disk.")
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
        except (RefusedError, BrokenOffError):
            # Whether the server refused the file or died of it, it must not be offered again unasked.
            self._store.evict(key)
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
