"""Finding the Compose program, and running it."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import anyio
from anyio.abc import Process

from roundpen.core.concurrency import in_own_process
from roundpen.core.errors import SandboxStartError, SetupError
from roundpen.core.host import kill_group
from roundpen.core.text import printable

ANSWER_WAIT = 60.0
LINES_SHOWN = 3

#: A config in Compose's resolved form, with each `$` as itself.
Config = dict[str, Any]


def find_compose() -> Sequence[str]:
    """Return the command that starts Compose. It blocks."""
    return _find(os.environ.get("PATH", os.defpath))


@cache
def _find(path: str) -> Sequence[str]:
    found = "none is installed"
    for name, *words in (["docker", "compose"], ["docker-compose"]):
        if not (program := shutil.which(name, path=path)):
            continue
        command = (os.path.abspath(program), *words)
        # Some builds give their version as "dev", so this looks for a flag that came with 2.17.
        if "--wait-timeout" in _output_of([*command, "up", "--help"]):
            return command
        if version := _output_of([*command, "version", "--short"]).strip():
            found = f"{' '.join(command)} is version {printable(version[:40])}"
    raise SetupError(
        f"It needs Docker Compose 2.17 or later, and {found}. "
        "Install Docker's Compose plugin, or put a current docker-compose first on the PATH."
    )


def _output_of(command: Sequence[str]) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=ANSWER_WAIT, check=True
        ).stdout
    return ""


async def run_compose(command: Sequence[str], file: bytes, timeout: float) -> None:
    """Run a Compose command that reads its file from standard input. A cancellation ends it."""
    output = b""
    with anyio.move_on_after(timeout) as deadline:
        async with in_own_process(command, _kill, stderr=subprocess.STDOUT) as process:
            assert process.stdin is not None and process.stdout is not None  # noqa: PT018
            with suppress(anyio.BrokenResourceError):
                await process.stdin.send(file)
                await process.stdin.aclose()
            async for chunk in process.stdout:
                output = output[-4000:] + chunk
            if await process.wait() == 0:
                return
    what = f"did not start the services in {timeout:g} s" if deadline.cancelled_caught else "failed"
    raise SandboxStartError(f"Compose {what}: {last_lines(output.decode(errors='replace'))}")


def last_lines(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip() and "level=warning" not in line]
    return printable("; ".join(lines[-LINES_SHOWN:])[-1000:])


async def _kill(process: Process) -> None:
    if process.returncode is None:
        kill_group(process)
    await process.aclose()
