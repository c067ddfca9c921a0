"""The commands, and how their errors become exit statuses."""

import io
import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import roundpen
from roundpen.cli.statuses import DID_NOT_FINISH, WRONG_SETUP
from roundpen.core.errors import RoundpenError, SetupError
from roundpen.core.host import IS_WINDOWS
from roundpen.core.text import printable

#: Each command, in the order of the help, with the module that has a function of its name.
COMMANDS = {
    "run": "run",
    "chat": "chat.command",
    "demo": "demo",
    "runs": "runs",
    "prune": "runs",
    "resume": "resume",
    "replay": "replay",
    "report": "report",
    "export": "export",
    "bench": "bench",
    "rescore": "rescore",
    "compare": "compare",
    "doctor": "doctor",
    "mcp": "mcp",
}


class _Commands(TyperGroup):
    """Imports only the command that is asked for."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        for name in [cmd_name] if cmd_name in COMMANDS else COMMANDS:  # all, to suggest one for a misspelling
            alone = typer.Typer(add_completion=False, rich_markup_mode=None)
            function = getattr(import_module(f"roundpen.cli.{COMMANDS[name]}"), name)
            alone.command(context_settings={"allow_extra_args": name == "run"})(function)
            self.add_command(typer.main.get_command(alone))
        return super().get_command(ctx, cmd_name)


app = typer.Typer(
    cls=_Commands,
    help="Run LLM agents that write and run code in a sandbox.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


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
