"""`service install|remove|show`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from llmhelper.cli.options import DEFAULT_NAME, Json, LastProfile, Name, Port, server_named
from llmhelper.cli.output import line, reporting

if TYPE_CHECKING:
    from llmhelper.operations.service import Service

app = typer.Typer(help="Run a server under systemd or launchd.", no_args_is_help=True)

System = Annotated[bool, typer.Option("--system", help="For the whole host, which takes root, and not for this user.")]


@app.command()
def install(
    profile: LastProfile = None,
    system: System = False,
    name: Name = DEFAULT_NAME,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Write and enable a service that is ready only when it is warm.

    Example: llmhelper service install team.yaml
    """
    with reporting(as_json) as output:
        from llmhelper.operations.service import install_service

        output.result(install_service(server_named(name), profile, port, system), _changed_view)


@app.command()
def remove(system: System = False, name: Name = DEFAULT_NAME, as_json: Json = False) -> None:
    """Stop the service, and delete it.

    Example: llmhelper service remove
    """
    with reporting(as_json) as output:
        from llmhelper.operations.service import remove_service

        output.result(remove_service(server_named(name), system), _changed_view)


@app.command()
def show(
    profile: LastProfile = None,
    system: System = False,
    name: Name = DEFAULT_NAME,
    port: Port = None,
    as_json: Json = False,
) -> None:
    """Print the installed service, or the one that would be.

    Example: llmhelper service show team.yaml --system
    """
    with reporting(as_json) as output:
        from llmhelper.operations.service import show_service

        output.result(
            show_service(server_named(name), profile, port, system), lambda shown: [line(shown.text.rstrip())]
        )


def _changed_view(service: "Service") -> list[Text]:
    steps = [line(("Now run:", "bold")), *(line(f"  {step}") for step in service.next_steps)]
    return [
        line(f"{'Wrote' if service.installed else 'Removed'} {service.path}"),
        *(steps if service.next_steps else []),
    ]
