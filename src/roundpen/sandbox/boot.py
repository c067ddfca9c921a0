"""From a byte stream to a sandbox."""

import secrets
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import Any

import anyio

from roundpen.core.errors import SandboxError, SandboxStartError
from roundpen.core.text import printable
from roundpen.guest.enforcement import FILES, NOTHING
from roundpen.sandbox.channel import STREAM_ERRORS, Channel, explain_loss
from roundpen.sandbox.connection import Connection
from roundpen.sandbox.guest_client import GuestClient
from roundpen.sandbox.guest_code import boot_payload
from roundpen.sandbox.replies import SETUP
from roundpen.sandbox.sandbox import Sandbox
from roundpen.sandbox.settings import SandboxSettings

START_TIMEOUT = 120.0
NOISE_KEPT = 2000


@asynccontextmanager
async def start_guest(settings: SandboxSettings, connection: Connection) -> AsyncIterator[Sandbox]:
    setup: dict[str, Any] = {
        "workspace": connection.workspace,
        "user": connection.user,
        "python": connection.python and list(connection.python),
        "env": settings.resolved_env(),
        "preload": list(settings.preload),
        "mounts": list(settings.resolved_mounts()),
        "limits": {name: value for name in FILES if (value := getattr(settings, name))},
        "watchdog": connection.watchdog,
        "check_limits": connection.check_limits,
    }
    await _shake_hands(connection)
    channel = Channel(connection)
    async with channel.running():
        try:
            async with channel.call("main.configure", **setup) as call:
                found = await call.receive_message(SETUP)
        except (OSError, SandboxError) as error:
            raise SandboxStartError(f"The sandbox could not be set up: {error}") from error
        if settings.cpus and found.enforcers.get("cpus") == NOTHING:
            raise cpus_refused(settings.cpus)
        details = dict(connection.details)
        if found.enforcers:
            details["limits"] = ", ".join(f"{name}: {what}" for name, what in found.enforcers.items())
        client = GuestClient(channel, settings, details, found.workspace, found.scratch)
        async with _proxy_for(client) if connection.proxy else nullcontext():
            yield Sandbox(client)


def cpus_refused(cpus: float) -> SandboxStartError:
    return SandboxStartError(
        f"This sandbox cannot enforce cpus={cpus:g}, as no cgroup limits its processor time. Leave that out. "
        "A rootless engine needs cgroup v2, with the cpu controller delegated to its user."
    )


def _proxy_for(client: GuestClient) -> AbstractAsyncContextManager[None]:
    if isinstance(client.settings.network, str):
        return nullcontext()
    from roundpen.sandbox.network.proxy import serve_proxy

    return serve_proxy(client.channel, client.settings.network or (), client.refusals)


async def _shake_hands(connection: Connection) -> None:
    """Send the guest its code, and skip whatever is printed before it answers, by an entrypoint for one."""
    greeting = secrets.token_hex(16).encode()
    heard = b""
    try:
        with anyio.fail_after(START_TIMEOUT):
            await connection.stream.send(
                await anyio.to_thread.run_sync(boot_payload, greeting, connection.lease)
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
