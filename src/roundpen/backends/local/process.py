"""A sandbox that is a process of this machine, with a temporary folder and cgroups that end with it."""

import os
import shutil
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import anyio

from roundpen.backends.local import cgroups
from roundpen.core.concurrency import uninterrupted
from roundpen.sandbox.connection import Connection, connect_process

#: Seconds before each try to tidy up. A killed process holds its group, and can write, for a moment longer.
PAUSES = (0, 0.1, 1, 5)

# Runs the sandbox in its cgroups, and then removes those and its folder. Being a process apart, it does so
# after a SIGKILL of ours too. With cgroup v1, joining as a thread saves a wait for a lock on the whole machine.
JANITOR = f"""
folder=$1 groups=$2 IFS='\n'; shift 2; set -f
(
    for group in $groups; do
        door=$group/{cgroups.INNER}/tasks; [ -e "$door" ] || door=$group/{cgroups.INNER}/cgroup.procs
        echo 0 >"$door" || exit
    done
    exec "$@"
); status=$?
command -p rm -rf "$folder" 2>/dev/null || {{ command -p chmod -R u+rwx "$folder"; command -p rm -rf "$folder"; }}
for pause in {" ".join(map(str, PAUSES))}; do
    for group in $groups; do
        [ ! -d "$group" ] || {{ command -p sleep $pause; command -p find "$group" -type d -delete 2>/dev/null; }}
    done
done
exit $status
"""


class GuestProcess(NamedTuple):
    """The command that leads to the guest, all its variables, and what a `Connection` takes of the same names."""

    command: list[str]
    env: dict[str, str]
    workspace: str
    python: list[str] | None = None


@asynccontextmanager
async def start_process(prepare: Callable[[Path, cgroups.Groups], GuestProcess]) -> AsyncIterator[Connection]:
    """Start what `prepare` returns. It runs in a thread, and is handed the sandbox's folder and cgroups to fill."""
    folder, groups = Path(tempfile.mkdtemp(prefix="roundpen-")), cgroups.Groups()
    try:
        guest = await uninterrupted(anyio.to_thread.run_sync(prepare, folder, groups))
        janitor = ["/bin/sh", "-c", JANITOR, "sh", str(folder), "\n".join(map(str, groups.paths))]
        command = [*janitor, *groups.in_scope(guest.command, folder)]
        async with connect_process(command, env=guest.env) as connection:
            # The watchdog runs beside a cgroup too: faced with many small processes, Linux would kill the guest.
            yield replace(
                connection, workspace=guest.workspace, python=guest.python, watchdog=True, proxy=True
            )
    finally:
        if _is_left(folder, groups):  # the janitor never ran, or was killed
            await uninterrupted(anyio.to_thread.run_sync(_remove, folder, groups))


def _is_left(folder: Path, groups: cgroups.Groups) -> bool:
    return any(path.exists() for path in (folder, *groups.paths))


def _remove(folder: Path, groups: cgroups.Groups) -> None:
    for pause in PAUSES:
        if _is_left(folder, groups):
            time.sleep(pause)
            groups.remove()
            _unlock(folder)
            shutil.rmtree(folder, ignore_errors=True)


def _unlock(folder: Path) -> None:
    """Only root can empty a folder that the agent made read-only."""
    for parent, names, _ in os.walk(folder):
        for name in names:
            with suppress(OSError):
                if not (inner := Path(parent, name)).is_symlink():
                    inner.chmod(0o700)
