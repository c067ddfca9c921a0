"""The two file systems, the host's and a sandbox's. Each can list, send and receive them."""

import hashlib
import os
import posixpath
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import islice

import anyio

from roundpen.core.concurrency import uninterrupted
from roundpen.guest import archive, tree, wire
from roundpen.guest.tree import Entry as Entry
from roundpen.sandbox.channel import Call
from roundpen.sandbox.files.ignore import IgnoreRules
from roundpen.sandbox.files.output_folder import OutputFolder
from roundpen.sandbox.guest_client import GuestClient
from roundpen.sandbox.replies import FAILURES, LISTING_PART, LOCATION, Location

MAX_FILES = 200_000
MAX_LISTING = 256 * 1024**2
MAX_PATH = 8192  # twice what Linux takes

#: Absolute paths, each with its own entry and all those below it. It stops one entry past `MAX_FILES`.
Listing = list[tuple[str, list[Entry]]]
Snapshot = dict[str, Entry]
Send = Callable[[bytes], Awaitable[None]]
#: Gives the contents of the files, as `guest.archive` has them, to the function that it is called with.
Contents = Callable[[Send], Awaitable[None]]


class HostFiles:
    """With an `output_folder`, that decides where each file that is received ends up. `paths` has the outcome.

    Files are sent as `read` gives them. `digests`, if given, gets the SHA-256 of what was sent, by each file's path.
    """

    def __init__(
        self,
        output_folder: OutputFolder | None = None,
        *,
        read: Callable[[str], Iterator[bytes]] = archive.read_file,
        digests: dict[str, str] | None = None,
    ) -> None:
        self._output_folder, self._read, self._digests = output_folder, read, digests
        self.paths: dict[int, str] = {}

    async def scan(self, patterns: Sequence[str], *, exact: bool = False) -> Listing:
        """List what the patterns stand for. With `exact` nothing is ignored, and links are links."""

        def scan() -> Listing:
            listing, room = [], MAX_FILES + 1
            for pattern in patterns:
                for root in tree.expand(_expand_home(pattern), os.getcwd()):
                    skip = (lambda *_: "") if exact else IgnoreRules(root)
                    entries = list(islice(tree.walk(root, os.path.realpath(root), skip, exact), room))
                    room -= len(entries)
                    listing.append((root, entries))
            return listing

        return await anyio.to_thread.run_sync(scan, abandon_on_cancel=True)

    async def pack(self, paths: Sequence[str], send: Send) -> None:
        pieces = archive.pack(paths, self._read if self._digests is None else self._read_and_hash)
        while piece := await anyio.to_thread.run_sync(next, pieces, b""):
            await send(piece)

    async def unpack(self, entries: Sequence[Entry], contents: Contents) -> dict[int, int]:
        def start() -> archive.Unpacker:
            if self._output_folder is None:
                return archive.Unpacker(entries, True)
            self._output_folder.clear_the_way(entries)
            return archive.Unpacker(entries, True, self._output_folder.place)

        unpacker = await anyio.to_thread.run_sync(start)
        self.paths = unpacker.paths
        try:  # a thread that was still writing would go on after the close
            await contents(lambda data: uninterrupted(anyio.to_thread.run_sync(unpacker.feed, data)))
        finally:
            unpacker.close()
        return {**unpacker.failures, **unpacker.missing}

    def _read_and_hash(self, path: str) -> Iterator[bytes]:
        assert self._digests is not None
        digest = hashlib.sha256()
        for data in self._read(path):
            digest.update(data)
            yield data
        self._digests[path] = digest.hexdigest()


@dataclass(frozen=True)
class SandboxFiles:
    """A sandbox's files, as `user` or else as the agent sees them."""

    client: GuestClient
    user: str | None = None

    @property
    def workspace(self) -> str:
        return self.client.workspace

    @property
    def originals(self) -> set[str]:
        """The host files that were uploaded, which no output may replace."""
        return self.client.originals

    def as_user(self, user: str | int | None) -> "SandboxFiles":
        return SandboxFiles(self.client, None if user is None else str(user))

    async def read(self, path: str, max_bytes: int) -> bytes:
        async with self.client.call("files.read", path=path, limit=max_bytes, user=self.user) as call:
            return await call.receive_all(max_bytes)

    async def locate(self, path: str) -> Location:
        """Find the file that a model means by a path."""
        async with self.client.call("files.locate", path=path) as call:
            return await call.receive_message(LOCATION)

    async def scan(self, patterns: Sequence[str], *, exact: bool = False) -> Listing:
        request = {"patterns": list(patterns), "exact": exact, "user": self.user}
        listing: Listing = []
        room = MAX_FILES + 1
        async with self.client.call("files.scan", limit=room, max_bytes=MAX_LISTING, **request) as call:
            while part := await call.receive_next(LISTING_PART):
                root, entries = part
                if not 0 < len(entries) <= room or call.received > MAX_LISTING:
                    raise wire.ProtocolError("a listing past its limits")
                if root or not listing:
                    listing.append((_checked_root(root), []))
                listing[-1][1].extend(_checked(entry, links_allowed=exact) for entry in entries)
                room -= len(entries)
                await anyio.lowlevel.checkpoint()
            if exact:
                _check_links(listing)
        return listing

    async def pack(self, paths: Sequence[str], send: Send) -> None:
        async with self.client.call("files.pack", paths=list(paths), user=self.user) as call:
            while data := await call.receive():
                await send(data)

    async def unpack(self, entries: Sequence[Entry], contents: Contents) -> dict[int, int]:
        async with self.client.call("files.unpack", entries=list(entries), user=self.user) as call:
            await contents(call.send)
            return dict(await call.receive_message(FAILURES))

    async def excerpt(self, path: str, *, size: int, skip_lines: int = 0) -> bytes:
        async with self.client.call("files.excerpt", path=path, size=size, skip=skip_lines) as call:
            return await call.receive_all(size)

    @asynccontextmanager
    async def relay(self, to_host: str, from_host: str) -> AsyncIterator[Call]:
        """Make two named pipes, through which a process in the sandbox talks to the call that is yielded."""
        async with self.client.call(
            "files.relay", to_host=to_host, from_host=from_host, patience=None
        ) as call:
            await call.receive_exactly(1)
            yield call

    async def make_new_folder(self, path: str) -> bool:
        """Returns False if the name is taken."""
        try:
            await self.client.do("files.make_folder", path=path, user=self.user)
        except FileExistsError:
            return False
        return True

    async def remove(self, folder: str) -> None:
        await self.client.do("files.remove", path=folder, user=self.user)

    async def snapshot(self, *, exact: bool = False) -> Snapshot:
        """Everything in the workspace, by relative path. An entry changes whenever its file does.

        A workspace of "/" is a whole system, with its /proc and /sys, and is not watched.
        """
        if self.workspace == "/":
            return {}
        try:
            listing = await self.scan([self.workspace], exact=exact)
        except FileNotFoundError:
            return {}
        return {entry.path: entry for _, entries in listing for entry in entries if entry.path}


FileSystem = HostFiles | SandboxFiles


def _expand_home(pattern: str) -> str:
    return pattern if os.path.lexists(pattern) else os.path.expanduser(pattern)


def _checked_root(root: str) -> str:
    if root == "/" or (root.startswith("/") and _is_plain(root[1:])):
        return root
    raise wire.ProtocolError(f"the path {root[:200]!r}")


def _checked(entry: Entry, *, links_allowed: bool) -> Entry:
    """No path from a sandbox may climb out of the folder that it is joined to."""
    is_known = entry.kind in ("file", "folder", "omitted") or (entry.kind == "link" and links_allowed)
    if (
        is_known
        and entry.size >= 0
        and abs(entry.mtime_ns) < 2**63
        and (not entry.path or _is_plain(entry.path))
    ):
        return entry
    raise wire.ProtocolError(f"an entry for the path {entry.path[:200]!r}")


def _check_links(listing: Listing) -> None:
    """Whatever is written at or below a link lands where the link leads."""
    kinds = [(posixpath.join(root, e.path).rstrip("/"), e.kind) for root, entries in listing for e in entries]
    links = {path for path, kind in kinds if kind == "link"}
    for path, kind in kinds if links else ():
        above = path.rpartition("/")[0] if kind == "link" else path
        while above and above not in links:
            above = above.rpartition("/")[0]
        if above:
            raise wire.ProtocolError(f"an entry behind the link {above[:200]!r}")


def _is_plain(path: str) -> bool:
    if len(path) > MAX_PATH:
        return False
    try:
        return b"\0" not in os.fsencode(path) and {"", ".", ".."}.isdisjoint(path.split("/"))
    except UnicodeEncodeError:
        return False
