"""Inputs that are held open on the host until they are copied, and that a sandbox can read meanwhile."""

import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

import anyio

from roundpen.core.errors import SandboxError, SandboxStartError
from roundpen.guest import wire
from roundpen.sandbox.channel import Call
from roundpen.sandbox.files.systems import Entry

BYTES_COMPARED = 64 * 1024
#: A request for bytes: a file's number, an offset and a size.
REQUEST = struct.Struct(">IQI")


class OpenInput:
    """A file of the host that is held open, so that it can still be copied once it is deleted or replaced."""

    def __init__(self, source: str, entry: Entry, file: BinaryIO) -> None:
        self.source, self.entry, self.file = source, entry, file
        self._ends = self._read_ends()

    @property
    def is_as_listed(self) -> bool:
        status = os.fstat(self.file.fileno())
        return (status.st_size, status.st_mtime_ns) == (self.entry.size, self.entry.mtime_ns)

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self.file.fileno(), max(min(size, self.entry.size - offset), 0), offset)

    def pieces(self) -> Iterator[bytes]:
        """The contents that it was listed with. A file that only grows, as a log does, still has them."""
        offset = 0
        while data := self.read(offset, wire.MAX_PAYLOAD):
            self._check()
            offset += len(data)
            yield data
        self._check()

    def _check(self) -> None:
        has_grown = os.fstat(self.file.fileno()).st_size > self.entry.size
        if not (self.is_as_listed or (has_grown and self._read_ends() == self._ends)):
            raise SandboxStartError(
                f"The input {self.source} changed before it had been copied. Leave a large input as it is until "
                "the first tool call, or pass a copy."
            )

    def _read_ends(self) -> list[bytes]:
        return [self.read(at, BYTES_COMPARED) for at in (0, max(self.entry.size - BYTES_COMPARED, 0))]


async def answer_reads(call: Call, inputs: Sequence[OpenInput]) -> None:
    """Answer each `REQUEST` with a blob, which may be shorter than was asked for, and is empty after a failure."""
    with suppress(SandboxError, OSError, wire.ProtocolError):  # the reader's own call ends too
        while True:
            number, offset, size = REQUEST.unpack(await call.receive_exactly(REQUEST.size))
            data = b""
            with suppress(OSError, IndexError, OverflowError):
                data = await anyio.to_thread.run_sync(inputs[number].read, offset, min(size, wire.WINDOW))
            await call.send(wire.blob(data))
