"""From a byte stream to a sandbox."""

import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import anyio

from roundpen.core.errors import SandboxError, SandboxStartError
from roundpen.core.text import printable
from roundpen.sandbox.bundle import first_words
from roundpen.sandbox.channel import STREAM_ERRORS, Channel, explain_loss
from roundpen.sandbox.connection import Connection
from roundpen.sandbox.replies import FOLDERS
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.seat import Seat

if TYPE_CHECKING:
    from roundpen.sandbox.provider import CodeExecToolProvider

START_TIMEOUT = 120.0
NOISE_KEPT = 2000


@asynccontextmanager
async def start_guest(provider: "CodeExecToolProvider", connection: Connection) -> AsyncIterator[Sandbox]:
    settings: dict[str, Any] = {
        "workspace": connection.workspace,
        "user": connection.user,
        "python": connection.python and list(connection.python),
        "env": provider.resolved_env(),
        "preload": list(provider.preload),
        "mounts": list(provider.resolved_mounts()),
        "limits": {
            "memory_mb": provider.memory_mb,
            "max_processes": provider.max_processes,
            "watchdog": connection.watchdog,
        },
    }
    await _shake_hands(connection)
    channel = Channel(connection)
    async with channel.running():
        try:
            async with channel.call("main.configure", **settings) as call:
                folders = await call.receive_message(FOLDERS)
        except (OSError, SandboxError) as error:
            raise SandboxStartError(f"The sandbox could not be set up: {error}") from error
        seat = Seat(channel, provider, connection.details, folders.workspace, folders.scratch)
        async with _proxy_for(seat) if connection.proxy else nullcontext():
            yield Sandbox(seat)


def _proxy_for(seat: Seat) -> AbstractAsyncContextManager[None]:
    if isinstance(seat.provider.network, str):
        return nullcontext()
    from roundpen.sandbox.network_proxy import serve_proxy

    return serve_proxy(seat, seat.provider.network or ())


async def _shake_hands(connection: Connection) -> None:
    """Send the guest its code, and skip whatever is printed before it answers, by an entrypoint for one."""
    greeting = secrets.token_hex(16).encode()
    heard = b""
    try:
        with anyio.fail_after(START_TIMEOUT):
            await connection.stream.send(
                await anyio.to_thread.run_sync(first_words, greeting, connection.lease)
            )
            while greeting not in heard:
                heard = heard[-NOISE_KEPT:] + await connection.stream.receive()
    except (*STREAM_ERRORS, SandboxError) as error:
        timed_out = isinstance(error, TimeoutError)
        cause = (
            f"No answer came in {START_TIMEOUT:g} s." if timed_out else await explain_loss(connection, error)
        )
        printed = printable(heard[-NOISE_KEPT:].decode(errors="replace"))
        raise SandboxStartError(f"The sandbox did not start. {cause} {printed}".strip()) from None
