"""`roundpen doctor`."""

import os
import platform
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.util import cache_from_source, find_spec
from pathlib import Path
from typing import Annotated, Any

import anyio
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import roundpen
from roundpen.agent.config import load_config
from roundpen.agent.config.build import client_from
from roundpen.agent.config.layers import models_in_order
from roundpen.backends.local.bubblewrap import local_problem
from roundpen.backends.local.cgroups import describe_limits
from roundpen.backends.local.provider import LocalCodeExecToolProvider
from roundpen.cli.model_check import check_model
from roundpen.cli.model_flags import NO_FLAGS, ModelFlags, how_to_name_a_model
from roundpen.cli.options import with_flag_groups
from roundpen.cli.statuses import DID_NOT_FINISH, FINISHED
from roundpen.clients.registry import EXAMPLE_MODELS
from roundpen.core.errors import RoundpenError, SetupError
from roundpen.core.text import printable
from roundpen.report.console import describe_usage

KEYS = tuple(EXAMPLE_MODELS)
EXTRAS = {
    "data": "pandas",
    "litellm": "litellm",
    "aisuite": "aisuite",
    "local": "xllamacpp",
    "mcp": "mcp",
    "web": "trafilatura",
    "otel": "opentelemetry",
    "db": "sqlalchemy",
    "dask": "distributed",
    "kubernetes": "kubernetes",
}


@dataclass(frozen=True)
class Check:
    name: str
    works: bool
    detail: str


@with_flag_groups
def doctor(
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", metavar="NAME", help="Try this model, with two short calls."),
    ] = None,
    config_file: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="Try the model of this config.")
    ] = None,
    model_flags: ModelFlags = NO_FLAGS,
) -> None:
    """Say what works on this machine, and how to fix what does not.

    The exit status is 1 if no sandbox works, or if a model that was tried does not.
    """
    settings = load_config(config_file or {}, model={"name": model, **model_flags.given()}).model.given()
    if (settings or config_file or model is not None) and not settings.get("name"):
        raise SetupError(f"Name the model to try with --model. {how_to_name_a_model('doctor', settings)}")
    console = Console()
    console.print(Text(f"Roundpen {roundpen.__version__} on Python {platform.python_version()}", "bold"))
    sandboxes = list(_sandboxes())
    console.print(_table([*sandboxes, *_keys(), *_packages()]))
    works = any(check.works for check in sandboxes)
    for each in models_in_order(settings) if settings else ():
        console.print(Text(printable(f"\nCalling {each['name']}"), "bold"))
        check = anyio.run(_try_model, each)
        console.print(_table([check]))
        works &= check.works
    raise typer.Exit(FINISHED if works else DID_NOT_FINISH)


def _table(checks: Iterable[Check]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for check in checks:
        mark = Text("ok", "green") if check.works else Text("no", "yellow")
        table.add_row(mark, check.name, Text(printable(check.detail)))
    return table


async def _try_model(settings: dict[str, Any]) -> Check:
    """A call is retried only once, since the user is waiting for the verdict."""
    try:
        client = client_from({"retry_delays": [1]} | settings)
        usage = await check_model(client)
    except RoundpenError as error:
        return Check("model", False, str(error))
    price = (
        " Its price is not known, so --budget-cost needs prices in a config." if usage.cost is None else ""
    )
    return Check(
        "model",
        True,
        f"It called a tool and read the result, for {describe_usage(usage)}. "
        f"Its window is taken to be {client.context_window:,} tokens.{price}",
    )


def _sandboxes() -> Iterator[Check]:
    from roundpen.backends.apptainer.provider import apptainer_problem
    from roundpen.backends.e2b.provider import e2b_problem

    yield Check("local sandbox", False, problem) if (problem := local_problem()) else anyio.run(_try_local)
    yield anyio.run(_try_docker)
    problem = str(e2b_problem() or "")
    yield Check(
        "E2B", not problem, problem or "The SDK is installed and a key is set. The service was not called."
    )
    problem = apptainer_problem() or ""
    limits = "memory_mb: watchdog, max_processes: watchdog, cpus: not available"
    yield Check("Apptainer", not problem, problem or f"Installed. No image was tried. Limits: {limits}.")


async def _try_local() -> Check:
    try:
        async with LocalCodeExecToolProvider().open() as sandbox:
            python = await sandbox.kernel.describe()
    except RoundpenError as error:
        return Check("local sandbox", False, str(error))
    packages = ", ".join(python.packages) or "no data packages"
    detail = f"Isolated by bubblewrap. Python {python.python} with {packages}. Limits: {describe_limits()}."
    return Check("local sandbox", True, detail)


async def _try_docker() -> Check:
    from roundpen.backends.docker.diagnosis import describe_engine

    try:
        return Check("Docker", True, await describe_engine())
    except RoundpenError as error:
        return Check("Docker", False, str(error))


def _keys() -> Iterator[Check]:
    keys = [name for name in KEYS if os.environ.get(name)]
    advice = f"Set one of {', '.join(KEYS)}; or use --base-url, ollama/NAME or gguf/PATH, which need none."
    yield Check("model keys", bool(keys), ", ".join(keys) or advice)


def _packages() -> Iterator[Check]:
    for extra, module in EXTRAS.items():
        found = find_spec(module) is not None
        yield Check(f"{extra} extra", found, "Installed." if found else f"pip install 'roundpen[{extra}]'")
    pandas = find_spec("pandas")
    if pandas and pandas.origin and not os.path.exists(cache_from_source(pandas.origin)):
        folder = os.path.dirname(os.path.dirname(pandas.origin))
        advice = f"Each local sandbox has to compile pandas again. Run once: python -m compileall -q {folder}"
        yield Check("bytecode", False, advice)
