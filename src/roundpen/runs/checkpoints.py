"""An agent's latest checkpoint on disk: one small file, and the contents that it names by their SHA-256."""

import json
import mmap
import os
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Literal

from pydantic import Field

from roundpen.core.record import Record
from roundpen.runs.bundle import CHECKPOINTS, sha256_of
from roundpen.runs.manifest import RelativePath
from roundpen.runs.writer import replace_file
from roundpen.sandbox.kernel import Digest, SavedVariables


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
    def digests(self) -> set[str]:
        return {file.sha256 for file in self.files.values() if file.sha256} | {*self.variables.files.values()}


class CheckpointStore:
    """Its methods block. Contents arrive before the file that names them, and leave after it."""

    def __init__(self, bundle: Path, agent: str, keys: Collection[bytes] = ()) -> None:
        self._folder = bundle / CHECKPOINTS / agent.replace("/", "+")
        self._file, self._keys = self._folder / "checkpoint.json", keys
        self.objects, self.incoming = self._folder / "objects", self._folder / "incoming"
        #: The contents that are there, once this process has read or written a checkpoint.
        self.held: set[str] = set()

    def admit(self, arrivals: Sequence[str]) -> dict[str, str]:
        """Move files from `incoming` to their digests, and return those. One that holds an API key stays out."""
        self.objects.mkdir(parents=True, exist_ok=True)
        digests = {path: sha256_of(path) for path in arrivals if not self._holds_a_key(path)}
        for path, digest in digests.items():
            os.replace(path, self.objects / digest)
        self.held.update(digests.values())
        shutil.rmtree(self.incoming, ignore_errors=True)
        return digests

    def commit(self, checkpoint: Checkpoint) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        replace_file(self._file, json.dumps(checkpoint.model_dump(exclude_defaults=True)).encode())
        self._keep_only(checkpoint.digests)
        for finished_child in self._folder.parent.glob(f"{self._folder.name}+*"):
            shutil.rmtree(finished_child, ignore_errors=True)

    def abandon(self, last: Checkpoint) -> None:
        """Give back the room of a checkpoint that could not be completed."""
        shutil.rmtree(self.incoming, ignore_errors=True)
        self._keep_only(last.digests)

    def load(self) -> Checkpoint | None:
        """The checkpoint, if there is one. One that is not whole is a `ValueError`."""
        self.held = {path.name for path in self.objects.glob("*")}
        if not self._file.exists():
            return None
        try:
            checkpoint = Checkpoint.model_validate(json.loads(self._file.read_bytes()))
            if all(sha256_of(self.objects / digest) == digest for digest in checkpoint.digests):
                return checkpoint
        except (OSError, ValueError, RecursionError):
            pass
        shutil.rmtree(self._folder, ignore_errors=True)
        self.held = set()
        raise ValueError("The checkpoint is damaged")

    def _keep_only(self, digests: set[str]) -> None:
        for unused in self.held - digests:
            (self.objects / unused).unlink(missing_ok=True)
        self.held &= digests

    def _holds_a_key(self, path: str) -> bool:
        if not (self._keys and os.path.getsize(path)):
            return False
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return any(content.find(key) >= 0 for key in self._keys)
