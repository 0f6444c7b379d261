"""The gateway as the supervisor sees it. Until a profile asks for one, every method does nothing."""

from typing import TYPE_CHECKING, Any

from llmhelper.cache.loaded import LoadedWeights
from llmhelper.errors import LlmhelperError
from llmhelper.server.death import Death
from llmhelper.status import GatewayStatus
from llmhelper.supervisor.launch import Launch

if TYPE_CHECKING:
    from llmhelper.gateway.listener import Listener
    from llmhelper.gateway.steering import Steering


class Front:
    def __init__(self, descriptors: int) -> None:
        """`descriptors` is the most files that this process may have open."""
        self._descriptors = descriptors
        self._listener: Listener | None = None
        self._is_wanted = False

    @property
    def requests_inside(self) -> int:
        """Those that were let through to the server, or wait for one of its slots."""
        return self._listener.door.inside if self._listener else 0

    @property
    def requests_waiting(self) -> int:
        return self._listener.proxy.unsteered if self._listener else 0

    def adopt(self, launch: Launch) -> None:
        """Listen for this launch, or leave its port to its server. Raises OSError if the port is taken."""
        self._is_wanted = launch.profile.gateway
        if self._is_wanted and not self._listener:
            from llmhelper.gateway.listener import Listener

            self._listener = Listener()
        if self._listener:
            from llmhelper.gateway.admission import Keys
            from llmhelper.gateway.connections import connection_cap
            from llmhelper.gateway.proxy import Rules

            door, patience = self._listener.door, launch.patience
            door.most_held, door.hold_s = patience.most_held, patience.hold_s
            self._listener.acceptor.cap = connection_cap(self._descriptors, patience.most_held)
            self._listener.proxy.rules = Rules(Keys(launch.api_keys), launch.cache.plan.context)
            self._listener.listen((launch.record.host, launch.record.port) if self._is_wanted else None)

    def hold(self) -> None:
        if self._listener:
            self._listener.hold()

    def suspects_a_request(self, death: Death) -> bool:
        """Tell the gateway of a death. Whether a request may have caused it, and so will not be sent again."""
        if not (self._listener and death.is_crash):
            return False
        was_busy = self.requests_inside > 0
        return self._listener.proxy.quarantine.note_crash(out_of_memory=death.out_of_memory) or was_busy

    def pardon_requests(self) -> None:
        if self._listener:
            self._listener.proxy.quarantine.pardon()

    def open(self, launch: Launch, steering: "Steering | None", weights: LoadedWeights) -> None:
        """After a switch to a profile with no gateway, this still serves those who were held or are connected."""
        if self._listener:
            from llmhelper.gateway.door import Backend

            origin = launch.url.removesuffix(launch.api_prefix)
            self._listener.open(Backend(origin, launch.api_prefix, steering, weights if self._is_wanted else None))

    def refuse(self, why: str) -> None:
        if self._listener:
            self._listener.refuse(why)

    def close(self) -> None:
        if self._listener:
            self._listener.close()

    def record(self, timeout_s: float) -> dict[str, Any] | None:
        if not (self._listener and self._is_wanted):
            raise LlmhelperError("This server has no gateway.", "Run the command again.")
        from llmhelper.gateway.recording import Recorder

        recorder, taps = Recorder(), self._listener.proxy.taps
        taps.append(recorder.see)
        try:
            return recorder.wait(timeout_s)
        finally:
            taps.remove(recorder.see)

    def status(self, steering: "Steering | None") -> GatewayStatus | None:
        if not (self._listener and self._is_wanted):
            return None
        if steering is None:
            return GatewayStatus(self._listener.door.held)
        catalog = steering.catalog
        in_memory = catalog.memory.used
        return GatewayStatus(
            held_requests=self._listener.door.held,
            steers=True,
            snapshots=len(catalog.entries),
            memory_bytes=in_memory,
            disk_bytes=max(0, sum(entry.size for entry in catalog.entries) - in_memory),
            written_today_bytes=catalog.allowance.used(),
        )
