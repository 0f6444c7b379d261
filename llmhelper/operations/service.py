"""A systemd unit or a launchd agent around `start --foreground`."""

import getpass
import os
import plistlib
import re
import shlex
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.files import private_folder, replacing
from llmhelper.hardware.tools import output_of
from llmhelper.operations.lifecycle import request_for
from llmhelper.operations.prepare import read_inputs
from llmhelper.supervisor.client import ManagedServer

# Set in a launchd agent. launchd starts again whatever exits with a failure, and cannot tell one from another.
LAUNCHD_VARIABLE = "LLMHELPER_UNDER_LAUNCHD"
_MARK = "Written by `llmhelper service install`."
# A service has none of a shell's variables. Secrets are left out: a unit file is no place for them.
_CARRIED = re.compile(
    r"LLMHELPER_(?!SUPERVISOR|API_KEY|UNDER_LAUNCHD)\w+|PATH|HF_HOME|HF_HUB_CACHE|XDG_(CONFIG|DATA|CACHE|STATE)_HOME"
)
# Time to let requests finish, and to save their slots.
_STOP_TIMEOUT_S = 180
_UNIT = """\
# {mark}
[Unit]
Description=llama-server {name}, kept warm by llmhelper
Wants=network-online.target
After=network-online.target

[Service]
Type=notify
ExecStart={command}
{settings}
# The first start may download and compile. A stalled one is noticed by llmhelper itself.
TimeoutStartSec=infinity
TimeoutStopSec={stop_timeout}
# The supervisor saves the slots before it ends the server, and restarts one that was killed for memory.
KillMode=mixed
OOMPolicy=continue
Restart=on-failure
RestartSec=30
RestartPreventExitStatus=2
UMask=0077

[Install]
WantedBy={target}
"""


@dataclass(frozen=True)
class Service:
    manager: str
    label: str
    path: str
    text: str = ""
    installed: bool = False
    next_steps: list[str] = field(default_factory=list)


def show_service(server: ManagedServer, profile: str | None, port: int | None, system: bool) -> Service:
    """The one that is installed, unless a profile or a port asks for another."""
    service = _place(server, system)
    if Path(service.path).is_file() and profile is None and port is None:
        return replace(service, text=Path(service.path).read_text(encoding="utf-8", errors="replace"), installed=True)
    return replace(service, text=_text(server, service, profile, port, system))


def install_service(server: ManagedServer, profile: str | None, port: int | None, system: bool) -> Service:
    """It is enabled for the next boot or login, and not started."""
    service = _place(server, system)
    text, path = _text(server, service, profile, port, system), _ours(service)
    if not system:  # a folder that root made would be closed to the service's user
        private_folder(server.folder)
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="surrogateescape")
        scratch.chmod(0o644)
    steps = [f"llmhelper stop --name {server.name}"] if server.status().running else []
    if os.environ.get("LLAMA_API_KEY"):
        steps.insert(0, "# LLAMA_API_KEY does not reach the service. Give its profile an `api_key_file`.")
    if service.manager == "launchd":
        steps.append(shlex.join(["launchctl", "bootstrap", _domain(system), service.path]))
    else:
        steps += _run_or_leave(_systemctl(system, "daemon-reload"), _systemctl(system, "enable", service.label))
        steps.append(shlex.join(_systemctl(system, "start", service.label)))
        steps += [] if system else ["loginctl enable-linger  # to start it at boot, and keep it after logout"]
    return replace(service, text=text, installed=True, next_steps=steps)


def remove_service(server: ManagedServer, system: bool) -> Service:
    """A running service is stopped."""
    service = _place(server, system)
    if not _ours(service).is_file():
        raise LlmhelperError(f"There is no {service.path}.", "Check `--name` and `--system`.")
    if service.manager == "launchd":
        output_of("launchctl", "bootout", f"{_domain(system)}/{service.label}")  # it fails if none is loaded
        steps = []
    else:
        steps = _run_or_leave(_systemctl(system, "disable", "--now", "--no-block", service.label))
    Path(service.path).unlink()
    if service.manager == "systemd":
        steps += _run_or_leave(_systemctl(system, "daemon-reload"))
    return replace(service, next_steps=steps)


def _place(server: ManagedServer, system: bool) -> Service:
    if sys.platform == "darwin":
        folder = Path("/Library/LaunchDaemons") if system else Path.home() / "Library/LaunchAgents"
        return Service("launchd", f"llmhelper.{server.name}", str(folder / f"llmhelper.{server.name}.plist"))
    if sys.platform != "linux":
        raise LlmhelperError("There is no systemd or launchd here.", "Have a task run `llmhelper start --foreground`.")
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    label = f"llmhelper-{server.name}.service"
    return Service("systemd", label, str((Path("/etc/systemd/system") if system else config / "systemd/user") / label))


def _ours(service: Service) -> Path:
    path = Path(service.path)
    if path.exists() and _MARK.encode() not in path.read_bytes():
        raise LlmhelperError(f"{path} was not written by llmhelper.", "Move it away, or choose another `--name`.")
    return path


def _text(server: ManagedServer, service: Service, profile: str | None, port: int | None, system: bool) -> str:
    record = server.record()
    if profile is None and record:
        profile, port = record.request.profile, port or record.request.port
    request = request_for(server.home, profile, port)
    read_inputs(server.home, request)
    command = [sys.executable, "-P", "-m", "llmhelper", "start", request.profile, "--foreground", "--name", server.name]
    command += ["--port", str(port)] if port else []
    variables = {name: value for name, value in sorted(os.environ.items()) if _CARRIED.fullmatch(name)}
    if "LLMHELPER_HOME" in variables:
        variables["LLMHELPER_HOME"] = str(server.home.state)
    user = (os.environ.get("SUDO_USER") or getpass.getuser()) if system else None
    if service.manager == "launchd":
        return _agent(server, service, command, variables, user)
    settings = [f"Environment={_quoted(f'{name}={value}')}" for name, value in variables.items()]
    return _UNIT.format(
        mark=_MARK,
        name=server.name,
        command=" ".join(_quoted(word.replace("$", "$$") if n else word) for n, word in enumerate(command)),
        settings="\n".join([*settings, *([f"User={user.replace('%', '%%')}"] if user else [])]),
        stop_timeout=_STOP_TIMEOUT_S,
        target="multi-user.target" if system else "default.target",
    )


def _agent(
    server: ManagedServer, service: Service, command: list[str], variables: dict[str, str], user: str | None
) -> str:
    agent = {
        "Comment": _MARK,
        "Label": service.label,
        "ProgramArguments": command,
        "EnvironmentVariables": variables | {LAUNCHD_VARIABLE: "1"},
        "RunAtLoad": True,
        "KeepAlive": {"SuccessfulExit": False},
        "ThrottleInterval": 30,
        "ExitTimeOut": _STOP_TIMEOUT_S,
        "ProcessType": "Interactive",  # any other is throttled
        "Umask": 0o077,
    }
    try:
        return plistlib.dumps(
            agent | ({"UserName": user} if user else {"StandardErrorPath": str(server.folder / "supervisor.log")})
        ).decode()
    except ValueError:
        raise BadInputError("A path holds a character that launchd cannot take.", "Rename it.") from None


def _quoted(word: str) -> str:
    """As systemd.syntax(7) reads it, with no specifier left to expand."""
    escaped = re.sub(r'[\x00-\x1f\x7f"\\]', lambda match: f"\\x{ord(match[0]):02x}", word)
    return '"' + escaped.replace("%", "%%") + '"'


def _domain(system: bool) -> str:
    return "system" if system else f"gui/{os.getuid()}"


def _systemctl(system: bool, *words: str) -> list[str]:
    return ["systemctl", *([] if system else ["--user"]), *words]


def _run_or_leave(*commands: list[str]) -> list[str]:
    """Returns those that are left for the operator: the first to fail, and the rest."""
    for number, command in enumerate(commands):
        if output_of(*command) is None:
            return list(map(shlex.join, commands[number:]))
    return []
