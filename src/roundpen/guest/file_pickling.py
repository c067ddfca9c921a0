"""Pickling an open file as its path, its position and the bytes that it has not flushed yet.

Stored checkpoints name this module and its `rebuild_` functions, so neither can be renamed.
"""

from __future__ import annotations

import fcntl
import gc
import io
import os
import pickle
import sys
from typing import Any

FILE_TYPES = (io.TextIOWrapper, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)
NEWLINES = ("", "\n", "\r", "\r\n")
#: This is loaded as the path of the workspace, which may be another one by then.
WORKSPACE = object()


def reduce_file(file: Any, workspace: str) -> Any:
    """This leaves the file object useless, so it is for use in a forked process. The file itself is untouched."""
    for name in ("stdin", "stdout", "stderr"):
        if file is getattr(sys, name):
            return getattr, (sys, name)
    is_text = isinstance(file, io.TextIOWrapper)
    binary = file.buffer if is_text else file
    raw = getattr(binary, "raw", binary)
    if type(raw) is not io.FileIO:
        raise pickle.PicklingError("it is an open stream")
    if file.closed:
        return rebuild_closed_file, (file.name, getattr(file, "mode", "r"))
    path = os.readlink(f"/proc/self/fd/{raw.fileno()}")
    if not (path.startswith(workspace + os.sep) and os.path.isfile(path)):
        raise pickle.PicklingError("it is an open file that is not in the workspace")

    # From here on, the object reads and writes an empty file in memory, at the same offset.
    offset, stand_in = raw.tell(), os.memfd_create("unflushed")
    os.lseek(stand_in, offset, os.SEEK_SET)
    fcntl.fcntl(stand_in, fcntl.F_SETFL, os.O_APPEND)
    os.dup2(stand_in, raw.fileno())
    os.close(stand_in)
    position = file.tell()  # which refuses a text file that is being iterated over, but only before a flush
    file.flush()
    unflushed = os.pread(raw.fileno(), os.fstat(raw.fileno()).st_size, 0)
    if unflushed and raw.mode == "rb+" and os.path.getsize(path):  # they could belong anywhere in it
        raise pickle.PicklingError("it is an open file with writes that were not flushed")
    position = offset if unflushed else position

    text = None
    if is_text:
        file.seek(0)  # which drops its decoded text, so that the only line ending that it holds is `newline`
        newline = next((each for each in gc.get_referents(file) if each in NEWLINES), None)
        text = getattr(file, "mode", "r"), file.encoding, file.errors, newline, file.line_buffering
    name = path if isinstance(raw.name, int) else raw.name
    opening = name, raw.mode, 0 if binary is raw else -1
    return rebuild_file, (WORKSPACE, os.path.relpath(path, workspace), opening, position, unflushed, text)


def rebuild_file(workspace: str, path: str, opening: Any, position: int, unflushed: bytes, text: Any) -> Any:
    def open_as_it_is(_: str, flags: int) -> int:
        return os.open(os.path.join(workspace, path), flags & ~(os.O_TRUNC | os.O_CREAT | os.O_EXCL))

    name, mode, buffering = opening
    file: Any = open(name, mode, buffering, opener=open_as_it_is)  # noqa: SIM115
    if unflushed:
        file.seek(position)
        file.write(unflushed)
    if text:
        file = io.TextIOWrapper(file, *text[1:])
        file.mode = text[0]
    if not unflushed:
        file.seek(position)
    return file


def rebuild_closed_file(name: object, mode: str) -> Any:
    with open(os.devnull, mode.replace("x", "w")) as file:
        raw: Any = getattr(file, "buffer", file)
        getattr(raw, "raw", raw).name = name
    return file
