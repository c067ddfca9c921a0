"""The flags that set up an agent, which `run`, `chat` and `resume` share."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import BadParameter, Option

from roundpen.cli import options
from roundpen.tools.database.urls import split_password, with_password

DB_PASSWORD = "ROUNDPEN_DB_PASSWORD"


def _megabytes(size: str) -> int:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([mg])(?:i?b)?)?", size.strip().lower())):
        raise BadParameter(f"{size!r} is not a size such as 512M or 4G.")
    return round(float(match[1]) * (1024 if match[2] == "g" else 1))


def _without_password(url: str) -> str:
    """A run stores its settings, so they name a variable in the password's place. A resume needs that, or --db."""
    from roundpen.agent.config.secrets import comes_from_variables

    _, password = split_password(url)
    if not password or comes_from_variables(password):
        return url
    os.environ[DB_PASSWORD] = password
    return with_password(url, f"${{{DB_PASSWORD}}}")


@dataclass(frozen=True, kw_only=True)
class AgentFlags:
    config_file: options.Config = None
    model: options.Model = None
    instructions: Annotated[
        Path | None, Option(metavar="FILE", help="A text file with your standing instructions for the agent.")
    ] = None
    profile_inputs: Annotated[
        Literal["values", "schema", "none"] | None,
        Option(help="What the model is told of the inputs. With schema it is sent no value from them."),
    ] = None
    database: Annotated[
        str | None,
        Option("--db", metavar="URL", help="A database that the agent may read, or a SQLite or DuckDB file."),
    ] = None
    call_from_code: Annotated[
        bool, Option("--call-from-code", help="Let the agent's Python call its tools, as tools.name(...).")
    ] = False
    check_claims: Annotated[
        Literal["mark", "ask"] | None,
        Option(help="Only mark a figure that has no source, or first ask the model once to compute it."),
    ] = None
    sandbox: options.SandboxName = None
    image: options.ImageName = None
    network: options.Network = None
    allow_host: options.AllowHost = None
    mount: Annotated[
        list[str] | None,
        Option(metavar="PATH", help="Show this read-only at /mnt/NAME, without copying it. Repeat for more."),
    ] = None
    packages: Annotated[
        list[str] | None,
        Option("--with", metavar="NAME", help="A Python package to add to the sandbox. Repeat for more."),
    ] = None
    timeout: Annotated[
        float | None,
        Option(metavar="S", help="Seconds that one command or cell may take. The default is 120."),
    ] = None
    memory: Annotated[
        int | None, Option(metavar="SIZE", parser=_megabytes, help="The sandbox's memory: MB, or such as 4G.")
    ] = None
    max_turns: options.MaxTurns = None
    budget_tokens: options.BudgetTokens = None
    budget_cost: options.BudgetCost = None
    budget_seconds: options.BudgetSeconds = None
    budget_tool_calls: options.BudgetToolCalls = None
    confirm: options.Confirm = False

    @property
    def sets_up_the_sandbox(self) -> bool:
        return any(value is not None for value in self._sandbox_overrides().values())

    def _sandbox_overrides(self) -> dict[str, Any]:
        sandbox = {
            "profile": self.sandbox,
            "mounts": self.mount,
            "packages": self.packages,
            "timeout": self.timeout,
            "memory_mb": self.memory,
        }
        return sandbox | options.sandbox_overrides(self.image, self.network, self.allow_host)

    def overrides(self) -> dict[str, Any]:
        """The flags as keys of a config, apart from the model. Those that were not given are None."""
        budget = (self.budget_tokens, self.budget_cost, self.budget_seconds, self.budget_tool_calls)
        return {
            "sandbox": self._sandbox_overrides(),
            "budget": options.budget_from(*budget),
            "database": {"url": _without_password(self.database)} if self.database else None,
            "max_turns": self.max_turns,
            "profile_inputs": self.profile_inputs,
            "call_from_code": self.call_from_code or None,
            "check_claims": self.check_claims,
            **({"system_prompt_file": str(self.instructions)} if self.instructions else {}),
        }


#: The default of a command's parameter `flags`.
NO_AGENT_FLAGS = AgentFlags()
