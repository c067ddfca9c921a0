"""Removes a project, even if the process that started it is killed.

A sidecar does not end with a channel, as a sandbox does. So a shell beside each project reads a pipe from us. If that
closes before we have said that the project is gone, the shell runs this module.
"""

import logging
import secrets
import subprocess
import sys
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from typing import TYPE_CHECKING

import anyio
from anyio.abc import Process

from roundpen.backends.docker.container import REMOVAL_WAIT
from roundpen.backends.docker.engine import connect, engine_failures
from roundpen.backends.docker.ownership import remove_labelled
from roundpen.core.concurrency import in_own_process, in_own_thread

if TYPE_CHECKING:
    from docker import APIClient

PROJECT_LABEL = "com.docker.compose.project"
#: How long a Compose that outlives us may take to create one more thing. It ends at its next line of output.
LINGERING = 10.0
EXIT_WAIT = 3.0
PAUSE = 0.1

log = logging.getLogger("roundpen")


@asynccontextmanager
async def temporary_project(api: "APIClient") -> AsyncIterator[str]:
    """Yield a new project's name. Its containers, networks and volumes last no longer than the block."""
    name = f"roundpen-{secrets.token_hex(6)}"

    async def end(watcher: Process) -> None:
        assert watcher.stdin is not None
        with anyio.move_on_after(REMOVAL_WAIT), suppress(anyio.BrokenResourceError):
            if await in_own_thread(remove_project, api, name):
                await watcher.stdin.send(b"gone\n")
        await watcher.stdin.aclose()
        with anyio.move_on_after(EXIT_WAIT):
            await watcher.wait()

    command = ["/bin/sh", "-c", 'read -r _ || exec "$@"', "sh", sys.executable, "-P", "-m", __name__, name]
    async with in_own_process(command, end, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield name


def remove_project(api: "APIClient", name: str, quiet_for: float = 0) -> bool:
    """Remove all that a project has, until it has had nothing for `quiet_for` seconds. Return whether it is gone."""
    started = last_found = time.monotonic()
    try:
        while time.monotonic() - started < REMOVAL_WAIT:
            if remove_labelled(api, f"{PROJECT_LABEL}={name}"):
                last_found = time.monotonic()
            elif time.monotonic() - last_found >= quiet_for:
                return True
            time.sleep(PAUSE)
    except engine_failures() as error:
        log.warning("Could not remove the Compose project %s: %s", name, error)
    return False


if __name__ == "__main__":
    with closing(connect()) as engine:
        remove_project(engine, sys.argv[1], LINGERING)
