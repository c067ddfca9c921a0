"""A way round the engine, for a container on this machine: two named pipes in a folder that it mounts.

The engine passes an attached container's bytes through two processes of its own, which doubles the cost of a cell
and of a file. The launcher takes the pipes if it can. Their names are removed before any of the agent's code runs.
"""

import asyncio
import os
import shutil
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint_if_cancelled

from roundpen.backends.docker.ownership import temporary_prefix

INSIDE = "/.roundpen-pipes"
READ_AHEAD = 2 * 1024**2
BOOT_ID = "/proc/sys/kernel/random/boot_id"
# A pipe leads nowhere from another kernel, such as a virtual machine's. Opening one for both reading and writing
# first keeps the shell from waiting for a harness that has died.
TAKE_PIPES = f"""
exec 4>&1
if {{ read -r ours <{BOOT_ID} && read -r theirs <{INSIDE}/boot_id && [ "$ours" = "$theirs" ] &&
    true 3<>{INSIDE}/in 3<>{INSIDE}/out; }} 2>/dev/null
then
    exec 3<>{INSIDE}/in <{INSIDE}/in 3<>{INSIDE}/out >{INSIDE}/out 3<&-
    report=piped
fi
"""

#: The sockets of engines with which the pipes have failed. None stands for all that are remote.
engines_without_pipes: set[str | None] = {None}


class Pipes(ByteStream):
    """The stream works once `connect` has been called."""

    def __init__(self, stack: ExitStack) -> None:
        # Any user of the container may open the pipes. The outer folder keeps this machine's other users away.
        outer = tempfile.mkdtemp(prefix=temporary_prefix())
        stack.callback(shutil.rmtree, outer, ignore_errors=True)
        self._folder = Path(outer, "pipes")
        self._folder.mkdir()
        self._folder.chmod(0o755)
        (self._folder / "boot_id").write_bytes(Path(BOOT_ID).read_bytes())
        for name in ("in", "out"):
            os.mkfifo(self._folder / name)
        for path in self._folder.iterdir():
            path.chmod(0o666)
        self._out, reader, self._in = (
            stack.enter_context(open(self._folder / name, mode, 0, opener=_without_waiting))  # noqa: SIM115
            for name, mode in (("out", "rb"), ("in", "rb"), ("in", "wb"))
        )
        reader.close()  # a pipe opens for writing only while it has a reader
        self._received = asyncio.StreamReader(READ_AHEAD)
        self._transport: asyncio.BaseTransport | None = None

    def mounts(self, files: Mapping[str, str]) -> list[dict[str, Any]]:
        """The mount of the pipes, and one for each of these texts, by its path in the container."""
        sources = {INSIDE: self._folder}
        for number, (target, text) in enumerate(files.items()):
            sources[target] = self._folder.with_name(str(number))
            sources[target].write_text(text)
            sources[target].chmod(0o444)
        return [
            {"Type": "bind", "Source": str(source), "Target": target, "ReadOnly": True}
            for target, source in sources.items()
        ]

    async def connect(self) -> None:
        """Call this once the container has opened them. Their folder stays, or `docker cp` would fail on it."""
        for path in self._folder.iterdir():
            path.unlink()
        protocol = asyncio.StreamReaderProtocol(self._received)
        self._transport, _ = await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, self._out)

    async def receive(self, max_bytes: int = 65536) -> bytes:
        if data := await self._received.read(max_bytes):
            return data
        raise anyio.EndOfStream

    async def send(self, item: bytes) -> None:
        await checkpoint_if_cancelled()
        rest = memoryview(item)
        while rest:
            if self._in.closed:
                raise anyio.ClosedResourceError
            try:
                rest = rest[os.write(self._in.fileno(), rest) :]
            except BlockingIOError:
                await anyio.wait_writable(self._in)

    async def send_eof(self) -> None:
        if not self._in.closed:
            anyio.notify_closing(self._in)
            self._in.close()

    async def aclose(self) -> None:
        await self.send_eof()
        if self._transport:
            self._transport.close()


@asynccontextmanager
async def offer_pipes(*, wanted: bool) -> AsyncIterator[Pipes | None]:
    """Yields None where no pipes can be made."""
    with ExitStack() as stack:
        try:
            pipes = Pipes(stack) if wanted and sys.platform == "linux" else None
        except OSError:
            pipes = None
        try:
            yield pipes
        finally:
            if pipes:
                await pipes.aclose()


def _without_waiting(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)
