"""Output, kept within a limit however much is written."""

from __future__ import annotations

LIMIT = 10 * 1024 * 1024
_MARKER_ROOM = 64


class Capture:
    """Keeps all of a stream up to the limit; past it, the start and the end."""

    def __init__(self) -> None:
        self._head, self._tail = bytearray(), bytearray()
        self._total = 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = LIMIT // 2 - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        del self._tail[: -(LIMIT // 2)]

    @property
    def omitted(self) -> int:
        return self._total - LIMIT + _MARKER_ROOM if self._total > LIMIT else 0

    def value(self) -> bytes:
        if not self.omitted:
            return b"".join((self._head, self._tail))
        marker = f"\n[... {self.omitted:,} bytes left out ...]\n".encode()
        return b"".join((self._head, marker, self._tail[_MARKER_ROOM:]))
