"""The host's end of the allow-list: an HTTP proxy whose clients arrive over the channel."""

import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

import anyio
import h11
from anyio.abc import SocketStream

from roundpen.core.concurrency import in_background
from roundpen.core.errors import SandboxError, SandboxStartError
from roundpen.guest import wire
from roundpen.sandbox.channel import STREAM_ERRORS, Channel
from roundpen.sandbox.network.allow_list import Address, AllowList, as_address, as_name
from roundpen.sandbox.network.ports import Client, Listener, Rejection, open_port
from roundpen.sandbox.refusals import Refusal, Refusals

MAX_HEAD = 64 * 1024
HEAD_TIMEOUT = 30.0
CONNECT_TIMEOUT = 15.0
ADDRESSES_TRIED = 4
LOOPBACK = ("localhost", "127.0.0.1", "::1")
NOT_PASSED_ON = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")


@dataclass(frozen=True)
class Request:
    """Where a client wants to go, and the first bytes for the server there."""

    host: str
    port: int
    is_tunnel: bool
    opening: bytes


@asynccontextmanager
async def serve_proxy(channel: Channel, hosts: Iterable[str], refusals: Refusals) -> AsyncIterator[None]:
    """Let the sandbox reach `hosts` until the block ends."""
    allowed = AllowList(hosts)
    try:
        # Loopback is the sandbox's own, unless the host's is what was allowed.
        direct = [host for host in LOOPBACK if not allowed.lists(host)]
        port = await open_port(channel, "proxy.listen", direct=direct)
    except (OSError, SandboxError) as error:
        raise SandboxStartError(f"The sandbox could not open its proxy: {error}") from error
    async with in_background(Listener(channel, port, Proxy(allowed, refusals).serve).run):
        yield


class Proxy:
    def __init__(self, allowed: AllowList, refusals: Refusals) -> None:
        self._allowed, self._refusals = allowed, refusals

    async def serve(self, client: Client) -> None:
        try:
            request = await _read_request(client)
            server = await self._connect(request.host, request.port)
        except Rejection as rejection:
            await client.finish(rejection.response)
            return
        async with server:
            if request.is_tunnel:
                await client.send(b"HTTP/1.1 200 Connection established\r\n\r\n")
            with anyio.CancelScope() as scope:
                async with in_background(lambda: _carry_back(server, client), lambda: _expire(client, scope)):
                    await _carry_out(request.opening, client, server)

    async def _connect(self, host: str, port: int) -> SocketStream:
        """The name is resolved once, and the connection goes to the very address that was checked."""
        if not self._allowed.lists(host):
            raise self._refuse(host, port, "it is not on the allow-list")
        literal = as_address(host)
        addresses = [literal] if literal else await _addresses_of(host)
        if not (admitted := [address for address in addresses if self._allowed.admits(host, address)]):
            raise self._refuse(host, port, "it resolves to a private address that is not on the allow-list")
        for address in admitted[:ADDRESSES_TRIED]:
            with suppress(OSError), anyio.move_on_after(CONNECT_TIMEOUT):
                return await anyio.connect_tcp(address, port)
        raise Rejection(HTTPStatus.BAD_GATEWAY, f"{host} is allowed, but does not answer on port {port}.")

    def _refuse(self, host: str, port: int, reason: str) -> Rejection:
        refusal = Refusal(host, port, reason)
        self._refusals.add(refusal)
        return Rejection(HTTPStatus.FORBIDDEN, str(refusal))


async def resolve(name: str) -> list[str]:
    return [found[4][0] for found in await anyio.getaddrinfo(name, None, type=socket.SOCK_STREAM)]


async def _addresses_of(name: str) -> list[Address]:
    with suppress(OSError), anyio.move_on_after(CONNECT_TIMEOUT):
        if addresses := [address for address in map(as_address, await resolve(name)) if address]:
            # IPv6 goes last, as it often leads nowhere.
            return sorted(dict.fromkeys(addresses), key=lambda address: address.version)
    raise Rejection(HTTPStatus.BAD_GATEWAY, f"{name} is allowed, but the name does not resolve.")


async def _read_request(client: Client) -> Request:
    parser = h11.Connection(h11.SERVER, max_incomplete_event_size=MAX_HEAD)
    size = 0
    try:
        with anyio.fail_after(HEAD_TIMEOUT):
            while not isinstance(head := parser.next_event(), h11.Request):
                if not (data := await client.receive()):
                    raise ValueError("cut short")
                parser.receive_data(data)
                size += len(data)
        rest = parser.trailing_data[0]
        if size - len(rest) > MAX_HEAD:
            raise h11.RemoteProtocolError("", HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE)
        return _understand(head, rest)
    except TimeoutError:
        raise Rejection(HTTPStatus.REQUEST_TIMEOUT, f"No whole request came in {HEAD_TIMEOUT:g} s.") from None
    except (h11.ProtocolError, ValueError) as error:
        raise Rejection(
            HTTPStatus(getattr(error, "error_status_hint", HTTPStatus.BAD_REQUEST)),
            f"This proxy takes CONNECT host:port or an http:// URL, with up to {MAX_HEAD // 1024} KiB of headers.",
        ) from None


def _understand(head: h11.Request, rest: bytes) -> Request:
    is_tunnel, target = head.method == b"CONNECT", head.target.decode("ascii")
    url = urlsplit(f"http://{target}" if is_tunnel else target)
    host = str(as_address(url.hostname or "") or as_name(url.hostname or "") or "")
    port = 80 if url.port is None and not is_tunnel else url.port
    if not (host and port and url.scheme == "http"):
        raise ValueError(target)
    if is_tunnel:
        return Request(host, port, True, rest)
    # One request to a connection, as the next could be for another host. Host is the one that was checked.
    path = target[len(f"http://{url.netloc}") :]
    lines = [
        b"%s /%s HTTP/%s" % (head.method, path.removeprefix("/").encode(), head.http_version),
        b"Host: " + url.netloc.rpartition("@")[2].encode(),
        *(
            b"%s: %s" % header
            for header in head.headers.raw_items()
            if header[0].lower() not in NOT_PASSED_ON
        ),
        b"Connection: close",
    ]
    return Request(host, port, False, b"\r\n".join([*lines, b"", rest]))


async def _carry_out(opening: bytes, client: Client, server: SocketStream) -> None:
    """Returns when the guest ends the call. A server that stops reading may still have an answer to give."""
    with suppress(*STREAM_ERRORS):
        await server.send(opening)
        while data := await client.receive():
            await server.send(data)
        await server.send_eof()
    await client.drain()


async def _carry_back(server: SocketStream, client: Client) -> None:
    with suppress(SandboxError, OSError):
        with suppress(*STREAM_ERRORS):
            while not client.call.ended:
                await client.send(await server.receive(wire.MAX_PAYLOAD))
        await client.send(b"")


async def _expire(client: Client, scope: anyio.CancelScope) -> None:
    """A server that never reads must not keep the place of a client that has gone."""
    await client.call.wait_for_end()
    scope.deadline = anyio.current_time() + CONNECT_TIMEOUT
