"""`roundpen doctor`."""

import os
import platform
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import cache_from_source, find_spec

import anyio
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

import roundpen
from roundpen.cli.execute import DID_NOT_FINISH, FINISHED
from roundpen.core.errors import RoundpenError
from roundpen.core.text import printable
from roundpen.sandbox.backends.local.bubblewrap import local_problem
from roundpen.sandbox.backends.local.cgroups import describe_limits
from roundpen.sandbox.backends.local.provider import LocalCodeExecToolProvider

KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "OPENROUTER_API_KEY")
EXTRAS = {
    "data": "pandas",
    "litellm": "litellm",
    "aisuite": "aisuite",
    "local": "xllamacpp",
    "mcp": "mcp",
    "web": "trafilatura",
    "otel": "opentelemetry",
    "dask": "distributed",
}


@dataclass(frozen=True)
class Check:
    name: str
    works: bool
    detail: str


def doctor() -> None:
    """Say what works on this machine, and how to fix what does not. The exit status is 1 with no sandbox."""
    sandboxes = list(_sandboxes())
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for check in (*sandboxes, *_models(), *_packages()):
        mark = Text("ok", "green") if check.works else Text("no", "yellow")
        table.add_row(mark, check.name, Text(printable(check.detail)))
    Console().print(
        Text(f"Roundpen {roundpen.__version__} on Python {platform.python_version()}", "bold"), table
    )
    raise typer.Exit(FINISHED if any(check.works for check in sandboxes) else DID_NOT_FINISH)


def _sandboxes() -> Iterator[Check]:
    from roundpen.sandbox.backends.docker.engine import docker_problem
    from roundpen.sandbox.backends.e2b.provider import e2b_problem

    yield Check("local sandbox", False, problem) if (problem := local_problem()) else anyio.run(_try_local)
    problem = docker_problem()
    yield Check("Docker", not problem, problem or "The engine answers.")
    problem = str(e2b_problem() or "")
    yield Check(
        "E2B", not problem, problem or "The SDK is installed and a key is set. The service was not called."
    )


async def _try_local() -> Check:
    try:
        async with LocalCodeExecToolProvider().open() as sandbox:
            python = await sandbox.seat.describe_python()
    except RoundpenError as error:
        return Check("local sandbox", False, str(error))
    packages = ", ".join(python.packages) or "no data packages"
    detail = f"Isolated by bubblewrap. Python {python.python} with {packages}. Limits: {describe_limits()}."
    return Check("local sandbox", True, detail)


def _models() -> Iterator[Check]:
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
