"""A command's view of one named server. `status` runs on this alone, so it imports little."""

import contextlib
import time
from dataclasses import replace
from typing import Any

from llmhelper.errors import LlmhelperError
from llmhelper.home import Home
from llmhelper.progress import Progress
from llmhelper.status import Status
from llmhelper.supervisor import control
from llmhelper.supervisor.record import Record, load_record

SERVER_GRACE_S = 10
_SUPERVISOR_GRACE_S = SERVER_GRACE_S + 5
_STATUS_TIMEOUT_S = 5


def ended(status: Status, failure: LlmhelperError | None = None) -> Status:
    """What is still true of a server once it has gone."""
    return replace(
        status,
        state="failed" if failure else "stopped",
        warm=False,
        pid=None,
        supervisor_pid=None,
        prefixes=[],
        try_command=None,
        warnings=[],
        activity=None,
        activity_fraction=None,
        error=failure.message if failure else None,
        remedy=failure.remedy if failure else None,
    )


class ManagedServer:
    def __init__(self, home: Home, name: str) -> None:
        self.home, self.name, self.folder = home, name, home.server(name)

    def record(self) -> Record | None:
        return load_record(self.folder)

    def status(self) -> Status:
        record = self.record()
        if record is None:
            return Status(self.name)
        if record.control and _supervised(record):
            with contextlib.suppress(OSError):
                return Status.from_json(control.call(record.control, {"do": "status"}, timeout_s=_STATUS_TIMEOUT_S))
        supervised = _supervised(record)
        # A supervisor that has just ended has written why.
        record = self.record() or record
        if not record.status.running:
            return record.status
        if not (supervised or _supervised(record)):
            return _abandoned(record)
        if record.control and record.status.state == "ready":
            unheard = "The supervisor does not answer, so this is its last report. `llmhelper restart` replaces it."
            return replace(record.status, warm=False, warnings=[*record.status.warnings, unheard])
        return record.status

    def wait_until_ready(self, progress: Progress) -> Status:
        pause = 0.01
        while (status := self.status()).state in ("starting", "warming"):
            progress(status.activity or "Starting the supervisor", status.activity_fraction)
            time.sleep(pause)
            pause = min(pause * 1.02, 0.2)
        if status.state != "ready":
            raise LlmhelperError(status.error or "The server was stopped before it was ready.", status.remedy or "")
        return status

    def warm(self, bodies: list[dict[str, Any]], progress: Progress) -> Status:
        record = self.record()
        if record and record.control:
            with contextlib.suppress(OSError):
                return Status.from_json(control.call(record.control, {"do": "warm", "bodies": bodies}, progress))
        raise LlmhelperError("The supervisor broke off the warm-up.", "See `llmhelper status` and `llmhelper logs`.")

    def stop(self, progress: Progress) -> None:
        """Also ends a server that has outlived its supervisor."""
        record = self.record()
        if record is None:
            return
        if record.supervisor and record.supervisor.alive:
            progress("Stopping the server")
            record.supervisor.end(_SUPERVISOR_GRACE_S)
            record = self.record() or record
        if record.server and not record.server.end(SERVER_GRACE_S):
            raise LlmhelperError(
                f"llama-server (pid {record.server.pid}) has survived SIGKILL.",
                "It may be stuck in a driver or a disk.",
            )
        if record.status.state != "stopped":
            replace(record, status=ended(record.status), control=None).save(self.folder)


def all_servers(home: Home) -> list[ManagedServer]:
    return [ManagedServer(home, folder.name) for folder in sorted(home.servers.glob("[!.]*/"))]


def _supervised(record: Record) -> bool:
    return record.supervisor is not None and record.supervisor.alive


def _abandoned(record: Record) -> Status:
    if record.server and record.server.alive:
        orphan = LlmhelperError(
            f"The supervisor is gone, but llama-server (pid {record.server.pid}) still runs.",
            "`llmhelper restart` replaces it; `llmhelper stop` ends it.",
        )
        return replace(ended(record.status, orphan), pid=record.server.pid)
    gone = LlmhelperError(
        "The supervisor ended without a word: it was killed, or the host restarted.", "Run `llmhelper restart`."
    )
    return ended(record.status, gone)
