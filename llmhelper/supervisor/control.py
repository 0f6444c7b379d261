"""The channel from a command to a supervisor: JSON lines over loopback, behind an owner-only token.

A command sends the token, then one request. It gets any number of `progress` lines, then a `result`
or an `error`.
"""

import contextlib
import json
import secrets
import socket
import threading
from collections.abc import Callable
from typing import Any

from llmhelper.errors import LlmhelperError
from llmhelper.progress import Progress, silent
from llmhelper.server.address import LOOPBACK
from llmhelper.supervisor.record import Control

Json = dict[str, Any]
Handler = Callable[[Json, Progress], Json]

_HANDSHAKE_S = 5


def serve(handler: Handler) -> Control:
    """Answer requests on background threads for the rest of this process's life."""
    listener = socket.create_server((LOOPBACK, 0))
    control = Control(listener.getsockname()[1], secrets.token_hex(32))

    def accept_forever() -> None:
        while True:
            with contextlib.suppress(ConnectionError):
                connection, _ = listener.accept()
                threading.Thread(target=_answer, args=(connection, control.token, handler), daemon=True).start()

    threading.Thread(target=accept_forever, daemon=True).start()
    return control


def _answer(connection: socket.socket, token: str, handler: Handler) -> None:
    def send(message: Json) -> None:
        with contextlib.suppress(OSError):  # the work goes on if the command has gone
            connection.sendall(json.dumps(message).encode() + b"\n")

    def progress(activity: str, fraction: float | None = None) -> None:
        send({"progress": [activity, fraction]})

    with connection, connection.makefile("rb") as lines:
        connection.settimeout(_HANDSHAKE_S)
        try:
            if not secrets.compare_digest(lines.readline(len(token) + 1).strip(), token.encode()):
                return
            request = json.loads(lines.readline())
        except (OSError, ValueError):
            return
        try:
            send({"result": handler(request, progress)})
        except LlmhelperError as error:
            send({"error": [error.message, error.remedy]})
        except OSError as error:
            send({"error": [f"{error.filename or 'The supervisor'}: {error.strerror}.", "Check the free disk space."]})


def call(control: Control, request: Json, progress: Progress = silent, timeout_s: float | None = None) -> Json:
    """Raises OSError if the supervisor does not answer."""
    with socket.socket() as connection:
        connection.settimeout(timeout_s)
        connection.connect((LOOPBACK, control.port))
        connection.sendall(f"{control.token}\n{json.dumps(request)}\n".encode())
        with connection.makefile("rb") as lines:
            for message in (json.loads(line) for line in lines if line.endswith(b"\n")):
                if "error" in message:
                    raise LlmhelperError(*message["error"])
                if "result" in message:
                    return dict(message["result"])
                progress(*message["progress"])
    raise ConnectionResetError
