"""The sandbox's end of the allow-list and the gateway: ports on loopback whose connections go to the host, unread.

The host keeps one `accept` call waiting for each port, which becomes the next connection. One byte announces
that. Then the bytes travel as blobs, both ways, and an empty one says that its sender has no more.
"""

from __future__ import annotations

import selectors
import socket
import sys
from contextlib import suppress

from . import wire
from .link import Call, Cancelled
from .loop import Loop, until

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from .state import Guest

LOOPBACK = "127.0.0.1"

#: The open ports, by their numbers.
listeners: dict[int, socket.socket] = {}


async def listen(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, object]:
    """Open the allow-list's port, and point all programs at it."""
    number = _listen_at(LOOPBACK)
    url = f"http://{LOOPBACK}:{number}"
    env, direct = guest.settings["env"], ",".join(request["direct"])
    direct = env.get("no_proxy", env.get("NO_PROXY", direct))
    for name, value in (("http_proxy", url), ("https_proxy", url), ("no_proxy", direct)):
        env[name] = env[name.upper()] = value
    env["NODE_USE_ENV_PROXY"] = "1"
    guest.env = guest.env_for(guest.user)
    return {"host": LOOPBACK, "number": number, "env": {}}


async def open_port(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, object]:
    """Open a port that programs reach directly, whatever proxy they have been given."""
    host, env = LOOPBACK, {name.lower(): value for name, value in guest.env.items()}
    direct = [each.strip() for each in env.get("no_proxy", "").split(",") if each.strip()]
    if not (env.get("http_proxy") or env.get("all_proxy")) or host in direct or direct == ["*"]:
        return {"host": host, "number": _listen_at(host), "env": {}}
    # The usual address has to stay with the proxy, and few programs understand a port in no_proxy.
    host = "127.0.0.2" if sys.platform == "linux" else host
    no_proxy = ",".join([*direct, host])
    return {"host": host, "number": _listen_at(host), "env": {"no_proxy": no_proxy, "NO_PROXY": no_proxy}}


async def close_port(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    listeners.pop(request["port"]).close()


async def accept(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """Carry the next connection, until both sides have finished or one has failed."""
    listener, client = listeners[request["port"]], None
    while client is None:
        await _ready(guest.loop, call, listener, selectors.EVENT_READ)
        with suppress(BlockingIOError, ConnectionError):
            client, _ = listener.accept()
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


def _listen_at(host: str) -> int:
    listener = socket.create_server((host, 0), backlog=1024)
    listener.setblocking(False)
    number: int = listener.getsockname()[1]
    listeners[number] = listener
    return number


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
    with loop.watching(end, event) as is_ready:
        await call.wait(is_ready)
