"""The guest's end of the channel."""

from __future__ import annotations

import fcntl
import json
import time
from contextlib import suppress

from . import wire
from .loop import Loop, Reader, Writer, until

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Awaitable, Callable

F_SETPIPE_SZ = 1031


class Cancelled(Exception):
    """The host no longer wants the result."""


class Call:
    """One stream, which the host opened to have something done."""

    def __init__(self, flow: wire.Flow) -> None:
        self.flow = flow
        self.cancelled = False

    async def receive(self, limit: int = wire.WINDOW) -> bytes:
        await self.wait(lambda: self.flow.inbox)
        return self.flow.pull(limit)

    async def receive_blob(self) -> bytes:
        (size,) = wire.LENGTH.unpack(await self._receive_exactly(wire.LENGTH.size))
        return await self._receive_exactly(size)

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            await self.wait(lambda: self.flow.credit)
            rest = self.flow.push(rest)

    async def wait(self, condition: Callable[[], object], timeout: float | None = None) -> bool:
        """Like `until`, but a cancel ends the wait, and the call."""
        await until(lambda: self.cancelled or condition(), timeout)
        if self.cancelled:
            raise Cancelled
        return bool(condition())

    async def give_way(self) -> None:
        """In long work, let the other calls run, and a cancel end this one."""
        await self.wait(lambda: False, 0)

    async def _receive_exactly(self, size: int) -> bytes:
        data = bytearray()
        while len(data) < size:
            data += await self.receive(size - len(data))
        return bytes(data)


class Link:
    """Serves calls over standard input and output, each in a task of its own."""

    def __init__(self, loop: Loop, handle: Callable[[Call, dict[str, Any]], Awaitable[object]]) -> None:
        self._loop, self._handle = loop, handle
        self._calls: dict[int, Call] = {}
        self._decoder, self._outbox = wire.Decoder(), wire.Outbox()
        self._reader, self._writer = Reader(loop, 0, self._receive), Writer(loop, 1)
        self._last_heard = time.monotonic()
        for fd in (0, 1):
            with suppress(OSError):  # a pipe that holds a whole frame halves the cost of moving a file
                fcntl.fcntl(fd, F_SETPIPE_SZ, wire.MAX_PAYLOAD)
        loop.start(self._send_frames())

    async def serve(self, greeting: bytes, lease: float | None) -> None:
        """Return when the host has gone, or has been silent for longer than the lease."""
        self._writer.write(greeting)
        while not await until(lambda: self._reader.closed or self._writer.closed, lease and lease / 4):
            self._reader.drain()  # the silence may have been ours
            if lease and time.monotonic() - self._last_heard > lease:
                return

    def _receive(self, data: bytes) -> None:
        self._last_heard = time.monotonic()
        for kind, number, payload in self._decoder.feed(data):
            call = self._calls.get(number)
            if kind == wire.PING:
                self._outbox.put(wire.PING, 0)
            elif kind == wire.OPEN:
                call = self._calls[number] = Call(wire.Flow(number, self._outbox))
                self._loop.start(self._answer(call))
            elif call and kind == wire.CANCEL:
                call.cancelled = True
            elif call:
                call.flow.accept(kind, payload)

    async def _send_frames(self) -> None:
        while await until(lambda: self._outbox and not self._writer.pending):
            self._writer.write(self._outbox.take())

    async def _answer(self, call: Call) -> None:
        failure = b""
        try:
            result = await self._handle(call, json.loads(await call.receive_blob()))
            if result is not None:
                await call.send(wire.message(result))
        except Cancelled:
            pass
        except Exception as error:  # one call's failure, even for want of memory, is not the guest's
            failure = json.dumps(_describe(error)).encode()
        del self._calls[call.flow.number]
        self._outbox.put(wire.END, call.flow.number, failure)
        if not self._writer.pending:  # now, and not after another round of the loop
            self._writer.write(self._outbox.take())


def _describe(error: Exception) -> dict[str, object]:
    if isinstance(error, OSError) and error.errno:
        return {"errno": error.errno, "message": error.strerror, "path": str(error.filename or "")[:4096]}
    return {"message": f"{type(error).__name__}: {error}"[:4096]}
