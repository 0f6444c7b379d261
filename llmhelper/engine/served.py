"""One running server's cache: its API, its plan, its log, and the way to its snapshots."""

import contextlib
from collections.abc import Callable

from llmhelper.digests import digest_of
from llmhelper.engine.setup import CacheSetup
from llmhelper.errors import LlmhelperError
from llmhelper.server.api import ServerApi
from llmhelper.server.log import ServerLog
from llmhelper.snapshots.loaded import LoadedWeights
from llmhelper.snapshots.store import LIMIT_VARIABLE
from llmhelper.snapshots.transfer import SlotTransfer


class NoSnapshotsError(LlmhelperError):
    def __init__(self, message: str, *, is_surprise: bool) -> None:
        super().__init__(message)
        self.is_surprise = is_surprise


class ServedCache:
    def __init__(
        self,
        api: ServerApi,
        setup: CacheSetup,
        log: ServerLog,
        weights: LoadedWeights,
        client_requests: Callable[[], int],
        read_speed: Callable[[], float | None],
    ) -> None:
        """`client_requests` tells how many requests the server has answered for others; `read_speed`, in tokens
        a second, how fast it has been seen to read.
        """
        self.weights, self.read_speed = weights, read_speed
        self.api, self.setup, self.plan, self.log, self.client_requests = api, setup, setup.plan, log, client_requests
        self.needs_checkpoints = setup.plan.footprint.shape.kind != "attention"

    def snapshots(self) -> SlotTransfer:
        setup, footprint = self.setup, self.plan.footprint
        with contextlib.suppress(OSError):
            setup.store.trim()
        expected = {
            f"{LIMIT_VARIABLE} is 0.": not setup.store.limit,
            "The server downloads weights that llmhelper cannot see.": setup.identity is None,
            # The file holds one window, and a chat that parts inside it would get another answer.
            "With --swa-full a restored slot can change answers.": footprint.swa_full,
            "This model has both a window and a state.": footprint.shape.window and footprint.shape.state_bytes,
        }
        if reason := next((reason for reason, applies in expected.items() if applies), None):
            raise NoSnapshotsError(reason, is_surprise=False)
        assert setup.identity is not None
        if not self.weights.are_sound():
            changed = f"{self.weights.changed} has changed on disk: snapshots are off until a restart."
            raise NoSnapshotsError(changed, is_surprise=False)  # `status` says so already
        properties = self.api.get("/props")
        if any(properties.get("modalities", {}).values()):
            refused = "With a projector loaded the server refuses snapshots, so each start reads the prefixes."
            raise NoSnapshotsError(refused, is_surprise=True)
        # Any client may rescale an adapter while the server runs.
        identity = digest_of([setup.identity.digest, properties.get("build_info"), self.api.get("/lora-adapters")])
        return SlotTransfer(
            self.api, setup.store, setup.exchange, identity, footprint.shape.window, self.weights.are_sound
        )

    def snapshots_of_chats(self) -> SlotTransfer:
        snapshots = self.snapshots()
        if self.api.get("/lora-adapters"):
            # A slot file does not record the scales that its request chose.
            raise NoSnapshotsError("With adapters loaded, a restored chat could change answers.", is_surprise=False)
        return snapshots

    def snapshots_if_any(self, warnings: list[str]) -> SlotTransfer | None:
        try:
            return self.snapshots()
        except NoSnapshotsError as error:
            warnings += [error.message] if error.is_surprise else []
            return None
