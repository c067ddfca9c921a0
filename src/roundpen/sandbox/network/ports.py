"""Ports on the sandbox's loopback that the host serves. Their connections arrive over the channel."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import anyio
from anyio.abc import TaskStatus
from pydantic import TypeAdapter

from roundpen.core.concurrency import in_background
from roundpen.core.errors import SandboxError
from roundpen.core.record import Record
from roundpen.guest import wire
from roundpen.sandbox.channel import CANCEL_WAIT, Call, Channel

MAX_CONNECTIONS = 128
LINGER = 2.0


class Port(Record):
    """Where the guest listens. `env` has the variables that a program needs in order to get there."""

    host: str
    number: int
    env: dict[str, str]


class Rejection(Exception):
    """An HTTP answer of the host's own, with a status and a sentence."""

    def __init__(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
        self.response = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


@dataclass
class Client:
    """A program's connection to the guest's port. No bytes, either way, means no more."""

    call: Call
    _left_of_blob: int = 0

    async def receive(self) -> bytes:
        """Unlike `receive_blob`, this lets the call end anywhere, as it does when the program is killed."""
        if not self._left_of_blob:
            length = await self.call.receive_up_to(wire.LENGTH.size)
            self._left_of_blob = wire.LENGTH.unpack(length)[0] if len(length) == wire.LENGTH.size else 0
        if not self._left_of_blob:
            return b""
        data = await self.call.receive(min(self._left_of_blob, wire.MAX_PAYLOAD))
        self._left_of_blob -= len(data)
        return data

    async def send(self, data: bytes) -> None:
        await self.call.send(wire.blob(data))

    async def finish(self, last_bytes: bytes = b"") -> None:
        """End the connection, and give the program time to read. A cancel at once would overtake the bytes."""
        with anyio.move_on_after(LINGER):
            if last_bytes:
                await self.send(last_bytes)
            await self.send(b"")
            await self.drain()

    async def drain(self) -> None:
        while await self.call.receive():
            pass


Serve = Callable[[Client], Awaitable[None]]


async def open_port(channel: Channel, op: str, **arguments: Any) -> Port:
    async with channel.call(op, **arguments) as call:
        return await call.receive_message(TypeAdapter(Port))


@asynccontextmanager
async def serve_port(channel: Channel, serve: Serve) -> AsyncIterator[Port]:
    """Open a port in the sandbox, and pass each connection to `serve` until the block ends."""
    port = await open_port(channel, "proxy.open_port")
    try:
        async with in_background(Listener(channel, port, serve).run):
            yield port
    finally:
        with anyio.move_on_after(CANCEL_WAIT, shield=True), suppress(SandboxError):
            async with channel.call("proxy.close_port", port=port.number) as call:
                await call.receive_all(0)


class Listener:
    """Takes the connections to one port, and passes each to `serve` in a task of its own."""

    def __init__(self, channel: Channel, port: Port, serve: Serve) -> None:
        self._channel, self._port, self._serve = channel, port, serve
        self._connections = 0

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            while not self._channel.loss:
                await group.start(self._serve_next)

    async def _serve_next(self, task_status: TaskStatus[None]) -> None:
        """Counts as started once there is a client and room for it. Past the limit, they are told one by one."""
        started = False
        with suppress(SandboxError, OSError):
            async with self._channel.call("proxy.accept", port=self._port.number, patience=None) as call:
                client = Client(call)
                is_there = await call.receive(1)
                if is_there and self._connections >= MAX_CONNECTIONS:
                    text = f"The sandbox has {MAX_CONNECTIONS} connections open, which is the limit."
                    await client.finish(Rejection(HTTPStatus.SERVICE_UNAVAILABLE, text).response)
                elif is_there:
                    started = True
                    self._connections += 1
                    task_status.started()
                    await self._serve(client)
        if started:
            self._connections -= 1
        else:
            await anyio.sleep(0.01)  # a guest that ends each call at once must not keep us spinning
            task_status.started()
