"""The channel's format, shared by both of its ends. Nothing here does any I/O.

The channel carries frames: a kind, a stream's number, a length and that many bytes. The host opens a stream
for each call, both ends send data on it, and the guest ends it, with an error or without. Neither end sends
more than the other has given it credit for, so a reader never has to wait for a slow consumer.

Within a stream, a blob is a length and that many bytes, and a message is a blob of JSON.

The stream of a cell that may call tools starts with numbered pieces, each after a `FRAME` with its number and size.
Those from the guest make up a request: a message, and the encoded arguments of each call in it. Those from the host
are the answers, each after an `ANSWER`. An empty piece ends its number, and the number 0 ends the calls.
"""

from __future__ import annotations

import json
import struct
from collections import deque

OPEN, DATA, CREDIT, END, CANCEL, PING = KINDS = range(1, 7)

MAX_PAYLOAD = 256 * 1024
WINDOW = 8 * MAX_PAYLOAD

HEADER = struct.Struct(">BII")
LENGTH = struct.Struct(">I")

FRAME = struct.Struct(">IQ")
#: A call's index in its request, the kind of answer, and its size. `REJECTED` is for the whole request.
ANSWER = struct.Struct(">IBQ")
VALUE, FAILED, INVALID, REJECTED = range(4)
#: The kernel's descriptor through which it passes the guest a socket for each request.
CALLS_FD = 4
MAX_CALLERS = 512
MAX_REQUEST = 256 * 1024**2
TOO_LARGE = f"The arguments of the calls under way are over {MAX_REQUEST >> 20} MiB. Pass less at a time."


class ProtocolError(Exception):
    """The other end sent something that the format does not allow."""


def blob(data: bytes) -> bytes:
    return LENGTH.pack(len(data)) + data


def message(value: object) -> bytes:
    return blob(json.dumps(value).encode())


class Decoder:
    """Cuts bytes into frames, however they arrive."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[tuple[int, int, bytearray]]:
        buffer, frames = self._buffer, []
        buffer += data
        while len(buffer) >= HEADER.size:
            kind, number, length = HEADER.unpack_from(buffer)
            if kind not in KINDS or length > MAX_PAYLOAD:
                raise ProtocolError(f"a frame of kind {kind} and {length} bytes")
            end = HEADER.size + length
            if len(buffer) < end:
                break
            frames.append((kind, number, buffer[HEADER.size : end]))
            del buffer[:end]
        return frames


class Outbox:
    """Frames that wait for the wire. Control frames overtake data, so that a cancel never queues behind a file."""

    def __init__(self) -> None:
        self._control: deque[bytes] = deque()
        self._data: deque[bytes] = deque()
        #: For each stream that has any, the bytes of data that are still here.
        self.unsent: dict[int, int] = {}

    def __bool__(self) -> bool:
        return bool(self._control or self._data)

    def put(self, kind: int, number: int, payload: bytes | memoryview = b"") -> None:
        queue = self._data if kind in (DATA, END) else self._control
        queue.append(HEADER.pack(kind, number, len(payload)) + payload)
        if kind == DATA:
            self.unsent[number] = self.unsent.get(number, 0) + len(payload)

    def take(self) -> bytes:
        """The next write: all control frames, and about one frame's worth of data."""
        frames, size = list(self._control), 0
        self._control.clear()
        while self._data and size < MAX_PAYLOAD:
            frames.append(self._data.popleft())
            size += len(frames[-1])
            kind, number, length = HEADER.unpack_from(frames[-1])
            if kind == DATA and (left := self.unsent.pop(number, 0) - length):
                self.unsent[number] = left
        return b"".join(frames)


class Flow:
    """One end of one stream: what has arrived, and how much may be sent."""

    def __init__(self, number: int, outbox: Outbox) -> None:
        self.number = number
        self.credit = WINDOW
        self.inbox = bytearray()
        self._outbox = outbox
        self._owed = 0

    def accept(self, kind: int, payload: bytearray) -> None:
        """Take in a frame of data or of credit."""
        if kind == DATA:
            self.inbox += payload
        elif kind == CREDIT and len(payload) == LENGTH.size:
            self.credit += LENGTH.unpack(payload)[0]
        else:
            raise ProtocolError(f"an unexpected frame of kind {kind}")
        # Credit for data that has not even left would let it pile up in the outbox.
        if max(len(self.inbox) + self._owed, self.credit + self._outbox.unsent.get(self.number, 0)) > WINDOW:
            raise ProtocolError("more than the window allows")

    def pull(self, limit: int) -> bytes:
        """Up to `limit` of the bytes that have arrived. The other end gets credit for them."""
        data = bytes(self.inbox if limit >= len(self.inbox) else self.inbox[:limit])
        del self.inbox[:limit]
        self._owed += len(data)
        if self._owed >= WINDOW // 4:
            self._outbox.put(CREDIT, self.number, LENGTH.pack(self._owed))
            self._owed = 0
        return data

    def push(self, data: memoryview) -> memoryview:
        """Send as much as there is credit for, and return the rest."""
        while data and self.credit:
            size = min(len(data), self.credit, MAX_PAYLOAD)
            self._outbox.put(DATA, self.number, data[:size])
            self.credit -= size
            data = data[size:]
        return data
