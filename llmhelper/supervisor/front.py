"""The gateway as the supervisor sees it. Until a profile asks for one, every method does nothing."""

from typing import TYPE_CHECKING, Any

from llmhelper.errors import LlmhelperError
from llmhelper.profile.arguments import number_after, value_of
from llmhelper.server.death import Death
from llmhelper.snapshots.loaded import LoadedWeights
from llmhelper.snapshots.snapshot import Tier
from llmhelper.status import GatewayStatus
from llmhelper.supervisor.launch import Launch

if TYPE_CHECKING:
    import asyncio

    from llmhelper.engine.managed.manager import CacheManager
    from llmhelper.gateway.listener import Listener

_SERVERS_OWN_PING_S = 30


class Front:
    def __init__(self, descriptors: int) -> None:
        """`descriptors` is the most files that this process may have open."""
        self._descriptors = descriptors
        self._listener: Listener | None = None
        self._is_wanted = False

    @property
    def requests_inside(self) -> int:
        """The requests that were let through to the server, or wait for one of its slots."""
        return self._listener.admission.inside if self._listener else 0

    @property
    def queued(self) -> int:
        """The requests that wait for a slot of a server which keeps its own cache."""
        backend = self._listener and self._listener.admission.backend
        return backend.queue.waiting if backend and backend.queue else 0

    def loop(self) -> "asyncio.AbstractEventLoop":
        """The gateway's event loop, once a launch with a gateway has been adopted."""
        assert self._listener is not None
        return self._listener.loop

    def adopt(self, launch: Launch) -> None:
        """Listen for this launch, or leave its port to its server. Raises OSError if the port is taken."""
        self._is_wanted = launch.profile.gateway
        if self._is_wanted and not self._listener:
            from llmhelper.gateway.listener import Listener

            self._listener = Listener()
        if self._listener:
            from llmhelper.gateway.checks import Keys
            from llmhelper.gateway.connections import connection_cap
            from llmhelper.gateway.proxy import Rules

            admission, patience = self._listener.admission, launch.patience
            admission.most_held, admission.hold_s = patience.most_held, patience.hold_s
            self._listener.acceptor.cap = connection_cap(self._descriptors, patience.most_held)
            self._listener.proxy.rules = Rules(
                Keys(launch.api_keys),
                launch.cache.plan.longest_prompt,
                launch.api_prefix,
                ping_s=number_after(launch.profile.all_args, "--sse-ping-interval", _SERVERS_OWN_PING_S),
                cors_origins=value_of(launch.profile.all_args, "--cors-origins") or "*",
            )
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

    def open(self, launch: Launch, manager: "CacheManager | None", weights: LoadedWeights) -> None:
        """Let requests through. After a switch to no gateway, those that are held or connected are still served."""
        if self._listener:
            from llmhelper.engine.managed.queueing import SlotQueue
            from llmhelper.gateway.admission import Backend

            origin = launch.url.removesuffix(launch.api_prefix)
            queue = SlotQueue(launch.cache.plan.slots) if self._is_wanted and manager is None else None
            self._listener.open(
                Backend(origin, launch.api_prefix, manager, weights if self._is_wanted else None, queue)
            )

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

    def status(self, manager: "CacheManager | None") -> GatewayStatus | None:
        if not (self._listener and self._is_wanted):
            return None
        if manager is None:
            return GatewayStatus(self._listener.admission.held)
        in_memory = manager.tiers.memory.used
        return GatewayStatus(
            held_requests=self._listener.admission.held,
            steers=True,
            snapshots=len(manager.index.snapshots),
            memory_bytes=in_memory,
            disk_bytes=manager.index.bytes_in(Tier.DISK),
            written_today_bytes=manager.tiers.budget.used(),
        )
