"""Measure the memory that a server could have now."""

import sys
from collections.abc import Iterator, Sequence

from llmhelper.builds.build import Build
from llmhelper.hardware.device import Device
from llmhelper.hardware.host import detect_host
from llmhelper.plan.room import Room, Tenant, room_left
from llmhelper.server.process import resident_memory
from llmhelper.supervisor.client import ManagedServer, all_servers


def measure_room(server: ManagedServer, build: Build, devices: Sequence[Device]) -> Room:
    """As though whatever runs under this server's name had already stopped."""
    record = server.record()
    # A running supervisor starts the next server too, within its own limits: a service's, say.
    parent = record.supervisor.pid if record and record.supervisor and record.supervisor.alive else None
    return room_left(detect_host(parent=parent), build.gpus, devices, list(_tenants(server)))


def _unmapped(server: ManagedServer) -> int:
    """On Linux a gateway's cache lies in shared memory, which no process's resident size counts."""
    gateway = server.status().gateway if sys.platform == "linux" else None
    return gateway.memory_bytes if gateway else 0


def _tenants(server: ManagedServer) -> Iterator[Tenant]:
    for each in all_servers(server.home):
        if (record := each.record()) and record.is_live and record.status.memory:
            yield Tenant(
                name=each.name,
                memory=record.status.memory,
                resident=(resident_memory(record.supervisor) or resident_memory(record.server)) + _unmapped(each),
                is_loaded=record.status.state != "starting",
                is_replaced=each.name == server.name,
            )
