"""A running sandbox."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress

from roundpen.core.messages import Image
from roundpen.core.text import well_formed
from roundpen.guest import wire
from roundpen.sandbox.places import HostFiles, SandboxFiles
from roundpen.sandbox.plans import plan_inputs, plan_outputs
from roundpen.sandbox.replies import COMMAND_REPLY
from roundpen.sandbox.results import CellResult, CommandResult, Transfer
from roundpen.sandbox.seat import COMMAND_SLACK, Seat, receive_output
from roundpen.sandbox.transfer import deliver, upload

StrPath = str | os.PathLike[str]

MAX_READ = 1024**3
MAX_IMAGE = 5 * 1024**2
MAX_IMAGES = 20


class Sandbox:
    """Runs commands and Python, and moves files. Relative paths start at the workspace.

    Calls may overlap, and may be cancelled. A timeout is a result. File errors are Python's own, and a sandbox
    that has died raises `SandboxLostError`. `user=` is refused where the backend cannot honour it.
    """

    def __init__(self, seat: Seat) -> None:
        self.seat = seat

    @property
    def workspace(self) -> str:
        return self.seat.workspace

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
        """Run a shell script, with bash if there is one. Its directory and exports carry over to the next.

        `cwd`, `env` and `user` hold for this call alone, and then nothing carries over.
        """
        if bad := [name for name in env or () if not (name.isidentifier() and name.isascii())]:
            raise ValueError(f"{bad[0]!r} is not a name that a shell variable can have.")
        timeout, started = self._timeout(timeout), time.monotonic()
        async with self.seat.call(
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
        """Run a cell in the kernel, whose variables last from one cell to the next."""
        started = time.monotonic()
        stdout, stderr, reply = await self.seat.ask_kernel("run", self._timeout(timeout), code=code)
        error = str(reply.lost) if reply.lost else reply.error
        lost = reply.lost or reply.lost_earlier or next(iter(self.seat.untold), None)
        self.seat.untold.clear()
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
        """A whole file. One over `max_bytes` is an `OSError`; `save_output_files` streams any size."""
        async with self.seat.call(
            "files.read", path=_path(path), limit=max_bytes, user=_name_of(user)
        ) as call:
            return await call.receive_all(max_bytes)

    async def write_file_bytes(self, path: StrPath, data: bytes, *, user: str | int | None = None) -> None:
        """Create or replace a file, and the folders that it needs."""
        size = memoryview(data).nbytes
        async with self.seat.call("files.write", path=_path(path), size=size, user=_name_of(user)) as call:
            await call.send(data)
            await call.receive_all(0)

    async def upload_files(
        self,
        *paths: StrPath,
        dest_dir: StrPath = ".",
        source_env: "Sandbox | None" = None,
        user: str | int | None = None,
    ) -> Transfer:
        """Copy files, folders and globs in, each under its own name, from the host or from `source_env`."""
        source = SandboxFiles(source_env.seat) if source_env else HostFiles()
        plan = plan_inputs(await source.scan(as_texts(paths)), source_env.workspace if source_env else None)
        return await upload(plan.under(_path(dest_dir)), source, SandboxFiles(self.seat, _name_of(user)))

    async def save_output_files(
        self,
        paths: StrPath | Iterable[StrPath],
        output_dir: StrPath,
        *,
        dest_env: "Sandbox | None" = None,
        user: str | int | None = None,
    ) -> Transfer:
        """Copy files, folders and globs out, to the host or to `dest_env`, keeping their relative paths."""
        source = SandboxFiles(self.seat, _name_of(user))
        plan = plan_outputs(await source.scan(as_texts(paths)), self.workspace)
        destination = dest_env.seat if dest_env else None
        return await deliver(plan, source, _path(output_dir), destination, move_aside=True)

    def _timeout(self, asked: float | None) -> float:
        if asked is not None and not 0 < asked < math.inf:
            raise ValueError(f"A timeout must be a number of seconds above 0. It is {asked!r}.")
        return asked or self.seat.provider.timeout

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
