"""Reusable sandbox settings, and the one method that a backend implements."""

import math
import os
from abc import abstractmethod
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Literal

from anyio.abc import ByteStream

from roundpen.core.errors import SetupError
from roundpen.core.tools import Tool, ToolContext, ToolProvider
from roundpen.sandbox.boot import start_guest
from roundpen.sandbox.bundle import BOOTSTRAP
from roundpen.sandbox.code_tools import CODE_TOOLS
from roundpen.sandbox.connection import Connection
from roundpen.sandbox.network import AllowList
from roundpen.sandbox.sandbox import Sandbox, StrPath


@dataclass(frozen=True, kw_only=True)
class CodeExecToolProvider(ToolProvider):
    """Settings that open one sandbox for each session, and give an agent its code tools.

    - `network`: "none", "open" or a list of hosts. The default is "none" wherever that can be enforced.
    - `env`: variables for the sandbox, as a mapping or as the names of host variables to pass in.
    - `mounts`: host folders to show read-only, as `{host: inside}` or as a list, each under `/mnt`.
    - `timeout`: seconds that a command or a cell may take, unless the call says otherwise.
    - `preload`: modules that the kernel imports ahead of the first cell.

    A backend implements `launch`, and names in `enforces` the settings that it honours.
    """

    network: Literal["none", "open"] | Sequence[str] | None = None
    memory_mb: int | None = None
    cpus: float | None = None
    max_processes: int | None = None
    env: Mapping[str, str] | Sequence[str] = ()
    mounts: Mapping[StrPath, str] | Sequence[StrPath] = ()
    timeout: float = 120.0
    preload: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name in ("memory_mb", "cpus", "max_processes", "timeout"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and 0 < value < math.inf):
                raise SetupError(f"{name} must be a number above 0. It is {value!r}.")
        for name in ("env", "mounts", "preload"):
            if isinstance(value := getattr(self, name), str | os.PathLike):
                object.__setattr__(self, name, [value])
        if isinstance(self.network, Collection) and not isinstance(self.network, str):
            AllowList(self.network)  # which refuses a malformed entry
        elif self.network not in (None, "none", "open"):
            raise SetupError(f"network must be 'none', 'open' or a list of hosts. It is {self.network!r}.")
        if self.network is None:
            object.__setattr__(self, "network", "none" if "network" in self.enforces() else "open")
        self._refuse_what_is_not_enforced()

    @abstractmethod
    def launch(self) -> AbstractAsyncContextManager[ByteStream | Connection]:
        """Run `guest_command()` in a new sandbox, yield a stream to its stdin and stdout, then clean up."""

    def enforces(self) -> set[str]:
        """Which of network, allow_list, memory_mb, cpus, max_processes and mounts this backend honours."""
        return set()

    @staticmethod
    def guest_command(*python: str) -> list[str]:
        """The command that starts the guest, given the one that starts Python 3.8 or later."""
        return [*(python or ["python3"]), "-I", "-S", "-Xutf8", "-c", BOOTSTRAP]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sandbox]:
        """Start a sandbox. It ends with the block, along with everything that runs in it."""
        async with self.launch() as launched:
            connection = launched if isinstance(launched, Connection) else Connection(launched)
            async with start_guest(self, connection) as sandbox:
                yield sandbox

    @asynccontextmanager
    async def open_tools(self, context: ToolContext) -> AsyncIterator[Sequence[Tool]]:
        yield CODE_TOOLS

    def resolved_env(self) -> dict[str, str]:
        """`env` as names and values."""
        if isinstance(self.env, Mapping):
            return {name: str(value) for name, value in self.env.items()}
        if unset := [name for name in self.env if name not in os.environ]:
            raise SetupError(f"env names {', '.join(unset)}, which this machine does not set.")
        return {name: os.environ[name] for name in self.env}

    def resolved_mounts(self) -> dict[str, Path]:
        """`mounts` as absolute paths: from the one inside the sandbox to the one on the host."""
        resolved: dict[str, Path] = {}
        for given in self.mounts:
            host = Path(os.path.abspath(os.path.expanduser(given)))
            inside = self.mounts[given] if isinstance(self.mounts, Mapping) else f"/mnt/{host.name}"
            inside = str(PurePosixPath("/workspace", inside))
            if not host.exists():
                raise SetupError(
                    f"Cannot mount {host}: it does not exist. mounts is {{host path: sandbox path}}."
                )
            if inside in resolved:
                raise SetupError(f"{host} and {resolved[inside]} would both be mounted at {inside}.")
            resolved[inside] = host
        return resolved

    def _refuse_what_is_not_enforced(self) -> None:
        asked = {
            name: name for name in ("memory_mb", "cpus", "max_processes", "mounts") if getattr(self, name)
        }
        if self.network == "none":
            asked["network"] = "network='none'"
        elif self.network != "open":
            asked["allow_list"] = "a list of allowed hosts"
        if refused := [label for name, label in asked.items() if name not in self.enforces()]:
            raise SetupError(
                f"{type(self).__name__} cannot enforce {' or '.join(refused)} here. "
                "Leave that out, or use another backend."
            )
