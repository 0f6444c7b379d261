"""`status`, `panel` and `logs`."""

import sys
from typing import Annotated

import typer

from llmhelper.cli.options import DEFAULT_NAME, NOTHING_RUNNING, Json, Name, server_named
from llmhelper.cli.output import reporting
from llmhelper.cli.views import status_view
from llmhelper.errors import BadInputError, LlmhelperError
from llmhelper.operations.status import full_status
from llmhelper.supervisor.journal import has_log, read_log
from llmhelper.text import printable


def status(name: Name = DEFAULT_NAME, as_json: Json = False) -> None:
    """Show what runs, what is warm, and how much clients have reused.

    Example: llmhelper status --json
    """
    with reporting(as_json) as output:
        current = full_status(server_named(name))
        output.result(current, status_view)
    if not current.running:
        raise typer.Exit(NOTHING_RUNNING)


def panel(name: Name = DEFAULT_NAME) -> None:
    """Watch and steer the server in a full-screen panel.

    Example: llmhelper panel
    """
    with reporting():
        server = server_named(name)
        if not (sys.stdin.isatty() and sys.stdout.isatty()):
            raise BadInputError(
                "The panel needs a terminal.", "Use `ssh -t`, or `llmhelper status --json` in a script."
            )
        from llmhelper.panel.app import Panel

        Panel(server).run()


def logs(
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing new lines.")] = False,
    lines: Annotated[int, typer.Option("--lines", "-n", min=0, max=10**9, help="How many past lines.")] = 200,
    name: Name = DEFAULT_NAME,
) -> None:
    """Print the server's log.

    Example: llmhelper logs -f
    """
    with reporting():
        folder = server_named(name).folder
        if not (follow or has_log(folder)):
            raise LlmhelperError("There is no log yet.", "Run `llmhelper start` first.")
        for text in read_log(folder, lines, follow):
            print(printable(text), flush=follow)
