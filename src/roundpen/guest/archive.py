"""The contents of many files as one stream of bytes. The host and the guest both use this.

The stream holds no names. Its reader is told where each file goes, so its writer has no say in that. Each
file is any number of DATA records and then DONE, or FAILED with an errno.
"""

from __future__ import annotations

import errno
import os
import stat
import struct
from contextlib import suppress
from itertools import dropwhile
from typing import BinaryIO, Callable, Iterable, Iterator, Sequence

from .tree import Entry
from .wire import MAX_PAYLOAD, ProtocolError

DATA, DONE, FAILED = b"d", b".", b"!"
RECORD = struct.Struct(">cI")
BATCH = 4 * MAX_PAYLOAD
#: A host may be Windows, which changes line ends unless it is told not to, and has no pipes among its files.
BINARY, NO_WAIT = getattr(os, "O_BINARY", 0), getattr(os, "O_NONBLOCK", 0)
NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def pack(paths: Iterable[str], read: Callable[[str], Iterator[bytes]] | None = None) -> Iterator[bytes]:
    """The stream, in pieces of about one batch. `read` stands in for `read_file`."""
    batch = bytearray()
    for path in paths:
        try:
            for data in (read or read_file)(path):
                batch += RECORD.pack(DATA, len(data))
                batch += data
                if len(batch) >= BATCH:
                    yield bytes(batch)
                    batch.clear()
            batch += RECORD.pack(DONE, 0)
        except OSError as error:
            batch += RECORD.pack(FAILED, error.errno or errno.EIO)
    yield bytes(batch)


def read_file(path: str) -> Iterator[bytes]:
    """A regular file, up to the size that it had at first: one that keeps growing cannot hold us."""
    fd = open_regular(path, os.O_RDONLY)
    try:
        left = os.fstat(fd).st_size or MAX_PAYLOAD  # the files of /proc say that they are empty
        while left and (data := os.read(fd, min(left, MAX_PAYLOAD))):
            left -= len(data)
            yield data
    finally:
        os.close(fd)


def search_non_ascii(file: BinaryIO, size: int, within: int) -> Iterator[bytes]:
    """Yield b"" for each block of ASCII, and then up to `size` bytes from the first line that is not ASCII."""
    while file.tell() < within and (block := file.read(size) + file.readline(size)):
        if not block.isascii():
            lines = dropwhile(bytes.isascii, block.splitlines(keepends=True))
            yield (b"".join(lines) + file.read(size))[:size]
            return
        yield b""


def open_regular(path: str, flags: int) -> int:
    """Open a file, with no wait if it turns out to be a pipe. To write one, make its folder too."""
    fd = _open(path, flags | NO_WAIT, 0o666)
    kind = os.fstat(fd).st_mode
    if not stat.S_ISREG(kind):
        os.close(fd)
        if stat.S_ISDIR(kind):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), path)
        raise OSError(errno.EINVAL, "Not a regular file", path)
    return fd


def _open(path: str, flags: int, mode: int) -> int:
    try:
        return os.open(path, flags | BINARY, mode)
    except FileNotFoundError:
        if not flags & os.O_CREAT:
            raise
        _make_folders(os.path.dirname(path))
        return os.open(path, flags | BINARY, mode)


def _make_folders(path: str) -> None:
    try:
        os.makedirs(path, exist_ok=True)
    except RecursionError:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), path) from None


def write_all(fd: int, data: bytes | bytearray) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(fd, rest) :]


class Unpacker:
    """Creates `entries` at their paths, taking the files' contents from the stream.

    `failures` has an errno for the index of each entry that could not be read or written. A file is
    replaced only by a whole one, and with `atomic` a new one too appears only when it is whole. `place` moves
    such a file to its entry's path, or returns the other path that it chose. `paths` has those, by index.
    """

    def __init__(
        self, entries: Sequence[Entry], atomic: bool, place: Callable[[str, str], str | None] = os.replace
    ) -> None:
        self.paths: dict[int, str] = {}
        self.failures: dict[int, int] = {}
        self._entries, self._atomic, self._place = entries, atomic, place
        self._files = [index for index, entry in enumerate(entries) if entry.kind == "file"][::-1]
        self._buffer = bytearray()
        self._fd: int | None = None
        self._written = ""
        for index, entry in enumerate(entries):
            try:
                if entry.kind == "folder":
                    _make_folders(entry.path)
                elif entry.kind == "link":
                    os.symlink(entry.detail, entry.path)
            except OSError as error:
                self.failures[index] = error.errno or errno.EIO

    @property
    def done(self) -> bool:
        return not self._files

    @property
    def missing(self) -> dict[int, int]:
        """Failures for the files that the stream has not finished."""
        return dict.fromkeys(self._files, errno.EIO)

    def feed(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= RECORD.size:
            kind, number = RECORD.unpack_from(buffer)
            end = RECORD.size + (number if kind == DATA else 0)
            if self.done or kind not in (DATA, DONE, FAILED) or end > RECORD.size + MAX_PAYLOAD:
                raise ProtocolError("a record that no file accounts for")
            if len(buffer) < end:
                break
            self._apply(kind, number, buffer[RECORD.size : end])
            del buffer[:end]

    def close(self) -> None:
        """Give up the file that is being written, if there is one."""
        if self._fd is not None:
            with suppress(OSError):
                os.close(self._fd)
        if self._written:
            with suppress(OSError):
                os.remove(self._written)
        self._fd, self._written = None, ""

    def _apply(self, kind: bytes, number: int, data: bytearray) -> None:
        index = self._files[-1] if kind == DATA else self._files.pop()
        try:
            if kind == FAILED:
                raise OSError(number % 4096, "")
            if index not in self.failures:
                self._write(index, data, last=kind == DONE)
        except OSError as error:
            self.failures[index] = error.errno or errno.EIO
            self.close()

    def _write(self, index: int, data: bytearray, last: bool) -> None:
        entry = self._entries[index]
        if self._fd is None:
            self._written, self._fd = self._create(entry)
        write_all(self._fd, data)
        if last:
            if entry.mtime_ns:
                with suppress(PermissionError):
                    file = self._fd if os.utime in os.supports_fd else self._written
                    os.utime(file, ns=(entry.mtime_ns, entry.mtime_ns))
            fd, self._fd = self._fd, None
            os.close(fd)  # a network drive may report a failed write only now
            if self._written != entry.path:
                self.paths[index] = self._place(self._written, entry.path) or entry.path
            self._written = ""

    def _create(self, entry: Entry) -> tuple[str, int]:
        """A new file: in its place if that is free and may be seen unfinished, or else beside it."""
        mode = 0o777 if entry.mode & 0o100 else 0o666
        if not self._atomic:
            with suppress(FileExistsError):
                return entry.path, _open(entry.path, NEW_FILE, mode)
        aside = f"{os.path.dirname(entry.path)}/.roundpen-{os.urandom(8).hex()}"
        return aside, _open(aside, NEW_FILE, mode)
