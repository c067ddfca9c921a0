"""The host's end of the allow-list: an HTTP proxy whose clients arrive over the channel."""

import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

import anyio
import h11
from anyio.abc import SocketStream, TaskStatus

from roundpen.core.concurrency import in_background
from roundpen.core.errors import SandboxError, SandboxStartError
from roundpen.guest import wire
from roundpen.sandbox.channel import STREAM_ERRORS, Call, Channel
from roundpen.sandbox.network.allow_list import Address, AllowList, as_address, as_name
from roundpen.sandbox.refusals import Refusal, Refusals

MAX_CONNECTIONS = 128
MAX_HEAD = 64 * 1024
HEAD_TIMEOUT = 30.0
CONNECT_TIMEOUT = 15.0
ADDRESSES_TRIED = 4
LINGER = 2.0
LOOPBACK = ("localhost", "127.0.0.1", "::1")
NOT_PASSED_ON = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization")


class Rejection(Exception):
    """The proxy answers for itself, with a status and a sentence."""

    def __init__(self, status: HTTPStatus, text: str) -> None:
        body = f"{text}\n".encode()
        head = f"HTTP/1.1 {status.value} {status.phrase}\r\nContent-Type: text/plain\r\nConnection: close\r\n"
        self.response = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body


@dataclass(frozen=True)
class Request:
    """Where a client wants to go, and the first bytes for the server there."""

    host: str
    port: int
    is_tunnel: bool
    opening: bytes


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


@asynccontextmanager
async def serve_proxy(channel: Channel, hosts: Iterable[str], refusals: Refusals) -> AsyncIterator[None]:
    """Let the sandbox reach `hosts` until the block ends."""
    allowed = AllowList(hosts)
    try:
        # Loopback is the sandbox's own, unless the host's is what was allowed.
        direct = [host for host in LOOPBACK if not allowed.lists(host)]
        async with channel.call("proxy.listen", direct=direct) as call:
            await call.receive_all(0)
    except (OSError, SandboxError) as error:
        raise SandboxStartError(f"The sandbox could not open its proxy: {error}") from error
    async with in_background(Proxy(channel, allowed, refusals).serve):
        yield


class Proxy:
    def __init__(self, channel: Channel, allowed: AllowList, refusals: Refusals) -> None:
        self._channel, self._allowed, self._refusals = channel, allowed, refusals
        self._connections = 0

    async def serve(self) -> None:
        async with anyio.create_task_group() as group:
            while not self._channel.loss:
                await group.start(self._serve_next)

    async def _serve_next(self, task_status: TaskStatus[None]) -> None:
        """Counts as started once there is a client and room for it. Past the limit, they are told one by one."""
        started = False
        with suppress(SandboxError, OSError):
            async with self._channel.call("proxy.accept", patience=None) as call:
                client = Client(call)
                is_there = await call.receive(1)
                if is_there and self._connections >= MAX_CONNECTIONS:
                    text = f"The sandbox has {MAX_CONNECTIONS} connections open, which is the limit."
                    await _reject(client, Rejection(HTTPStatus.SERVICE_UNAVAILABLE, text))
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

    async def _serve(self, client: Client) -> None:
        try:
            request = await _read_request(client)
            server = await self._connect(request.host, request.port)
        except Rejection as rejection:
            await _reject(client, rejection)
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
    await _drain(client)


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


async def _reject(client: Client, rejection: Rejection) -> None:
    with anyio.move_on_after(LINGER):  # a cancel at once would overtake the answer
        await client.send(rejection.response)
        await client.send(b"")
        await _drain(client)


async def _drain(client: Client) -> None:
    while await client.call.receive():
        pass
