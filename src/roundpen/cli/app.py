"""The commands, and how their errors become exit statuses."""

import io
import sys
from typing import Annotated

import typer

import roundpen
from roundpen.cli.bench import bench
from roundpen.cli.chat.command import chat
from roundpen.cli.compare import compare
from roundpen.cli.demo import demo
from roundpen.cli.doctor import doctor
from roundpen.cli.execute import DID_NOT_FINISH, WRONG_SETUP
from roundpen.cli.export import export
from roundpen.cli.mcp import mcp
from roundpen.cli.replay import replay
from roundpen.cli.report import report
from roundpen.cli.rescore import rescore
from roundpen.cli.resume import resume
from roundpen.cli.run import run
from roundpen.cli.runs import prune, runs
from roundpen.core.errors import RoundpenError, SetupError
from roundpen.core.host import IS_WINDOWS
from roundpen.core.text import printable

app = typer.Typer(
    help="Run LLM agents that write and run code in a sandbox.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command(context_settings={"allow_extra_args": True})(run)
app.command()(chat)
app.command()(demo)
app.command()(runs)
app.command()(prune)
app.command()(resume)
app.command()(replay)
app.command()(report)
app.command()(export)
app.command()(bench)
app.command()(rescore)
app.command()(compare)
app.command()(doctor)
app.command()(mcp)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"roundpen {roundpen.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None: ...


def main() -> None:
    if IS_WINDOWS and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a pipe's code page would lack most characters
    try:
        app(prog_name="roundpen")
    except (RoundpenError, OSError) as error:
        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(WRONG_SETUP if isinstance(error, SetupError) else DID_NOT_FINISH)
