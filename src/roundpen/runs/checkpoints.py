"""An agent's checkpoints on disk. Each is one small file, which names contents by their SHA-256."""

import json
import mmap
import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import Field

from roundpen.core.record import Record
from roundpen.runs.bundle import CHECKPOINTS, RunBundle, sha256_of
from roundpen.runs.manifest import RelativePath
from roundpen.runs.transcript import Position
from roundpen.runs.writer import replace_file
from roundpen.sandbox.kernel import Digest, SavedVariables

#: Earlier checkpoints are kept within these limits. Contents that the latest one has too do not count.
MAX_EARLIER, MAX_EARLIER_BYTES = 100, 512 * 1024**2


class SavedFile(Record):
    """A file with the contents `sha256`, a folder, or a link to `target`."""

    kind: Literal["file", "folder", "link"]
    size: int = 0
    mode: int = 0
    mtime_ns: int = 0
    sha256: Digest | None = None
    target: str = ""


class Checkpoint(Record):
    """How a sandbox differed from its start after the agent's first `turns` turns. All of it is of one moment.

    `shell` is a script that puts back the shell's folder and exports, all but `secret_exports`. Only format 1
    has `python`, a cell that puts back the kernel's folder.
    """

    turns: int = Field(ge=0)
    #: How many actions of the user it holds the effects of.
    actions: int = Field(default=0, ge=0)
    is_between_tasks: bool = False
    files: dict[RelativePath, SavedFile] = Field(default_factory=dict)
    removed: tuple[RelativePath, ...] = ()
    left_out: dict[str, str] = Field(default_factory=dict)
    #: The files that a process was still writing.
    incomplete: tuple[RelativePath, ...] = ()
    variables: SavedVariables = Field(default_factory=SavedVariables)
    shell: str = ""
    secret_exports: tuple[str, ...] = ()
    python: str = ""

    @property
    def position(self) -> Position:
        return Position(self.turns, self.actions)

    @property
    def digests(self) -> set[str]:
        return {file.sha256 for file in self.files.values() if file.sha256} | {*self.variables.files.values()}


class _Kept(NamedTuple):
    """An earlier checkpoint. Those that sort first are dropped first, so the starts of tasks go last."""

    is_between_tasks: bool
    position: Position
    digests: set[str]


class CheckpointStore:
    """Its methods block. Contents arrive before the file that names them, and leave after it."""

    def __init__(self, bundle: Path, agent: str, keys: Collection[bytes] = ()) -> None:
        self._folder = bundle / CHECKPOINTS / agent.replace("/", "+")
        self._file, self._keys = self._folder / "checkpoint.json", keys
        self.objects, self.incoming = self._folder / "objects", self._folder / "incoming"
        #: The contents that are there, once this process has read or written a checkpoint.
        self.held: set[str] = set()
        self._latest: _Kept | None = None
        self._earlier: dict[Path, _Kept] = {}
        self._sizes: dict[str, int] = {}

    def admit(self, arrivals: Sequence[str]) -> dict[str, str]:
        """Move files from `incoming` to their digests, and return those. One that holds an API key stays out."""
        self.objects.mkdir(parents=True, exist_ok=True)
        digests = {path: sha256_of(path) for path in arrivals if not holds_a_key(path, self._keys)}
        for path, digest in digests.items():
            os.replace(path, self.objects / digest)
        self.held.update(digests.values())
        shutil.rmtree(self.incoming, ignore_errors=True)
        return digests

    def commit(self, checkpoint: Checkpoint) -> None:
        (self._folder / "earlier").mkdir(parents=True, exist_ok=True)
        if self._latest:
            path = self._folder / "earlier/{}-{}.json".format(*self._latest.position)
            replace_file(path, self._file.read_bytes())
            self._earlier[path] = self._latest
        replace_file(self._file, json.dumps(checkpoint.model_dump(exclude_defaults=True)).encode())
        self._latest = _kept(checkpoint)
        self._tidy()
        self._remove_children()

    def abandon(self) -> None:
        """Give back the room of a checkpoint that could not be completed."""
        shutil.rmtree(self.incoming, ignore_errors=True)
        self._tidy()

    def load(self) -> Checkpoint | None:
        """The latest checkpoint, if there is one. One that is not whole is a `ValueError`."""
        self._read_folder()
        if not self._file.exists():
            return None
        with suppress(OSError):
            checkpoint = _read(self._file)
            if checkpoint and all(sha256_of(self.objects / each) == each for each in checkpoint.digests):
                return checkpoint
        shutil.rmtree(self._folder, ignore_errors=True)
        self._read_folder()
        raise ValueError("The checkpoint is damaged")

    def go_back(self, position: Position) -> None:
        """Drop the checkpoints after a position, so that the last one up to it is the latest."""
        self._read_folder()
        self._remove_children()
        for path in [path for path, kept in self._earlier.items() if kept.position > position]:
            self._drop(path)
        if self._latest is None or self._latest.position > position:
            self._file.unlink(missing_ok=True)
            self._latest = None
            if self._earlier:
                path = max(self._earlier, key=lambda path: self._earlier[path].position)
                self._latest = self._earlier.pop(path)
                path.replace(self._file)
        self._tidy()

    def copy_from(self, bundle: RunBundle, position: Position, *, without: Collection[str]) -> None:
        """Take another bundle's checkpoints up to a position, less the files `without`. It may be someone else's."""
        folder = f"{CHECKPOINTS}/{self._folder.name}"
        earlier = (f"earlier/{path.name}" for path in (bundle.path / folder).glob("earlier/*.json"))
        paths = (bundle.file(f"{folder}/{name}") for name in (*earlier, self._file.name))
        found = {each.position: each for path in paths if path and (each := _read(path))}
        for checkpoint in (found[each] for each in sorted(found) if each <= position):
            files = {path: file for path, file in checkpoint.files.items() if path not in without}
            checkpoint = checkpoint.model_copy(update={"files": files})
            self.objects.mkdir(parents=True, exist_ok=True)
            for digest in checkpoint.digests - self.held:
                if source := bundle.file(f"{folder}/{self.objects.name}/{digest}"):
                    shutil.copyfile(source, self.objects / digest)
                    self.held.add(digest)
            self.commit(checkpoint)

    def _read_folder(self) -> None:
        self.held = {path.name for path in self.objects.glob("*")}
        found = {path: _read(path) for path in (self._file, *self._folder.glob("earlier/*.json"))}
        self._earlier = {path: _kept(each) for path, each in found.items() if each}
        self._latest = self._earlier.pop(self._file, None)

    def _tidy(self) -> None:
        """Drop earlier checkpoints until they fit, and then the contents that no checkpoint names."""
        room = MAX_EARLIER_BYTES
        needed = set(self._latest.digests) if self._latest else set()
        ranked = sorted(self._earlier, key=lambda path: self._earlier[path][:2], reverse=True)
        for rank, path in enumerate(ranked):
            more = (self._earlier[path].digests - needed) & self.held
            size = self._size(path) + sum(self._size(self.objects / digest) for digest in more)
            if rank < MAX_EARLIER and size <= room:
                needed, room = needed | more, room - size
            else:
                self._drop(path)
        for unused in self.held - needed:
            (self.objects / unused).unlink(missing_ok=True)
        self.held &= needed

    def _size(self, path: Path) -> int:
        if path.name not in self._sizes:
            self._sizes[path.name] = path.stat().st_size
        return self._sizes[path.name]

    def _drop(self, path: Path) -> None:
        del self._earlier[path]
        path.unlink(missing_ok=True)

    def _remove_children(self) -> None:
        """A sub-agent's checkpoint is of use only until its parent's holds its outputs."""
        for child in self._folder.parent.glob(f"{self._folder.name}+*"):
            shutil.rmtree(child, ignore_errors=True)


def holds_a_key(path: str | Path, keys: Collection[bytes]) -> bool:
    if not (keys and os.path.getsize(path)):
        return False
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(key) >= 0 for key in keys)


def _kept(checkpoint: Checkpoint) -> _Kept:
    return _Kept(checkpoint.is_between_tasks, checkpoint.position, checkpoint.digests)


def _read(path: Path) -> Checkpoint | None:
    with suppress(OSError, ValueError, RecursionError):
        return Checkpoint.model_validate(json.loads(path.read_bytes()))
    return None
