"""The flags that several commands have."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Context, Option

from roundpen.clients.registry import EXAMPLE_MODEL
from roundpen.core.budget import Budget
from roundpen.core.errors import SetupError

Inputs = Annotated[
    list[str] | None, Option("--input", "-i", metavar="PATH", help="A file, folder or glob. Repeat for more.")
]
OutputDir = Annotated[Path | None, Option("--output-dir", "-o", metavar="DIR", help="Where the outputs go.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Config = Annotated[
    Path | None,
    Option("--config", metavar="FILE", help="The agent, in YAML, JSON or TOML. Flags win over it."),
]
Confirm = Annotated[bool, Option("--confirm", help="Ask before each tool call.")]

Run = Annotated[Path, Argument(metavar="RUN", help="A run's folder, or `last` for the latest in --runs-dir.")]
RunsDir = Annotated[Path, Option(metavar="DIR", help="The folder that holds the records of runs.")]
Continue = Annotated[bool, Option("--continue", "-c", help="Go on with the latest run in --runs-dir.")]
Record = Annotated[bool, Option(help="Keep a record, to audit, resume, replay or report on.")]
Checkpoints = Annotated[
    bool, Option(help="Save files and variables, so that a resume need not run the code again.")
]
Redaction = Annotated[
    Literal["none", "metadata_only", "strict"] | None,
    Option(help="What to keep out of the record. A redacted run cannot be resumed or replayed."),
]
Trust = Annotated[bool, Option("--trust", help="Obey all the settings of a run that was copied or edited.")]

Model = Annotated[
    str | None,
    Option(
        "--model",
        "-m",
        metavar="NAME",
        envvar="ROUNDPEN_MODEL",
        help=f"Such as {EXAMPLE_MODEL} or ollama/qwen3.",
    ),
]

SandboxName = Annotated[
    str | None,
    Option(
        "--sandbox",
        metavar="NAME",
        help="local, docker, e2b, kubernetes, apptainer or a profile. The default is local, else Docker.",
    ),
]
ImageName = Annotated[
    str | None, Option("--image", metavar="NAME", help="An image, or an Apptainer SIF file.")
]
Network = Annotated[
    Literal["none", "open"] | None, Option(help="The sandbox's network. The default is none.")
]
AllowHost = Annotated[
    list[str] | None, Option(metavar="HOST", help="Let the sandbox reach this host alone. Repeat for more.")
]

MaxTurns = Annotated[int | None, Option(min=1, metavar="N", help="The default is 30.")]
BudgetTokens = Annotated[
    int | None, Option(metavar="N", help="Stop after this many tokens, sub-agents included.")
]
BudgetCost = Annotated[float | None, Option(metavar="USD", help="Stop at this cost.")]
BudgetSeconds = Annotated[float | None, Option(metavar="S", help="Stop after this long.")]
BudgetToolCalls = Annotated[int | None, Option(metavar="N", help="Stop after this many tool calls.")]


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each parameter that is a dataclass, in place of that parameter."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        name: each.annotation for name, each in own.items() if is_dataclass(each.annotation)
    }
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{flag: arguments.pop(flag) for flag in flags[name]})
        command(**arguments)

    parameters = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, parameter in own.items()
        for each in (flags[name].values() if name in groups else [parameter])
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {each.name: each.annotation for each in parameters}
    return wrapper


def find_run(run: Path, runs_dir: Path) -> Path:
    """`last` is the run that was last worked on, unless a folder has that name."""
    return latest_run(runs_dir) if str(run) == "last" and not run.exists() else run


def latest_run(runs_dir: Path) -> Path:
    from roundpen.runs.bundle import JOURNAL

    journals = list(runs_dir.expanduser().glob(f"[!.]*/{JOURNAL}"))
    if not journals:
        raise SetupError(
            f"There is no run in {runs_dir} yet. If yours are elsewhere, name the folder with --runs-dir."
        )
    return max(journals, key=lambda path: (path.stat().st_mtime_ns, path)).parent


def is_from_environment(context: Context, parameter: str) -> bool:
    """A variable is a standing default, so unlike a flag it gives way to a config."""
    source = context.get_parameter_source(parameter)
    return source is not None and source.name == "ENVIRONMENT"


def budget_from(
    tokens: int | None, cost: float | None, seconds: float | None, tool_calls: int | None
) -> Budget | None:
    budget = Budget(tokens=tokens, cost=cost, seconds=seconds, tool_calls=tool_calls)
    return budget if budget.limits else None


def sandbox_overrides(image: str | None, network: str | None, allow_host: list[str] | None) -> dict[str, Any]:
    if network and allow_host:
        raise SetupError("Give --network or --allow-host, not both.")
    return {"image": image, "network": allow_host or network}
