"""The flags of `roundpen bench` for agents that are commands."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from roundpen.cli.model_flags import how_to_name_a_model
from roundpen.core.errors import SetupError

if TYPE_CHECKING:
    from roundpen.bench.base import Solver

Names = list[str] | None


@dataclass(frozen=True, kw_only=True)
class CommandFlags:
    commands: Annotated[
        Names, Option("--command", metavar="SCRIPT", help="An agent that is a command in the sandbox.")
    ] = None
    command_name: Annotated[
        Names, Option(metavar="NAME", help="Its name in the results. Give one for each command, in order.")
    ] = None
    command_env: Annotated[Names, Option(metavar="NAME", help="A host variable for the commands.")] = None
    command_with: Annotated[Names, Option(metavar="NAME", help="A Python package for the commands.")] = None
    command_setup: Annotated[
        Names,
        Option(
            metavar="SCRIPT",
            help="Installs the agent, once for each Docker image. Give one for all commands, or one for each.",
        ),
    ] = None
    gateway: Annotated[
        bool, Option("--gateway", help="Each command calls each --model, with no network and no real key.")
    ] = False

    def agents(self, models: Sequence[str], model: dict[str, Any], **limits: Any) -> list["Solver"]:
        """Make the commands' agents. The models, their flags and the limits count only with the gateway."""
        from roundpen.bench.solvers.command import CommandAgent

        settings: dict[str, Any] = {"env": self.command_env or (), "packages": self.command_with or ()}
        commands = self._named_commands()
        if not self.gateway:
            return [CommandAgent(each, name=name, setup=setup, **settings) for each, name, setup in commands]
        if not all(models := models or [os.environ.get("ROUNDPEN_MODEL", "")]):
            raise SetupError(f"--gateway needs a --model. {how_to_name_a_model('bench', model)}")
        return [
            CommandAgent(
                each,
                name=f"{name} {which}",
                setup=setup,
                model={"name": which, **model},
                **settings,
                **limits,
            )
            for each, name, setup in commands
            for which in models
        ]

    def _named_commands(self) -> list[tuple[str, str, str | None]]:
        """Each command, with its name and its set-up step."""
        commands, names, setups = self.commands or [], self.command_name or [], self.command_setup or []
        if not commands and (self.gateway or names or setups or self.command_with):
            raise SetupError("--gateway and the flags that start with --command- need a --command.")
        if len(names) not in (0, len(commands)) or not all(map(str.strip, names)):
            raise SetupError("Give one --command-name for each --command, or none.")
        if len(setups) not in (0, 1, len(commands)):
            raise SetupError("Give one --command-setup for all commands, or one for each.")
        numbered = [
            f"command-{number}" if number > 1 else "command" for number in range(1, len(commands) + 1)
        ]
        setups = setups * len(commands) if len(setups) == 1 else setups
        return list(zip_longest(commands, names or numbered, setups))


#: The default of the parameter `command_flags`.
NO_COMMAND_FLAGS = CommandFlags()
