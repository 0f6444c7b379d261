"""A network namespace for a workspace's commands, so that it reaches nothing of another's but by the network."""

import contextlib
import os
import subprocess
from pathlib import Path

from tests.support.workspace import eventually


def _succeeds(*command):
    with contextlib.suppress(FileNotFoundError):
        return subprocess.run(list(map(str, command)), capture_output=True).returncode == 0
    return False


def can_make_namespaces():
    return _succeeds("unshare", "--net", "ip", "link", "add", "one", "type", "veth", "peer", "name", "two")


@contextlib.contextmanager
def own_network(workspace):
    """Yields the workspace's address, which is from the range that is set aside for tests."""
    with subprocess.Popen(["unshare", "--net", "sleep", "infinity"]) as holder:
        pid, usual = holder.pid, workspace.command
        network, last = f"198.18.{pid >> 6 & 255}", (pid & 63) * 4
        outer, inner, inside = f"{network}.{last + 1}", f"{network}.{last + 2}", ["nsenter", f"--target={pid}", "--net"]
        try:
            eventually(lambda: Path(f"/proc/{pid}/ns/net").readlink() != Path(f"/proc/{os.getpid()}/ns/net").readlink())
            for command in (
                ["ip", "link", "add", f"lh{pid}", "type", "veth", "peer", "name", "eth0", "netns", pid],
                ["ip", "address", "add", f"{outer}/30", "dev", f"lh{pid}"],
                ["ip", "link", "set", f"lh{pid}", "up"],
                [*inside, "ip", "address", "add", f"{inner}/30", "dev", "eth0"],
                [*inside, "ip", "link", "set", "eth0", "up"],
                [*inside, "ip", "link", "set", "lo", "up"],
            ):
                assert _succeeds(*command), command
            workspace.command = [*inside, *usual]
            try:
                yield inner
            finally:
                workspace.run("stop", expect=None)
        finally:
            workspace.command = usual
            holder.kill()
