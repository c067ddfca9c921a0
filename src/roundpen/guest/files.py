"""The calls that list, read and write files. Relative paths start at the workspace."""

from __future__ import annotations

import errno
import os
from contextlib import ExitStack, closing, suppress
from itertools import islice
from typing import TYPE_CHECKING, Any, Iterator

from . import archive, tree, wire
from .commands import shells
from .kernels import kernels
from .link import Call
from .loop import Reader, Writer
from .users import User

if TYPE_CHECKING:
    from .state import Guest

LISTING_BATCH = 2000


async def scan(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """List what the patterns stand for, as messages of `[root, entries]`. The root "" goes on with the last.

    Past the limit on files, the listing just stops.
    """

    def skip(path: str, is_folder: bool) -> str:
        if path in guest.settings["mounts"]:
            return "a mount"
        return "" if request["exact"] else tree.skip_caches(path, is_folder)

    def parts() -> Iterator[tuple[str, list[tree.Entry]]]:
        room = request["limit"]
        for pattern in request["patterns"]:
            for root in tree.expand(pattern, guest.workspace):
                # A root outside the workspace is its own boundary, so it cannot be a link either.
                unfollowed = os.path.join(os.path.realpath(os.path.dirname(root)), os.path.basename(root))
                boundary = guest.workspace if tree.is_within(root, guest.workspace) else unfollowed
                entries = tree.walk(root, boundary, skip, request["exact"])
                while batch := list(islice(entries, min(room, LISTING_BATCH))):
                    yield root, batch
                    root, room = "", room - len(batch)

    def messages() -> Iterator[bytes]:
        room = request["max_bytes"]
        for data in map(wire.message, parts()):
            if (room := room - len(data)) < 0:
                raise OSError(errno.E2BIG, f"The files' names come to over {request['max_bytes']:,} bytes")
            yield data

    await _send(call, messages(), guest.user_of(request))


async def pack(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    await _send(call, archive.pack(request["paths"]), guest.user_of(request))


async def unpack(guest: Guest, call: Call, request: dict[str, Any]) -> list[tuple[int, int]]:
    user = guest.user_of(request)
    entries = [tree.Entry(os.path.join(guest.workspace, path), *rest) for path, *rest in request["entries"]]
    with user:
        unpacker = archive.Unpacker(entries, atomic=False)
    try:
        while not unpacker.done:
            data = await call.receive()
            with user:
                unpacker.feed(data)
    finally:
        with user:
            unpacker.close()
    return list(unpacker.failures.items())


async def read(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    path, user = os.path.join(guest.workspace, request["path"]), guest.user_of(request)

    def within_limit() -> Iterator[bytes]:
        """What is read counts too: a file may grow, and those of /proc say that they are empty."""
        listed, size = os.stat(path).st_size, 0
        for piece in archive.read_file(path):
            size += len(piece)
            if max(listed, size) > request["limit"]:
                raise OSError(errno.EFBIG, f"File is over the limit of {request['limit']:,} bytes", path)
            yield piece

    await _send(call, within_limit(), user)


async def write(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    with guest.user_of(request):
        path = os.path.join(guest.workspace, request["path"])
        fd = archive.open_regular(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        if path.endswith(".py"):
            _remove_bytecode(path)
    try:
        left = request["size"]
        while left:
            data = await call.receive()
            archive.write_all(fd, data)
            left -= len(data)
    finally:
        os.close(fd)


async def excerpt(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """Up to `size` bytes of a file of any length, after its first `skip` lines.

    If the request gives the file's `encoding`, the text is converted to UTF-8.
    """
    with guest.user:
        fd = archive.open_regular(os.path.join(guest.workspace, request["path"]), os.O_RDONLY)
    # Latin-1 maps each byte to one character and back.
    source, target = (request["encoding"], "utf-8") if "encoding" in request else ("latin-1", "latin-1")
    with open(fd, encoding=source, errors="replace", newline="\n") as file:
        skip, size, text = request["skip"], request["size"], ""
        while skip > 0 and (block := file.read(archive.BATCH)):
            if (lines := block.count("\n")) >= skip:
                text = block.split("\n", skip)[-1][:size]
            skip -= lines
            await call.give_way()
        await call.send((text + file.read(size - len(text))).encode(target)[:size])


async def first_non_ascii(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """Up to `size` bytes from a file's first line that is not ASCII, if that is `within` so many of its start."""
    with guest.user:
        fd = archive.open_regular(os.path.join(guest.workspace, request["path"]), os.O_RDONLY)
    with open(fd, "rb") as file:
        await _send(call, archive.search_non_ascii(file, request["size"], request["within"]), guest.user)


async def relay(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    """Make two named pipes, send one byte, and then join them to the call until it is cancelled."""

    def make_pipe(path: str) -> int:
        with guest.user:
            os.mkfifo(path, 0o600)
            return os.open(path, os.O_RDWR)  # so that neither side waits for the other to open it

    outgoing = bytearray(b".")
    with ExitStack() as stack:
        stack.callback(Reader(guest.loop, make_pipe(request["to_host"]), outgoing.extend).close)
        incoming = stack.enter_context(closing(Writer(guest.loop, make_pipe(request["from_host"]))))
        while await call.wait(lambda: outgoing or call.flow.inbox):
            incoming.write(call.flow.pull(wire.WINDOW))
            data, outgoing[:] = bytes(outgoing), b""
            await call.send(data)


async def locate(guest: Guest, call: Call, request: dict[str, Any]) -> dict[str, object]:
    """Say where a file tool's path leads, and where the same path would lead from the shell or the kernel."""
    given = request["path"]
    expanded = guest.env["HOME"] + given[1:] if given.partition("/")[0] == "~" else given
    path = os.path.join(guest.workspace, expanded)
    folders = [shells[request["client"]].cwd] if request["client"] in shells else []
    with guest.user:
        with suppress(KeyError, OSError):  # there may be no kernel, or no /proc
            folders.append(os.readlink(f"/proc/{kernels[request['client']].child.pid}/cwd"))
        real = os.path.realpath(path)
        others = {os.path.realpath(os.path.join(folder, expanded)) for folder in folders} - {real}
        return {
            "path": path,
            "shown": path if others else expanded,
            "namesakes": sorted(filter(os.path.isfile, others)),
            "in_workspace": tree.is_within(real, guest.workspace),
        }


async def make_folder(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    with guest.user_of(request):
        os.makedirs(os.path.join(guest.workspace, request["path"]))


async def remove(guest: Guest, call: Call, request: dict[str, Any]) -> None:
    import shutil

    with guest.user_of(request):
        shutil.rmtree(os.path.join(guest.workspace, request["path"]), ignore_errors=True)


def _remove_bytecode(source: str) -> None:
    """Python would use the old bytecode after an edit that keeps the size and comes within the same second."""
    folder, name = os.path.split(source)
    with suppress(OSError), os.scandir(os.path.join(folder, "__pycache__")) as entries:
        for entry in entries:
            if entry.name.startswith(name[: -len("py")]) and entry.name.endswith(".pyc"):
                os.remove(entry.path)


async def _send(call: Call, pieces: Iterator[bytes], user: User) -> None:
    while True:
        with user:
            piece = next(pieces, None)
        if piece is None:
            return
        await call.send(piece)
        await call.give_way()
