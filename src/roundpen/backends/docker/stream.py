"""The socket of an attached container as a plain byte stream."""

import socket
import ssl
import struct
from contextlib import suppress
from typing import Any

import anyio
from anyio.abc import ByteStream
from anyio.lowlevel import checkpoint, checkpoint_if_cancelled

from roundpen.backends.docker.named_pipe import as_socket

HEADER = struct.Struct(">BxxxL")  # the stream's number, and the length of what follows
STDOUT = 1
READ_SIZE = 256 * 1024
STDERR_KEPT = 2000
RETRY_PAUSE = 0.002

# How a socket, a TLS socket and an ssh channel each say that they are not ready.
NOT_READY = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError, socket.timeout)


class AttachedStream(ByteStream):
    """Writes to a container's stdin and reads its stdout, on the event loop. Keeps the end of its stderr."""

    def __init__(self, attached: Any) -> None:
        self._attached = attached
        self._socket = attached._sock if isinstance(attached, socket.SocketIO) else attached  # type: ignore[attr-defined]
        if not hasattr(self._socket, "fileno"):  # the named pipe of Docker for Windows
            self._socket = as_socket(attached)
        self._socket.setblocking(False)
        self._header = b""
        self._source = STDOUT
        self._left = 0
        self._stdout = b""
        self._stderr = b""
        self._closed = False

    @property
    def last_words(self) -> str:
        return self._stderr.decode(errors="replace").strip()

    def unread(self, data: bytes) -> None:
        self._stdout = data + self._stdout

    async def receive(self, max_bytes: int = 65536) -> bytes:
        await checkpoint()
        while not self._stdout:
            self._stdout = self._unframe(await self._read())
            if not self._stdout:
                await checkpoint()
        data, self._stdout = self._stdout[:max_bytes], self._stdout[max_bytes:]
        return data

    async def send(self, item: bytes) -> None:
        await checkpoint_if_cancelled()
        rest = memoryview(item)
        while rest:
            self._check_open()
            try:
                rest = rest[self._write(rest) :]
            except NOT_READY as error:
                if isinstance(error, BlockingIOError | ssl.SSLWantWriteError):
                    await anyio.wait_writable(self._socket)
                else:  # an ssh channel has no descriptor that says when it takes more
                    await anyio.sleep(RETRY_PAUSE)
            except OSError as error:
                raise anyio.BrokenResourceError from error

    async def send_eof(self) -> None:
        if isinstance(self._socket, ssl.SSLSocket):  # TLS cannot be half closed
            await self.aclose()
        elif not self._closed:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    async def aclose(self) -> None:
        if not self._closed:
            self._closed = True
            with suppress(OSError):
                anyio.notify_closing(self._socket)
            close_attached(self._attached)
            self._socket.close()

    async def _read(self) -> bytes:
        while True:
            self._check_open()
            try:
                data: bytes = self._socket.recv(READ_SIZE)
            except NOT_READY:
                await anyio.wait_readable(self._socket)
            except OSError as error:
                raise anyio.BrokenResourceError from error
            else:
                if not data:
                    raise anyio.EndOfStream
                return data

    def _write(self, data: memoryview) -> int:
        piece = data if isinstance(self._socket, socket.socket) else bytes(data[:READ_SIZE])
        if not (sent := int(self._socket.send(piece))):
            raise BrokenPipeError
        return sent

    def _unframe(self, data: bytes) -> bytes:
        """The stdout in the next piece of the engine's frames, which may be cut anywhere."""
        stdout = []
        view = memoryview(self._header + data)
        while len(view) >= (1 if self._left else HEADER.size):
            if not self._left:
                self._source, self._left = HEADER.unpack_from(view)
                view = view[HEADER.size :]
            body, view = view[: self._left], view[self._left :]
            self._left -= len(body)
            if self._source == STDOUT:
                stdout.append(body)
            else:
                self._stderr = (self._stderr + body)[-STDERR_KEPT:]
        self._header = bytes(view)
        return b"".join(stdout)

    def _check_open(self) -> None:
        if self._closed:
            raise anyio.ClosedResourceError


def close_attached(attached: Any) -> None:
    """Close what the SDK's `attach_socket` returned. The response that it came from owns the socket."""
    attached._response.close()
    attached.close()
