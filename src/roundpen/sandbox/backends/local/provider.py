"""The local backend."""

import os
import shutil
import tempfile
import warnings
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import anyio

from roundpen.core.errors import RoundpenWarning, SandboxStartError, SetupError
from roundpen.sandbox.backends.local import bubblewrap
from roundpen.sandbox.backends.local.interpreter import Interpreter
from roundpen.sandbox.connection import Connection, connect_process
from roundpen.sandbox.provider import CodeExecToolProvider

# Runs the sandbox and then removes its folder. Being a process apart, it does so after a SIGKILL of ours too.
JANITOR = """
folder=$1; shift
"$@"; status=$?
command -p rm -rf "$folder" 2>/dev/null || { command -p chmod -R u+rwx "$folder"; command -p rm -rf "$folder"; }
exit $status
"""


@dataclass(frozen=True, kw_only=True)
class LocalCodeExecToolProvider(CodeExecToolProvider):
    """A sandbox on this machine. Its code sees a read-only system, a Python environment and its workspace.

    `python` is the interpreter or the virtual environment to use; the default is the one that Roundpen runs
    in. With `isolation="none"` the code can do whatever you can.
    """

    python: str | os.PathLike[str] | None = None
    isolation: Literal["bubblewrap", "none"] = "bubblewrap"

    def __post_init__(self) -> None:
        if self.isolation not in ("bubblewrap", "none"):
            raise SetupError(f"isolation must be 'bubblewrap' or 'none'. It is {self.isolation!r}.")
        super().__post_init__()
        if self.isolation == "none":
            warning = "With isolation='none', the agent's code can read, change and send whatever you can."
            warnings.warn(warning, RoundpenWarning, stacklevel=3)

    def enforces(self) -> set[str]:
        return set() if self.isolation == "none" else {"network", "mounts"}

    @asynccontextmanager
    async def launch(self) -> AsyncIterator[Connection]:
        folder = Path(tempfile.mkdtemp(prefix="roundpen-"))
        try:
            command, env, workspace = await anyio.to_thread.run_sync(self._prepare, folder)
            async with connect_process(
                ["/bin/sh", "-c", JANITOR, "sh", str(folder), *command], env=env
            ) as connection:

                async def explain_loss() -> str:
                    return bubblewrap.explain(
                        await connection.explain_loss() if connection.explain_loss else ""
                    )

                details = {"backend": "local", "isolation": self.isolation}
                yield replace(connection, workspace=workspace, explain_loss=explain_loss, details=details)
        finally:
            if folder.exists():  # noqa: ASYNC240 (the janitor never ran, or was killed)
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(shutil.rmtree, folder, True)

    @cached_property
    def _interpreter(self) -> Interpreter:
        return Interpreter.find(self.python)

    def _prepare(self, folder: Path) -> tuple[list[str], dict[str, str], str]:
        """The command that starts the guest, its environment and its workspace."""
        python = self._interpreter
        guest = self.guest_command(python.executable)
        env = {"PATH": f"{os.path.dirname(python.executable)}:/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin"}
        if python.user_site:
            env["PYTHONPATH"] = python.user_site
        if self.isolation == "none":
            return guest, env | {"HOME": str(folder), "TMPDIR": str(folder)}, str(folder / "workspace")
        if problem := bubblewrap.missing_bubblewrap():
            raise SandboxStartError(problem)
        isolate = bubblewrap.isolate(folder, python, self.resolved_mounts(), network=self.network == "open")
        return [*isolate, *guest], env | {"HOME": "/tmp"}, bubblewrap.WORKSPACE
