"""The sandbox's end of the allow-list: a port on loopback whose connections go to the host, unread.

The host keeps one `accept` call waiting, which becomes the next connection. One byte announces that. Then the
bytes travel as blobs, both ways, and an empty one says that its sender has no more.
"""

from __future__ import annotations

import selectors
import socket
from contextlib import suppress

from . import wire
from .link import Call, Cancelled
from .loop import Loop, until

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .state import Guest


async def listen(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """Open the port, and point all programs at it."""
    guest.proxy = socket.create_server(("127.0.0.1", 0), backlog=1024)
    guest.proxy.setblocking(False)
    url = f"http://127.0.0.1:{guest.proxy.getsockname()[1]}"
    env, direct = guest.settings["env"], ",".join(request["direct"])
    direct = env.get("no_proxy", env.get("NO_PROXY", direct))
    for name, value in (("http_proxy", url), ("https_proxy", url), ("no_proxy", direct)):
        env[name] = env[name.upper()] = value
    env["NODE_USE_ENV_PROXY"] = "1"
    guest.env = guest.env_for(guest.user)


async def accept(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """Carry the next connection, until both sides have finished or one has failed."""
    client = None
    while client is None:
        await _ready(guest.loop, call, guest.proxy, selectors.EVENT_READ)
        with suppress(BlockingIOError, ConnectionError):
            client, _ = guest.proxy.accept()
    client.setblocking(False)
    client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    finished = []

    async def run(carry: Any, end: socket.socket) -> None:
        try:
            await carry(guest.loop, call, end)
        except (Cancelled, OSError, MemoryError):
            call.cancelled = True  # which ends the other direction too
        finished.append(carry)

    with client, client.dup() as twin:  # the selector takes a descriptor only once
        guest.loop.start(run(_to_client, twin))
        await run(_to_host, client)
        await until(lambda: len(finished) == 2)


async def _to_host(loop: Loop, call: Call, client: socket.socket) -> None:
    await call.send(b"+")
    data = None
    while data != b"":
        await _ready(loop, call, client, selectors.EVENT_READ)
        with suppress(BlockingIOError):
            data = client.recv(wire.MAX_PAYLOAD)
            await call.send(wire.blob(data))


async def _to_client(loop: Loop, call: Call, client: socket.socket) -> None:
    while rest := memoryview(await call.receive_blob()):
        while rest:
            await _ready(loop, call, client, selectors.EVENT_WRITE)
            with suppress(BlockingIOError):
                rest = rest[client.send(rest) :]
    client.shutdown(socket.SHUT_WR)


async def _ready(loop: Loop, call: Call, end: socket.socket, event: int) -> None:
    events: list[int] = []
    loop.selector.register(end, event, lambda: events.append(event))
    try:
        await call.wait(lambda: events)
    finally:
        loop.selector.unregister(end)
