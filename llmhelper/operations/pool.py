"""Start, watch and stop a pool."""

import importlib.util
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.files import locked, open_private_log
from llmhelper.home import Home
from llmhelper.plan.memory import MOST_AUTO_SLOTS
from llmhelper.pool.members import Member, MemberStatus, common_model, fetch, member_from, member_status
from llmhelper.pool.settings import ANY_MODEL, router_arguments
from llmhelper.pool.state import PoolState, forget_state, load_state
from llmhelper.progress import Progress
from llmhelper.server.address import LOOPBACK, USUAL_MODEL, check_can_listen, free_port, is_loopback, url_of
from llmhelper.server.process import ProcessId, detached, terminated_as_interrupted
from llmhelper.supervisor.patience import STOP_DRAIN_S

_LOG, _START_S = "router.log", 60


@dataclass(frozen=True)
class PoolReuse:
    """Of the members whose figures are known."""

    reused_tokens: int = 0
    read_tokens: int = 0
    unknown_members: int = 0


@dataclass(frozen=True)
class PoolStatus:
    name: str
    running: bool = False
    url: str | None = None
    model: str | None = None
    """What clients must ask for."""
    pid: int | None = None
    metrics_url: str | None = None
    members: list[MemberStatus] = field(default_factory=list)
    reuse: PoolReuse = PoolReuse()
    warnings: list[str] = field(default_factory=list)


def start_pool(
    home: Home, name: str, written: Sequence[str], host: str, port: int, metrics_port: int | None, progress: Progress
) -> PoolStatus:
    """Returns once the router serves. A member that is down joins when it comes up."""
    folder, members = home.pool(name), list(dict.fromkeys(member_from(each, home, metrics_port) for each in written))
    url = url_of(host, port)
    if url in {member.url for member in members}:
        raise BadInputError(f"{url} is both the pool's address and a member's.", "Give the pool another `--port`.")
    if importlib.util.find_spec("smg") is None:
        raise LlmhelperError("A pool needs smg, which is not installed.", "In the clone: `uv tool install '.[pool]'`.")
    with locked(folder / "command.lock", progress):
        if (state := load_state(folder)) and state.router.alive:
            if (state.url, state.members) == (url, members):
                return pool_status(home, name)
            raise LlmhelperError(f"Another pool of this name runs at {state.url}.", "Run `llmhelper pool stop` first.")
        check_can_listen(host, port)
        progress("Asking the members")
        statuses = _statuses(members, home)
        if not any(each.healthy for each in statuses):
            raise LlmhelperError("No member answers /health.", "Start one, with a `host` that this machine can reach.")
        own_metrics, slots = free_port(), min(each.slots or MOST_AUTO_SLOTS for each in statuses)
        progress("Starting the router")
        model, urls = common_model(members), [each.url for each in members]
        router = _spawn(folder, router_arguments(urls, host, port, own_metrics, slots, model))
        PoolState(
            url, USUAL_MODEL if model else ANY_MODEL, url_of(LOOPBACK, own_metrics, "/metrics"), members, router
        ).save(folder)
        _wait_until_serving(router, url, sum(each.healthy for each in statuses), folder)
    exposed = f"Anyone who can reach {host} can use each member that has no `api_key_file`."
    return replace(pool_status(home, name), warnings=[] if is_loopback(host) else [exposed])


def pool_status(home: Home, name: str) -> PoolStatus:
    state = load_state(home.pool(name))
    if state is None or not state.router.alive:
        return PoolStatus(name)
    members = _statuses(state.members, home)
    reused, read = sum(each.reused_tokens or 0 for each in members), sum(each.read_tokens or 0 for each in members)
    reuse = PoolReuse(reused, read, sum(each.read_tokens is None for each in members))
    return PoolStatus(name, True, state.url, state.model, state.router.pid, state.metrics_url, members, reuse)


def stop_pool(home: Home, name: str, progress: Progress) -> PoolStatus:
    """The members go on running."""
    if (folder := home.pool(name)).exists():
        with locked(folder / "command.lock", progress):
            if (state := load_state(folder)) and not state.router.end(STOP_DRAIN_S):
                raise LlmhelperError(f"The router (pid {state.router.pid}) has survived SIGKILL.")
            forget_state(folder)
    return PoolStatus(name)


def attend_pool(home: Home, name: str, progress: Progress) -> None:
    """Wait for a signal or `pool stop`. It fails if the router dies, so that a service manager starts it again."""
    folder = home.pool(name)
    state = load_state(folder)
    try:
        with terminated_as_interrupted():
            while state and state.router.alive:
                time.sleep(0.2)
    except KeyboardInterrupt:
        stop_pool(home, name, progress)
    with locked(folder / "command.lock", progress):
        if state and load_state(folder) == state:
            raise LlmhelperError("The router has ended.", f"See {folder / _LOG}.")


def _statuses(members: list[Member], home: Home) -> list[MemberStatus]:
    with ThreadPoolExecutor(len(members)) as threads:
        return list(threads.map(lambda member: member_status(member, home), members))


def _spawn(folder: Path, arguments: list[str]) -> ProcessId:
    # Prompts must not go to a proxy.
    environment = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    (folder / _LOG).unlink(missing_ok=True)
    with open_private_log(folder / _LOG) as log:
        command = [sys.executable, "-P", "-m", "llmhelper.pool.router"]
        child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=folder, env=environment, **detached()
        )
    assert child.stdin is not None
    with child.stdin:
        child.stdin.write(json.dumps(arguments).encode())
    return ProcessId.of(child.pid)


def _wait_until_serving(router: ProcessId, url: str, members: int, folder: Path) -> None:
    """With all those that are up, or the first chats would all be taught to go to one."""
    deadline, joined = time.monotonic() + _START_S, 0
    while joined < members and router.alive and time.monotonic() < deadline:
        time.sleep(0.1)
        joined = json.loads(fetch(f"{url}/readiness") or "{}").get("healthy_workers", 0)
    if not joined:
        router.end(grace_s=0)
        raise LlmhelperError("The router did not start serving.", f"See {folder / _LOG}.")
