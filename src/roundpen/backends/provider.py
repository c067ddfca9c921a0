"""Reusable sandbox settings, and the one method that a backend implements."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass

from anyio.abc import ByteStream

from roundpen.core.errors import SetupError
from roundpen.sandbox.boot import start_guest
from roundpen.sandbox.connection import Connection
from roundpen.sandbox.guest_code import BOOTSTRAP
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.settings import SandboxSettings
from roundpen.tools.base import Tool, ToolContext, ToolProvider
from roundpen.tools.code import CODE_TOOLS

#: The sandboxes of `open_ahead` that nobody has taken yet, by the id of their provider.
_opened_ahead: dict[int, Sandbox] = {}


@dataclass(frozen=True, kw_only=True)
class CodeExecToolProvider(SandboxSettings, ToolProvider):
    """The base of all backends: settings that open one sandbox for each session.

    Put a provider in an agent's `tools` to give it the code tools. To write a backend, implement `launch`, and
    name in `enforces` the settings that it honours.

    Args:
        network: "none", "open" or a list of allowed hosts. The default is "none" wherever that can be enforced.
        memory_mb: The limit on memory, for the whole sandbox.
        cpus: The limit on processor cores.
        max_processes: The limit on processes.
        env: Environment variables, as names and values, or as the names of host variables to pass in.
        mounts: Host folders to show read-only, as `{host: inside}`, or as a list that puts each at `/mnt/NAME`.
        timeout: Seconds that a command or a cell may take, unless the call gives its own.
        preload: Modules that the kernel imports while the model thinks.
        packages: Python packages to install before the sandbox starts, such as "duckdb" or "scikit-learn==1.5".
            Your own pip fetches their wheels once, so the sandbox needs no network. Local and Docker only.

    Raises:
        SetupError: A setting is wrong, or the backend cannot enforce it.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.network is None:
            object.__setattr__(self, "network", "none" if "network" in self.enforces() else "open")
        self._refuse_what_is_not_enforced()

    @abstractmethod
    def launch(self) -> AbstractAsyncContextManager[ByteStream | Connection]:
        """Run `guest_command()` in a new sandbox.

        Returns:
            A context manager that yields a stream to the command's standard input and output, or a `Connection`
            that says more, and that removes the sandbox at its end.
        """

    def enforces(self) -> set[str]:
        """Return the settings that this backend honours.

        Returns:
            Any of "network", "allow_list", "memory_mb", "cpus", "max_processes", "mounts" and "packages".
        """
        return set()

    async def prepare(self) -> str | None:
        """Do the slow work that all sandboxes of this provider share, such as building an image.

        Calling this is optional. A benchmark does, so that the work does not count as part of a trial.

        Returns:
            The id of what was prepared, such as an image, or None.

        Raises:
            SetupError: No sandbox of this provider could start.
        """
        return None

    @staticmethod
    def guest_command(*python: str) -> list[str]:
        """Return the command that starts Roundpen's program inside a sandbox.

        Args:
            *python: The command that starts Python 3.8 or later there. The default is `python3`.

        Returns:
            The command and its arguments.
        """
        return [*(python or ["python3"]), "-I", "-S", "-Xutf8", "-c", BOOTSTRAP]

    @asynccontextmanager
    async def open(self) -> AsyncIterator[Sandbox]:
        """Start a sandbox, for use with `async with`.

        Yields:
            The sandbox. It ends with the block, along with everything that runs in it.

        Raises:
            SandboxStartError: The sandbox did not start.
        """
        if sandbox := _opened_ahead.pop(id(self), None):
            yield sandbox
            return
        async with self.launch() as launched:
            connection = launched if isinstance(launched, Connection) else Connection(launched)
            async with start_guest(self, connection) as sandbox:
                yield sandbox

    @asynccontextmanager
    async def open_tools(self, context: ToolContext) -> AsyncIterator[Sequence[Tool]]:
        """Yield the code tools: `shell`, `python` and the file tools. They work in the sandbox of `context`."""
        yield CODE_TOOLS

    def _refuse_what_is_not_enforced(self) -> None:
        if self.packages and "packages" not in self.enforces():
            raise SetupError(
                f"{type(self).__name__} cannot install packages. "
                "Put them in its image or template, or use the local or Docker backend."
            )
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


@asynccontextmanager
async def open_ahead(provider: CodeExecToolProvider) -> AsyncIterator[Sandbox]:
    """Open the sandbox that the provider's next `open` will yield. It ends with this block."""
    async with provider.open() as sandbox:
        _opened_ahead[id(provider)] = sandbox
        try:
            yield sandbox
        finally:
            _opened_ahead.pop(id(provider), None)


def provider_of(sandbox: Sandbox) -> CodeExecToolProvider:
    """The provider that opened a sandbox, and that can open another like it."""
    assert isinstance(sandbox.settings, CodeExecToolProvider)
    return sandbox.settings
