"""The host's end of the channel. It believes nothing that the guest sends."""

import itertools
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import anyio
from pydantic import TypeAdapter

from roundpen.core.concurrency import in_background
from roundpen.core.errors import SandboxError, SandboxLostError
from roundpen.core.text import printable
from roundpen.guest import wire
from roundpen.sandbox.connection import Connection

T = TypeVar("T")

HEARTBEAT = 3.0
SILENCE_LIMIT = 60.0
CANCEL_WAIT = 5.0
SLOWEST_RATE = 4096  # bytes a second
MAX_MESSAGE = 64 * 1024 * 1024

STREAM_ERRORS = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.ClosedResourceError, OSError)


class Call:
    """One stream to the guest. It may be kept waiting for `patience` seconds at a time; None is for ever."""

    def __init__(self, channel: "Channel", flow: wire.Flow, patience: float | None) -> None:
        self.flow, self.patience = flow, patience
        self.waited = 0.0
        self.received = 0
        self.ended = False
        self._channel = channel
        self._error: Exception | None = None
        self._changed: anyio.Event | None = None

    async def send(self, data: bytes | memoryview) -> None:
        rest = memoryview(data)
        while not self.ended and (rest := self._push(rest)):
            await self._change()
        if self._error:
            raise self._error

    async def receive(self, limit: int = wire.WINDOW) -> bytes:
        """The next bytes, or none once the guest has ended the call."""
        await self._has_more()
        return self._pull(limit)

    async def receive_up_to(self, size: int) -> bytes:
        pieces = []
        while size and (piece := await self.receive(size)):
            pieces.append(piece)
            size -= len(piece)
        return b"".join(pieces)

    async def receive_all(self, limit: int) -> bytes:
        data = await self.receive_up_to(limit + 1)
        if len(data) > limit:
            raise wire.ProtocolError(f"more than the {limit:,} bytes that were asked for")
        return data

    async def receive_blob(self, limit: int) -> bytes:
        (size,) = wire.LENGTH.unpack(await self.receive_exactly(wire.LENGTH.size))
        if size > limit:
            raise wire.ProtocolError(f"a reply of {size:,} bytes")
        return await self.receive_exactly(size)

    async def receive_message(self, shape: TypeAdapter[T]) -> T:
        data = await self.receive_blob(MAX_MESSAGE)
        await self.receive_all(0)  # a message is a call's last word
        return _parse(data, shape)

    async def receive_next(self, shape: TypeAdapter[T]) -> T | None:
        """One of a series of messages, or None at their end."""
        return _parse(await self.receive_blob(MAX_MESSAGE), shape) if await self._has_more() else None

    def notify(self) -> None:
        if self._changed:
            self._changed.set()
            self._changed = None

    def end(self, error: Exception | None) -> None:
        self.ended, self._error = True, error
        self.notify()

    async def wait_for_end(self) -> None:
        while not self.ended:
            await self._change()

    @property
    def is_waiting(self) -> bool:
        return self._changed is not None

    async def _has_more(self) -> bool:
        while not (self.flow.inbox or self.ended):
            await self._change()
        if self._error and not self.flow.inbox:
            raise self._error
        return bool(self.flow.inbox)

    def _pull(self, limit: int) -> bytes:
        data = self.flow.pull(limit)
        self.received += len(data)
        self._forgive(len(data))
        self._channel.flush()
        return data

    def _push(self, data: memoryview) -> memoryview:
        rest = self.flow.push(data)
        self._forgive(len(data) - len(rest))
        self._channel.flush()
        return rest

    def _forgive(self, moved: int) -> None:
        """Only bytes buy time, so that a dribble cannot keep a call waiting for ever."""
        self.waited = max(0.0, self.waited - moved / SLOWEST_RATE)

    async def _change(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    async def receive_exactly(self, size: int) -> bytes:
        data = self._pull(size) if size <= len(self.flow.inbox) else await self.receive_up_to(size)
        if len(data) < size:
            raise wire.ProtocolError("a reply that was cut short")
        return data


class Channel:
    """Any number of calls at once, over one byte stream. When the stream breaks, they all fail."""

    def __init__(self, connection: Connection) -> None:
        self.loss: str | None = None
        self._connection = connection
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count(1)
        self._outbox = wire.Outbox()
        self._has_frames = anyio.Event()
        self._silence = 0.0
        self._is_explaining = False

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        try:
            async with in_background(self._read, self._write, self._keep_watch):
                yield
        finally:
            self._fail("The sandbox is closed.")

    @asynccontextmanager
    async def call(self, op: str, *, patience: float | None = 120, **arguments: Any) -> AsyncIterator[Call]:
        """Ask the guest to do `op`. If the block ends early, the guest stops, and is given time to."""
        await anyio.lowlevel.checkpoint_if_cancelled()
        if self.loss:
            raise SandboxLostError(self.loss)
        request = wire.message({"op": op, **arguments})
        number = next(self._numbers)
        call = self._calls[number] = Call(self, wire.Flow(number, self._outbox), patience)
        self._outbox.put(wire.OPEN, number)
        try:
            await call.send(request)
            yield call
        except wire.ProtocolError as error:
            self._fail(_nonsense(error))
            raise SandboxLostError(self.loss) from None
        finally:
            if not call.ended:
                self._outbox.put(wire.CANCEL, number)
                self.flush()
                with anyio.move_on_after(CANCEL_WAIT, shield=True):
                    await call.wait_for_end()
            self._calls.pop(number, None)

    def flush(self) -> None:
        if self._outbox:
            self._has_frames.set()

    async def _read(self) -> None:
        decoder = wire.Decoder()
        try:
            while True:
                data = await self._connection.stream.receive(wire.WINDOW)
                self._silence = 0.0
                for frame in decoder.feed(data):
                    self._dispatch(*frame)
        except wire.ProtocolError as error:
            self._fail(_nonsense(error))
        except (*STREAM_ERRORS, SandboxError) as error:
            await self._explain(error)

    def _dispatch(self, kind: int, number: int, payload: bytearray) -> None:
        call = self._calls.get(number)
        if call and kind == wire.END:
            call.end(_error_from(payload) if payload else None)
        elif call and not call.ended:
            call.flow.accept(kind, payload)
            call.notify()

    async def _write(self) -> None:
        try:
            while True:
                await self._has_frames.wait()
                while self._outbox:
                    await self._connection.stream.send(self._outbox.take())
                self._has_frames = anyio.Event()
        except (*STREAM_ERRORS, SandboxError) as error:
            await self._explain(error)

    async def _keep_watch(self) -> None:
        """Time is counted in beats, so that a host that was asleep does not blame the guest."""
        while not self.loss:
            await anyio.sleep(HEARTBEAT)
            self._outbox.put(wire.PING, 0)
            self.flush()
            self._silence += HEARTBEAT
            if self._silence > SILENCE_LIMIT:
                self._fail(f"The sandbox has been silent for {SILENCE_LIMIT:g} s.")
            for call in self._calls.values():
                call.waited += HEARTBEAT * call.is_waiting
                if call.patience is not None and call.waited > call.patience + HEARTBEAT:
                    self._fail(f"The sandbox left a call unanswered for {call.patience:g} s.")

    async def _explain(self, error: Exception) -> None:
        if self._is_explaining:  # both directions have broken
            return
        self._is_explaining = True
        self._fail(f"The sandbox was lost. {await explain_loss(self._connection, error)}".strip())

    def _fail(self, reason: str) -> None:
        self.loss = self.loss or reason
        for call in self._calls.values():
            if not call.ended:
                call.end(SandboxLostError(self.loss))


async def explain_loss(connection: Connection, error: Exception) -> str:
    """Why a stream ended, as well as its backend knows."""
    if connection.explain_loss and not isinstance(error, SandboxError):
        with anyio.move_on_after(15), suppress(Exception):
            return printable(await connection.explain_loss())
    return printable(str(error))


def _parse(data: bytes, shape: TypeAdapter[T]) -> T:
    try:
        return shape.validate_python(json.loads(data))
    except (ValueError, RecursionError) as error:
        raise wire.ProtocolError("a reply of the wrong shape") from error


def _nonsense(error: wire.ProtocolError) -> str:
    return f"The sandbox broke the protocol: it sent {error}."


def _error_from(payload: bytearray) -> Exception:
    try:
        failure = json.loads(payload)
        message = printable(failure["message"])
        if "errno" not in failure:
            return SandboxError(message)
        path = [str(failure["path"])] if failure["path"] else []
        return OSError(int(failure["errno"]) % 4096, message, *path)  # which picks the subclass for the errno
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
        raise wire.ProtocolError("an error of the wrong shape") from error
