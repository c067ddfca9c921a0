"""Large inputs that have yet to be copied into the sandbox. The host sends whichever of their bytes are read."""

from __future__ import annotations

import errno
import io
import os
import struct
from functools import partial
from typing import IO, Any, Callable

REQUEST, LENGTH = struct.Struct(">IQI"), struct.Struct(">I")
BUFFER = 64 * 1024


class NotCopied(BaseException):
    """Something needs such a file at its path, so the profile has to wait. No library catches this."""


class HostFiles:
    """`requests` and `answers` are named pipes to the host, and `sizes` has each file's size by its path."""

    def __init__(self, requests: str, answers: str, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self._requests, self._answers = open(requests, "wb", buffering=0), open(answers, "rb")  # noqa: SIM115

    def open(self, path: str) -> IO[bytes]:
        read = partial(self._read, list(self.sizes).index(path))
        return io.BufferedReader(_File(read, self.sizes[path]), BUFFER)

    def _read(self, number: int, offset: int, size: int) -> bytes:
        self._requests.write(REQUEST.pack(number, offset, size))
        (length,) = LENGTH.unpack(self._answers.read(LENGTH.size))
        if not length:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return self._answers.read(length)


class _File(io.RawIOBase):
    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read, self._size, self._offset = read, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        offset += (0, self._offset, self._size)[whence]
        if offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), self._size - self._offset)
        data = self._read(self._offset, size) if size > 0 else b""
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)
