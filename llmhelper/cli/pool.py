"""`pool start`, `status` and `stop`."""

from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from llmhelper.cli.options import DEFAULT_NAME, NOTHING_RUNNING, Json
from llmhelper.cli.output import line, reporting
from llmhelper.cli.tables import Cell, table
from llmhelper.cli.views import warnings_view
from llmhelper.home import Home
from llmhelper.server.address import LOOPBACK

if TYPE_CHECKING:
    from llmhelper.operations.pool import PoolStatus

app = typer.Typer(help="Put several servers behind one URL.", no_args_is_help=True)

PoolName = Annotated[str, typer.Option("--name", help="Which of this host's pools.")]


@app.command()
def start(
    members: Annotated[list[str], typer.Argument(help="Each server's URL, or its name if it is on this host.")],
    host: Annotated[str, typer.Option("--host", help="Listen here.")] = LOOPBACK,
    port: Annotated[int, typer.Option("--port", min=1, max=65535, help="Listen here.")] = 8090,
    metrics_port: Annotated[
        int | None,
        typer.Option("--metrics-port", min=1, max=65535, help="The members' `metrics_port`, for their reuse."),
    ] = None,
    foreground: Annotated[bool, typer.Option("--foreground", help="Stay attached until the router ends.")] = False,
    name: PoolName = DEFAULT_NAME,
    as_json: Json = False,
) -> None:
    """Send each chat to the member that holds its prefix.

    Example: llmhelper pool start http://studio.lan:8080 http://tower.lan:8080 --metrics-port 9464
    """
    with reporting(as_json) as output:
        from llmhelper.operations.pool import attend_pool, start_pool

        home = Home.from_environment()
        output.result(start_pool(home, name, members, host, port, metrics_port, output.progress), _view)
        if foreground:
            attend_pool(home, name, output.progress)


@app.command()
def status(name: PoolName = DEFAULT_NAME, as_json: Json = False) -> None:
    """Show the members, and their reuse together.

    Example: llmhelper pool status --json
    """
    with reporting(as_json) as output:
        from llmhelper.operations.pool import pool_status

        output.result(current := pool_status(Home.from_environment(), name), _view)
    if not current.running:
        raise typer.Exit(NOTHING_RUNNING)


@app.command()
def stop(name: PoolName = DEFAULT_NAME, as_json: Json = False) -> None:
    """Stop the router. The members go on running.

    Example: llmhelper pool stop
    """
    with reporting(as_json) as output:
        from llmhelper.operations.pool import stop_pool

        output.result(stop_pool(Home.from_environment(), name, output.progress), _view)


def _view(pool: "PoolStatus") -> list[Text]:
    if not pool.running:
        return [line("The pool is ", ("stopped", "bold dim"))]
    rows: list[list[Cell]] = [
        [
            each.url,
            ("warm" if each.warm else "up", "green") if each.healthy else ("down", "red"),
            *_figures(each.reused_tokens, each.read_tokens),
        ]
        for each in pool.members
    ]
    if pool.reuse.unknown_members < len(pool.members):
        label = "all that are known" if pool.reuse.unknown_members else "together"
        rows.append([(label, "bold"), "", *_figures(pool.reuse.reused_tokens, pool.reuse.read_tokens)])
    return [
        line(
            "The pool serves at ",
            (pool.url or "", "bold cyan"),
            ", to clients that ask for the model ",
            (pool.model or "", "bold"),
        ),
        *table(["member", "", "reused", "read", ""], rows, "<<>>>"),
        *warnings_view(pool.warnings),
    ]


def _figures(reused: int | None, read: int | None) -> list[str]:
    if reused is None or read is None:
        return ["unknown", "unknown", ""]
    return [f"{reused:,}", f"{read:,}", f"{reused / (reused + read):.1%}" if reused + read else ""]
