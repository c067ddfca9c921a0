"""Writing a bundle so that it opens whenever its process dies: lines are appended, and files replaced whole."""

import mmap
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from roundpen.core.errors import SetupError
from roundpen.core.events import Event, ToolFinished
from roundpen.core.host import AS_IT_IS, IS_WINDOWS, try_lock
from roundpen.runs.bundle import ARTIFACTS, AUDIT, JOURNAL, MANIFEST, TRACE, origin_of
from roundpen.runs.manifest import Manifest
from roundpen.runs.redaction import Redactor
from roundpen.sandbox.files.ignore import IGNORE_FILE

#: A reader holds the lock for an instant, to see whether the run is alive.
LOCK_PATIENCE = 0.2


class Lines:
    """A file of lines. An append is one system call, which never waits for the disk.

    What could not be written is kept, and goes first the next time, so a disk that was full leaves no gap.
    """

    def __init__(self, path: Path) -> None:
        self.fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | AS_IT_IS, 0o600)
        self.failure: OSError | None = None
        self._unwritten = bytearray()

    def append(self, line: bytes) -> None:
        self._unwritten += line
        try:
            while self._unwritten:
                del self._unwritten[: os.write(self.fd, self._unwritten)]
            self.failure = None
        except OSError as error:
            self.failure = error

    def drop_torn_line(self) -> None:
        if os.fstat(self.fd).st_size:
            with mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ) as content:
                whole = content.rfind(b"\n") + 1
            os.ftruncate(self.fd, whole)


class BundleWriter:
    """The files of one bundle, held by one process at a time."""

    def __init__(self, folder: Path, redactor: Redactor) -> None:
        self.folder, self.redactor = folder, redactor
        self._lines: dict[str, Lines] = {}
        self._files = ExitStack()

    def create(self, manifest: Manifest, *, is_own: bool = True) -> Manifest:
        """Start a bundle in a folder that does not hold one. Only its user can enter it.

        Unless it `is_own`, it is trusted no more than a copy.
        """
        with self._starting():
            if (self.folder / MANIFEST).exists():
                raise SetupError(f"{self.folder} holds a run already. Resume it, or choose another folder.")
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            # Where the folder is new, it appears with its manifest in it or not at all.
            final, is_new = self.folder, not self.folder.exists()
            self.folder = final.with_name(f".{final.name}.{os.urandom(4).hex()}") if is_new else final
            try:
                self.folder.mkdir(0o700, exist_ok=True)
                (self.folder / IGNORE_FILE).write_text("*\n")
                (self.folder / ARTIFACTS).mkdir(exist_ok=True)
                self._open_lines()
                origin = origin_of(self.folder, manifest.request) if is_own else None
                manifest = manifest.model_copy(update={"origin": origin})
                self.write_manifest(manifest)
                if IS_WINDOWS:  # which cannot rename a folder while a file in it is open
                    self.close()
                self.folder.rename(final)
            finally:
                if is_new:
                    shutil.rmtree(self.folder, ignore_errors=True)
                self.folder = final
            if IS_WINDOWS:
                self._open_lines()
        return manifest

    def reopen(self) -> None:
        with self._starting():
            for path in self.folder.rglob("*"):
                if path.is_symlink() or not (path.is_file() or path.is_dir()):
                    raise SetupError(f"{path} is a link or a special file, which no run holds. Remove it.")
            self._open_lines()

    def append(self, name: str, record: dict[str, Any]) -> None:
        self._lines[name].append(self.redactor.encode(record))

    def write_manifest(self, manifest: Manifest) -> None:
        fields = self.redactor.redact(manifest.model_dump(mode="json"))
        replace_file(self.folder / MANIFEST, self.redactor.encode(fields, indent=2))

    def flush(self) -> OSError | None:
        """Try again what could not be written. Returns the reason if some of it still cannot."""
        for lines in self._lines.values():
            lines.append(b"")
        return next((lines.failure for lines in self._lines.values() if lines.failure), None)

    def close(self) -> None:
        self._lines.clear()
        self._files.close()

    def _open_lines(self) -> None:
        for name in (JOURNAL, AUDIT, TRACE):
            lines = self._lines[name] = Lines(self.folder / name)
            self._files.callback(os.close, lines.fd)
            if name == JOURNAL and not _lock(lines.fd):
                raise SetupError(f"Another process is running {self.folder}. Wait for it, or stop it.")
            lines.drop_torn_line()

    @contextmanager
    def _starting(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise SetupError(cannot_write(self.folder, error)) from error
            raise


def as_record(event: Event) -> dict[str, Any]:
    """An event as a journal holds it. A call is on record only where it starts."""
    return event.model_dump(mode="json", exclude={"call"} if isinstance(event, ToolFinished) else None)


def cannot_write(folder: Path, error: OSError) -> str:
    reason = "a file is in the way" if isinstance(error, FileExistsError) else error.strerror
    return f"Cannot write the run's record in {folder}: {reason}."


def replace_file(path: Path, content: bytes) -> None:
    """Write a file whole or not at all. A link at its place is replaced, and not followed."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        partial.write_bytes(content)
        partial.replace(path)
    except OSError:
        partial.unlink(missing_ok=True)
        raise


def _lock(fd: int) -> bool:
    """The kernel lets go of this lock when its process dies, so it is never stale."""
    deadline = time.monotonic() + LOCK_PATIENCE
    while time.monotonic() < deadline:
        if try_lock(fd):
            return True
        time.sleep(0.02)
    return False
