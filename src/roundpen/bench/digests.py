"""Hashes that show whether a task or a solver has changed. `job.json` stores them, so they must stay the same."""

import hashlib
import json
from pathlib import Path

import anyio

from roundpen.guest.tree import Entry
from roundpen.sandbox.files.systems import HostFiles


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


class FileDigests:
    """Hashes files and folders. Each is read once, however many tasks share it."""

    def __init__(self) -> None:
        self._known: dict[tuple[Path, bool], str] = {}

    async def of(self, source: Path, *, exact: bool = False) -> str:
        def content(entry: Entry) -> str:
            if entry.kind == "link":
                return entry.detail
            with (source / entry.path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        if (source, exact) not in self._known:
            entries = [entry for entry in await list_source(source, exact=exact) if entry.kind != "folder"]
            contents = await anyio.to_thread.run_sync(
                lambda: {entry.path: content(entry) for entry in entries}
            )
            self._known[source, exact] = digest_of(contents)
        return self._known[source, exact]


async def list_source(source: Path, *, exact: bool) -> list[Entry]:
    """List the parts of a file or folder that reach a sandbox.

    The ignore rules for input files apply, unless `exact` is set. Python's bytecode is always left out.
    """
    [(_, entries)] = await HostFiles().scan([str(source)], exact=exact)
    return [
        entry for entry in entries if entry.kind != "omitted" and "__pycache__" not in entry.path.split("/")
    ]
