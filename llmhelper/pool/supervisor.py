"""A pool's supervisor: it keeps the router up, and the router's workers true to the members. It is its own process."""

import contextlib
import json
import os
import pickle
import secrets
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from llmhelper.errors import LlmhelperError
from llmhelper.files import open_private_log
from llmhelper.home import Home
from llmhelper.pool.members import Member, fetch
from llmhelper.pool.names import ANY_MODEL, Named, names_of
from llmhelper.pool.settings import router_arguments
from llmhelper.pool.state import PoolRequest, PoolState, load_request
from llmhelper.pool.workers import Workers, member_of, workers_for
from llmhelper.server.address import LOOPBACK, USUAL_MODEL, free_port, url_of
from llmhelper.server.process import ProcessId, detached
from llmhelper.shortage import warning_only
from llmhelper.supervisor.patience import STOP_DRAIN_S
from llmhelper.units import MIB

LOG = "router.log"
_HURRIED_S, _LOOK_S, _NAMES_S = 0.02, 0.25, 3
_HURRIED_FOR_S, _HANG_S = 3, 30
_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _STEADY_S = 0.1, 30, 60
_LOG_LIMIT = 16 * MIB


@dataclass(frozen=True)
class PoolLaunch:
    """Passed over a pipe, and never stored: it holds the members' key."""

    home: Home
    folder: Path
    request: PoolRequest
    state: PoolState
    slots: int
    key: str | None = field(repr=False)


class PoolSupervisor:
    """It alone writes the pool's state, and only commands write its request."""

    def __init__(self, launch: PoolLaunch) -> None:
        self._launch, self._state, self._names = launch, launch.state, dict(launch.state.names)
        self._drained, self._is_stopping, self._has_served = launch.request.drained, False, False

    def run(self) -> None:
        """Until SIGTERM. A router that has served is started again however often it dies."""
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_is_stopping", True))
        threading.Thread(target=self._follow_names, daemon=True).start()
        pause_s = _FIRST_PAUSE_S
        while not self._is_stopping:
            began = time.monotonic()
            with warning_only("The router was not started"):
                self._run_router()
            if self._is_stopping or not self._has_served:
                return
            self._update(restarts=self._state.restarts + 1, routed=[])
            pause_s = _FIRST_PAUSE_S if time.monotonic() - began > _STEADY_S else min(2 * pause_s, _LONGEST_PAUSE_S)
            deadline = time.monotonic() + pause_s
            while time.monotonic() < deadline and not self._is_stopping:
                time.sleep(_HURRIED_S)

    def _run_router(self) -> None:
        request, admin_key, metrics_port = self._launch.request, secrets.token_hex(32), free_port()
        child = self._spawn(router_arguments(request.host, request.port, metrics_port, self._launch.slots, admin_key))
        router, began = ProcessId.of(child.pid), time.monotonic()
        answered_at = began
        try:
            self._update(router=router, metrics_url=url_of(LOOPBACK, metrics_port, "/metrics"))
            with contextlib.closing(Workers(self._state.url, admin_key)) as workers:
                while child.poll() is None and not self._is_stopping and time.monotonic() - answered_at < _HANG_S:
                    answered_at = time.monotonic() if self._tend(workers) else answered_at
                    is_new = not self._state.routed and time.monotonic() - began < _HURRIED_FOR_S
                    time.sleep(_HURRIED_S if is_new else _LOOK_S)
        finally:
            router.end(STOP_DRAIN_S if self._is_stopping else 0)
            child.wait()

    def _tend(self, workers: Workers) -> bool:
        """Returns whether the router answers."""
        with contextlib.suppress(LlmhelperError, OSError):
            self._drained = request.drained if (request := load_request(self._launch.folder)) else self._drained
            if (log := self._launch.folder / LOG).stat().st_size > _LOG_LIMIT:
                os.truncate(log, 0)
        names = self._names.copy()
        serving = {url: models for url, models in names.items() if url not in self._drained}
        if (routed := workers.bring_to(workers_for(serving, self._state.model == USUAL_MODEL))) is None:
            return False
        self._has_served = True
        self._update(names=names, routed=sorted(set(map(member_of, routed))))
        return True

    def _follow_names(self) -> None:
        """A member that is down keeps its last names."""

        def follow(member: Member) -> None:
            with contextlib.suppress(LlmhelperError, OSError):
                if names := names_of(member, self._launch.home, self._launch.key):
                    self._names[member.url] = names
                elif member.url not in self._names and fetch(f"{member.url}/health") is not None:
                    self._names[member.url] = [Named(ANY_MODEL)]

        with ThreadPoolExecutor(16) as threads:
            while not self._is_stopping:
                list(threads.map(follow, self._state.members))
                time.sleep(_NAMES_S)

    def _update(self, **changes: Any) -> None:
        if (state := replace(self._state, **changes)) != self._state:
            self._state = state
            with warning_only("The pool's state was not saved"):
                state.save(self._launch.folder)

    def _spawn(self, arguments: list[str]) -> subprocess.Popen[bytes]:
        # Prompts must not go to a proxy.
        environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        with open_private_log(self._launch.folder / LOG) as log:
            command = [sys.executable, "-P", "-m", "llmhelper.pool.router"]
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment, **detached()
            )
        assert child.stdin is not None
        with contextlib.suppress(BrokenPipeError), child.stdin:
            child.stdin.write(json.dumps(arguments).encode())
        return child


def spawn_supervisor(launch: PoolLaunch) -> ProcessId:
    """It starts nothing until it is on record."""
    (launch.folder / LOG).unlink(missing_ok=True)
    with open_private_log(launch.folder / LOG) as log:
        command = [sys.executable, "-P", "-m", "llmhelper.pool"]
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=launch.folder, **detached()
        )
    assert child.stdin is not None
    supervisor = ProcessId.of(child.pid)
    with contextlib.suppress(BrokenPipeError), child.stdin:
        (state := replace(launch.state, supervisor=supervisor)).save(launch.folder)
        pickle.dump(replace(launch, state=state), child.stdin)
    return supervisor
