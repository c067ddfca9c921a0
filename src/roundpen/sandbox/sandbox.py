"""A running sandbox."""

import math
import os
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

from roundpen.core.errors import SandboxLostError
from roundpen.core.messages import Image
from roundpen.core.text import well_formed
from roundpen.core.validation import StrPath
from roundpen.guest import wire
from roundpen.sandbox.bridge import Bridge
from roundpen.sandbox.files.background import BackgroundCopy, Step
from roundpen.sandbox.files.plans import plan_inputs, plan_outputs
from roundpen.sandbox.files.systems import HostFiles, SandboxFiles
from roundpen.sandbox.files.transfer import deliver, upload
from roundpen.sandbox.guest_client import COMMAND_SLACK, GuestClient, receive_output
from roundpen.sandbox.kernel import Kernel
from roundpen.sandbox.replies import COMMAND_REPLY
from roundpen.sandbox.results import CellResult, CommandResult, Transfer

MAX_READ = 1024**3
MAX_IMAGE = 5 * 1024**2
MAX_IMAGES = 20


class Sandbox:
    """A running sandbox, which runs commands and Python, and moves files.

    Get one from `provider.open()`, `session.sandbox` or `ToolContext.sandbox`. Relative paths start at the
    workspace. Calls may overlap, and may be cancelled. Every method raises `SandboxLostError` once the sandbox
    has died.

    Example:
        ```python
        from roundpen import LocalCodeExecToolProvider

        async with LocalCodeExecToolProvider().open() as sandbox:
            await sandbox.run_python("total = 3 + 4")
            cell = await sandbox.run_python("total")
        print(cell.value)  # 7
        ```
    """

    def __init__(self, client: GuestClient) -> None:
        self._client = client
        # These, and the members that have only a comment, are for Roundpen's own use.
        self.files, self.kernel, self.channel = SandboxFiles(client), Kernel(client), client.channel
        self.settings, self.details, self.refusals = client.settings, client.details, client.refusals
        self.scratch, self.is_attached = client.scratch, client.number != 0
        self.keeps_background = False
        self.bridge = client.bridge
        self.background_copy: BackgroundCopy | None = None

    @property
    def workspace(self) -> str:
        """The folder in which the agent works. It is `/workspace` wherever the backend allows."""
        return self._client.workspace

    async def run_command(
        self,
        command: str,
        *,
        timeout: float | None = None,
        cwd: StrPath | None = None,
        env: Mapping[str, str] | None = None,
        input: str | bytes | None = None,
        user: str | int | None = None,
    ) -> CommandResult:
        """Run a shell script, with bash if there is one and otherwise with `sh`.

        The script's directory and exported variables carry over to the next command, unless this call has its
        own `cwd`, `env` or `user`.

        Args:
            command: The script.
            timeout: Seconds after which everything that the command started is ended. The default is the
                provider's `timeout`.
            cwd: The directory for this call.
            env: More environment variables for this call.
            input: The command's standard input, which is otherwise empty.
            user: A name or a number to run as. It is refused where the backend cannot change users.

        Returns:
            The exit code and the output. A failed command or a timeout is a result, not an exception.

        Raises:
            ValueError: The timeout is not above 0, or a name in `env` is not valid.
        """
        if bad := [name for name in env or () if not (name.isidentifier() and name.isascii())]:
            raise ValueError(f"{bad[0]!r} is not a name that a shell variable can have.")
        timeout, started = self._timeout(timeout), time.monotonic()
        async with self._client.call(
            "commands.run",
            command=_without_nul(command, "A command"),
            timeout=timeout,
            patience=timeout + COMMAND_SLACK,
            cwd=cwd and _path(cwd),
            env={name: _without_nul(str(value), "A variable") for name, value in (env or {}).items()},
            has_input=input is not None,
            user=_name_of(user),
        ) as call:
            if input is not None:
                await call.send(wire.blob(input.encode() if isinstance(input, str) else input))
            stdout, stderr = await receive_output(call), await receive_output(call)
            reply = await call.receive_message(COMMAND_REPLY)
        return CommandResult(stdout=stdout, stderr=stderr, duration=time.monotonic() - started, **vars(reply))

    async def run_python(self, code: str, *, timeout: float | None = None) -> CellResult:
        """Run a cell in the kernel, the Python process whose variables last from one cell to the next.

        Args:
            code: The cell.
            timeout: Seconds after which the cell is interrupted. The default is the provider's `timeout`.

        Returns:
            The output, the last expression's value and the figures. An exception in the cell or a timeout is a
            result too.

        Raises:
            ValueError: The timeout is not above 0.
        """
        started = time.monotonic()
        stdout, stderr, reply = await self._client.ask_kernel("run", self._timeout(timeout), code=code)
        error = str(reply.lost) if reply.lost else reply.error
        lost = reply.lost or reply.lost_earlier or next(iter(self.kernel.take_losses()), None)
        return CellResult(
            stdout=stdout,
            stderr=stderr,
            value=reply.value and well_formed(reply.value),
            error=error and well_formed(error),
            timed_out=reply.timed_out,
            omitted_bytes=reply.omitted_bytes,
            out_of_memory=reply.out_of_memory,
            too_many_processes=reply.too_many_processes,
            figures=list(reply.figures),
            images=await self._read_figures(reply.figures[:MAX_IMAGES]),
            kernel_lost=str(lost) if lost else None,
            duration=time.monotonic() - started,
        )

    async def read_file_bytes(
        self, path: StrPath, *, max_bytes: int = MAX_READ, user: str | int | None = None
    ) -> bytes:
        """Read a whole file into memory. For a file of any size, use `save_output_files`.

        Args:
            path: The file in the sandbox.
            max_bytes: The largest size to accept.
            user: The user to read as.

        Returns:
            The file's contents.

        Raises:
            OSError: The file cannot be read, or is larger than `max_bytes`.
        """
        return await self.files.as_user(user).read(_path(path), max_bytes)

    async def write_file_bytes(self, path: StrPath, data: bytes, *, user: str | int | None = None) -> None:
        """Create or replace a file, and create the folders that it needs.

        Args:
            path: The file in the sandbox.
            data: Its contents.
            user: The user to write as.

        Raises:
            OSError: The file cannot be written.
        """
        size = memoryview(data).nbytes
        async with self._client.call("files.write", path=_path(path), size=size, user=_name_of(user)) as call:
            await call.send(data)
            await call.receive_all(0)

    async def upload_files(
        self,
        *paths: StrPath,
        dest_dir: StrPath = ".",
        source_env: "Sandbox | None" = None,
        user: str | int | None = None,
    ) -> Transfer:
        """Copy files into the sandbox, each under its own name.

        Args:
            *paths: Files, folders and globs. Version control, caches and `.env` files in a folder are left out.
            dest_dir: The folder in the sandbox that they go to.
            source_env: Another sandbox to copy from, in place of the host.
            user: The user who will own the files.

        Returns:
            What was copied, and what was left out.

        Raises:
            FileNotFoundError: A path matches nothing.
            SetupError: Two inputs have the same name.
            TransferLimitError: There are too many files or bytes.
        """
        source = source_env.files if source_env else HostFiles()
        plan = plan_inputs(await source.scan(as_texts(paths)), source_env.workspace if source_env else None)
        return await upload(plan.under(_path(dest_dir)), source, self.files.as_user(user))

    async def save_output_files(
        self,
        paths: StrPath | Iterable[StrPath],
        output_dir: StrPath,
        *,
        dest_env: "Sandbox | None" = None,
        user: str | int | None = None,
    ) -> Transfer:
        """Copy files out of the sandbox, keeping their relative paths.

        Args:
            paths: Files, folders and globs in the sandbox.
            output_dir: The folder that they go to. A different file that has an output's name is moved aside.
            dest_env: Another sandbox to copy to, in place of the host.
            user: The user to read as.

        Returns:
            Where each file is now. A file that could not be copied is in `omitted`, with the reason.

        Raises:
            FileNotFoundError: A path matches nothing.
        """
        source = self.files.as_user(user)
        plan = plan_outputs(await source.scan(as_texts(paths)), self.workspace)
        destination = dest_env.files if dest_env else None
        return await deliver(plan, source, _path(output_dir), destination, move_aside=True)

    @asynccontextmanager
    async def attach(self) -> AsyncIterator["Sandbox"]:
        # The same files, with another shell state and another kernel.
        async with self._client.attach() as client:
            yield self._with(client)

    async def stop_commands(self) -> None:
        # Ends the commands that are running, as their timeout would. Each call still returns its output.
        await self._client.do("commands.stop")

    def with_bridge(self, bridge: Bridge) -> "Sandbox":
        # The same shell state and kernel, whose cells can now call tools.
        return self._with(replace(self._client, bridge=bridge))

    def watched_by(self, watcher: Callable[[str], object]) -> "Sandbox":
        # The same sandbox, which tells `watcher` the name of each request.
        return self._with(replace(self._client, watcher=watcher))

    def waiting_for(self, copy: BackgroundCopy | None) -> "Sandbox":
        # The same sandbox, in which everything waits until the copy is whole.
        if copy is self.background_copy:
            return self
        sandbox = self._with(replace(self._client, wait_for_inputs=copy.wait if copy else None))
        sandbox.background_copy = copy
        return sandbox

    def without_waiting(self) -> "Sandbox":
        # The same sandbox, for work that needs none of the files of its background copy.
        return self.waiting_for(None)

    @property
    def lacks_inputs(self) -> bool:
        # Whether a background copy has yet to end.
        return bool(self.background_copy and not self.background_copy.has_ended)

    async def wait_for_inputs(self) -> None:
        if self.background_copy:
            await self.background_copy.wait()

    async def once_it_has_inputs(self, step: Step) -> None:
        # Takes the step now, or else leaves it for the end of the background copy, before anything else can run.
        if self.background_copy and self.lacks_inputs:
            self.background_copy.then(step)
        else:
            await step(self.files)

    def _with(self, client: GuestClient) -> "Sandbox":
        sandbox = Sandbox(client)
        sandbox.keeps_background, sandbox.background_copy = self.keeps_background, self.background_copy
        return sandbox

    async def end_processes(self) -> None:
        # Ends every command, background job and kernel. The files stay.
        await self._client.do("main.end_processes")

    async def prepare_for_tests(self) -> None:
        # From now on, a call that is stopped leaves its background jobs running, since tests may need them. And a
        # command with a `user` gets the sandbox's own variables, without the defaults that suit an agent.
        await self._client.do("main.prepare_for_tests")
        self.keeps_background = True

    async def start_over(self, user: str) -> None:
        # For the next agent: a new shell state and kernel, as this user. Files and background jobs stay.
        await self._client.do("main.start_over", user=user)

    def check_is_alive(self) -> None:
        if loss := self._client.channel.loss:
            raise SandboxLostError(loss)

    def _timeout(self, asked: float | None) -> float:
        if asked is not None and not 0 < asked < math.inf:
            raise ValueError(f"A timeout must be a number of seconds above 0. It is {asked!r}.")
        return asked or self.settings.timeout

    async def _read_figures(self, paths: Iterable[str]) -> list[Image]:
        images = []
        for path in paths:
            with suppress(OSError):  # too large to show, or removed by the cell
                images.append(Image(data=await self.read_file_bytes(path, max_bytes=MAX_IMAGE), path=path))
        return images


def as_texts(paths: StrPath | Iterable[StrPath]) -> list[str]:
    return [_path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def _name_of(user: str | int | None) -> str | None:
    return None if user is None else str(user)


def _path(path: StrPath) -> str:
    return _without_nul(os.fspath(path), "A path")


def _without_nul(text: str, what: str) -> str:
    if "\0" in text:
        raise ValueError(f"{what} cannot hold a NUL character.")
    return text
