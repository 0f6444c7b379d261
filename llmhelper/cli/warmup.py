"""`warmup run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.text import Text

from llmhelper.cli.options import DEFAULT_NAME, Json, Name, server_named
from llmhelper.cli.output import line, reporting
from llmhelper.cli.views import prefixes_view, warnings_view
from llmhelper.errors import BadInputError

if TYPE_CHECKING:
    from llmhelper.operations.warmup import WarmupReport

app = typer.Typer(help="Warm prefixes on demand.", no_args_is_help=True)


@app.command()
def run(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Request bodies to warm.", show_default="the profile's")
    ] = None,
    min_reuse: Annotated[
        float | None, typer.Option("--min-reuse", metavar="F", help="Fail if a new chat reuses less than this, 0 to 1.")
    ] = None,
    name: Name = DEFAULT_NAME,
    as_json: Json = False,
) -> None:
    """Warm the running server, and measure what a new chat reuses.

    Example: llmhelper warmup run agent.json --min-reuse 0.99
    """
    with reporting(as_json) as output:
        from llmhelper.operations.warmup import run_warmup

        if min_reuse is not None and not 0 <= min_reuse <= 1:
            raise BadInputError(f"--min-reuse is {min_reuse:g}.", "Give a fraction from 0 to 1, such as 0.99.")
        report = run_warmup(server_named(name), files or [], min_reuse, output.progress)
        output.result(report, _report_view)
    if not report.passed:
        raise typer.Exit(1)


def _report_view(report: "WarmupReport") -> list[Text]:
    bar = "is warm" if report.min_reuse is None else f"reuses {report.min_reuse * 100:g}% or more"
    verdict = (
        line(("passed: ", "bold green"), f"every prefix {bar}")
        if report.passed
        else line(("failed: ", "bold red"), f"not every prefix {bar}" if report.prefixes else "nothing was warmed")
    )
    return [verdict, *prefixes_view(report.prefixes), *warnings_view(report.warnings)]
