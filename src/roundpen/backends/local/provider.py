"""The local backend."""

import os
import shutil
import sys
import tempfile
import time
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import anyio

from roundpen.backends.local import bubblewrap, cgroups
from roundpen.backends.local.interpreter import Interpreter
from roundpen.backends.local.packages import LAYER, make_layer
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.concurrency import uninterrupted
from roundpen.core.errors import RoundpenWarning, SandboxStartError
from roundpen.core.validation import StrPath, check_fields
from roundpen.sandbox.connection import Connection, connect_process

#: Seconds before each try to tidy up. A killed process holds its group, and can write, for a moment longer.
PAUSES = (0, 0.1, 1, 5)
#: Where an isolated sandbox sees its `packages`.
PACKAGES = "/.roundpen/site-packages"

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


@dataclass(frozen=True, kw_only=True)
class LocalCodeExecToolProvider(CodeExecToolProvider):
    """A sandbox on this machine. Its code sees a read-only system, a Python environment and its workspace.

    It also takes the settings of `CodeExecToolProvider`.

    Args:
        python: The interpreter or the virtual environment to use. The default is the one that Roundpen runs in.
        isolation: "bubblewrap", or "none" to let the code do whatever you can.

    Raises:
        SetupError: A setting is wrong, or cannot be enforced on this machine.

    Example:
        ```python
        from roundpen import LocalCodeExecToolProvider

        sandbox = LocalCodeExecToolProvider(timeout=300, env={"TZ": "UTC"})
        ```
    """

    python: StrPath | None = None
    isolation: Literal["bubblewrap", "none"] = "bubblewrap"

    def __post_init__(self) -> None:
        check_fields(self, LocalCodeExecToolProvider)
        super().__post_init__()
        if self.isolation == "none":
            warning = "With isolation='none', the agent's code can read, change and send whatever you can."
            warnings.warn(warning, RoundpenWarning, stacklevel=3)

    def enforces(self) -> set[str]:
        watched = {"memory_mb", "max_processes"} if sys.platform == "linux" else set()
        if self.isolation == "none":
            return {"packages", *watched}
        return {"network", "allow_list", "mounts", "packages", *watched, *cgroups.own_groups()}

    async def prepare(self) -> str | None:
        """Install `packages` now. Opening a sandbox does this by itself.

        Returns:
            The name of their folder in the cache, or None if there are no packages.

        Raises:
            SetupError: A package cannot be installed.
        """
        site, _ = await self._install()
        return site.parent.name if site else None

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Connection]:
        site, installed = await self._install()
        folder, groups = Path(tempfile.mkdtemp(prefix="roundpen-")), cgroups.Groups()
        try:
            command, env, workspace = await uninterrupted(
                anyio.to_thread.run_sync(self._prepare, folder, groups, site)
            )
            janitor = ["/bin/sh", "-c", JANITOR, "sh", str(folder), "\n".join(map(str, groups.paths))]
            async with connect_process([*janitor, *command], env=env) as connection:

                async def explain_loss() -> str:
                    return bubblewrap.explain(
                        await connection.explain_loss() if connection.explain_loss else ""
                    )

                yield replace(
                    connection,
                    workspace=workspace,
                    python=[f"{self._layer_in(folder)}/bin/python"] if "PYTHONPATH" in self.env else None,
                    # Beside a cgroup too: faced with many small processes, Linux would kill the guest.
                    watchdog=True,
                    proxy=True,
                    explain_loss=explain_loss,
                    details={"backend": "local", "isolation": self.isolation, **installed},
                )
        finally:
            if _is_left(folder, groups):  # the janitor never ran, or was killed
                await uninterrupted(anyio.to_thread.run_sync(_remove, folder, groups))

    @cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter.find(self.python)

    async def _install(self) -> tuple[Path | None, dict[str, str]]:
        """The folder that holds `packages`, and facts about them for the record."""
        if not self.packages:
            return None, {}
        from roundpen.backends.local.cache import install

        site, installation = await install(
            self.packages, await anyio.to_thread.run_sync(lambda: self._interpreter)
        )
        return site, installation.details()

    def _layer_in(self, folder: Path) -> str:
        """Where the sandbox finds its own packages."""
        return f"{folder}/tmp/{LAYER}" if self.isolation == "none" else f"/tmp/{LAYER}"

    def _prepare(
        self, folder: Path, groups: cgroups.Groups, site: Path | None
    ) -> tuple[list[str], dict[str, str], str]:
        """The command that starts the guest, its environment and its workspace."""
        python = self._interpreter
        guest = self.guest_command(python.executable)
        cached = {PACKAGES: site} if site else {}
        if site and self.isolation == "none":  # nothing is read-only here, so the sandbox gets a copy
            cached = {str(shutil.copytree(site, folder / site.name)): site}
        env = make_layer(folder / "tmp" / LAYER, self._layer_in(folder), python, list(cached))
        if self.isolation == "none":
            return guest, env | {"HOME": str(folder), "TMPDIR": str(folder)}, str(folder / "workspace")
        if problem := bubblewrap.missing_bubblewrap():
            raise SandboxStartError(problem)
        if limits := {name: value for name in cgroups.CONTROLLERS if (value := getattr(self, name))}:
            groups.create(limits)
        mounts = groups.mounts | cached | self.resolved_mounts()
        isolate = bubblewrap.isolate(
            folder, python, mounts, network=self.network == "open", spare_memory=bool(self.memory_mb)
        )
        return [*isolate, *guest], env | {"HOME": "/tmp"}, bubblewrap.WORKSPACE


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
