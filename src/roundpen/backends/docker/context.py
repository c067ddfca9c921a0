"""What goes into a build: its files, a digest of them, and the archive that the engine is sent."""

import hashlib
import json
import os
import stat
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from roundpen.core.errors import SetupError
from roundpen.core.validation import StrPath


@dataclass(frozen=True)
class BuildContext:
    dockerfile: str
    files: Mapping[str, Path]
    build_args: Mapping[str, str]

    @classmethod
    def read(cls, where: StrPath, build_args: Mapping[str, str]) -> "BuildContext":
        """The folder around a Dockerfile, less what its .dockerignore names."""
        from docker.utils.build import exclude_paths

        path = Path(where).expanduser().absolute()
        dockerfile = path / "Dockerfile" if path.is_dir() else path
        if not dockerfile.is_file():
            raise SetupError(
                f"There is no Dockerfile at {dockerfile}. Name one, or the folder that holds one."
            )
        folder = dockerfile.parent
        ignore = folder / ".dockerignore"
        lines = (
            ignore.read_text("utf-8-sig", errors="surrogateescape").splitlines() if ignore.exists() else []
        )
        patterns = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
        files = {name: folder / name for name in sorted(exclude_paths(folder, patterns, dockerfile.name))}
        return cls(dockerfile.name, files | {dockerfile.name: dockerfile.resolve()}, build_args)

    def digest(self) -> str:
        """The same for the same names, contents and arguments, wherever and whenever they were written."""
        files = {name: _fingerprint(path) for name, path in self.files.items()}
        described = json.dumps([self.dockerfile, files, dict(self.build_args)], sort_keys=True)
        return hashlib.sha256(described.encode()).hexdigest()[:16]

    def write_archive(self, file: IO[bytes]) -> None:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, path in self.files.items():
                archive.add(path, name, recursive=False)
        file.seek(0)


def _fingerprint(path: Path) -> str:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return f"link to {os.readlink(path)}"
    if not stat.S_ISREG(mode):
        return f"kind {stat.S_IFMT(mode)}"
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{'program' if mode & stat.S_IXUSR else 'file'} {content}"
