"""The local backend."""

import shutil
import sys
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import anyio

from roundpen.backends.local import bubblewrap, cgroups
from roundpen.backends.local.interpreter import Interpreter
from roundpen.backends.local.packages import LAYER, make_layer
from roundpen.backends.local.process import GuestProcess, start_process
from roundpen.backends.provider import CodeExecToolProvider
from roundpen.core.errors import RoundpenWarning, SandboxStartError
from roundpen.core.validation import StrPath, check_fields
from roundpen.sandbox.connection import Connection

#: Where an isolated sandbox sees its `packages`.
PACKAGES = "/.roundpen/site-packages"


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
        needs_bubblewrap = self.isolation != "none" or sys.platform == "win32"
        if needs_bubblewrap and (problem := bubblewrap.missing_bubblewrap()):
            raise SandboxStartError(problem)
        site, installed = await self._install()
        async with start_process(partial(self._prepare, site)) as connection:

            async def explain_loss() -> str:
                return bubblewrap.explain(await connection.explain_loss() if connection.explain_loss else "")

            details = {"backend": "local", "isolation": self.isolation, **installed}
            yield replace(connection, explain_loss=explain_loss, details=details)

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

    def _prepare(self, site: Path | None, folder: Path, groups: cgroups.Groups) -> GuestProcess:
        python = self._interpreter
        guest = self.guest_command(python.executable)
        cached = {PACKAGES: site} if site else {}
        if site and self.isolation == "none":  # nothing is read-only here, so the sandbox gets a copy
            cached = {str(shutil.copytree(site, folder / site.name)): site}
        env = make_layer(folder / "tmp" / LAYER, self._layer_in(folder), python, list(cached))
        kernel = [f"{self._layer_in(folder)}/bin/python"] if "PYTHONPATH" in self.env else None
        if self.isolation == "none":
            env |= {"HOME": str(folder), "TMPDIR": str(folder)}
            return GuestProcess(guest, env, str(folder / "workspace"), kernel)
        if limits := {name: value for name in cgroups.CONTROLLERS if (value := getattr(self, name))}:
            groups.create(limits)
        mounts = groups.mounts | cached | self.resolved_mounts()
        isolate = bubblewrap.isolate(
            folder, python, mounts, network=self.network == "open", spare_memory=bool(self.memory_mb)
        )
        return GuestProcess([*isolate, *guest], env | {"HOME": "/tmp"}, bubblewrap.WORKSPACE, kernel)
