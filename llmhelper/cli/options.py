"""Options that several commands share."""

from typing import Annotated

import typer

from llmhelper.home import Home
from llmhelper.supervisor.client import ManagedServer

DEFAULT_NAME = "default"

Name = Annotated[str, typer.Option("--name", help="Which of this host's servers.")]
Port = Annotated[int | None, typer.Option("--port", min=1, max=65535, help="Listen here, whatever the profile says.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
ProfileArgument = Annotated[str, typer.Argument(help="A profile's name, or the path of a YAML file.")]


def server_named(name: str) -> ManagedServer:
    return ManagedServer(Home.from_environment(), name)
