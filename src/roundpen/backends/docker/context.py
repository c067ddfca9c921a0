"""What goes into a build: its files, a digest of them, and the archive that the engine is sent."""

import hashlib
import io
import json
import os
import stat
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from roundpen.backends.docker.dockerfile import Dockerfile
from roundpen.core.errors import SetupError
from roundpen.core.validation import StrPath

IGNORE_FILE = ".dockerignore"
#: The name in the archive of a Dockerfile that is not in the context's folder.
OUTSIDE = ".roundpen.Dockerfile"


@dataclass(frozen=True)
class Build:
    """The arguments of `docker build`. `dockerfile` starts at `folder`, and `inline` is a text in its place."""

    folder: Path
    dockerfile: str = "Dockerfile"
    args: tuple[tuple[str, str], ...] = ()
    target: str | None = None
    network: str | None = None
    inline: str | None = None

    @classmethod
    def of(cls, where: StrPath) -> Self:
        """The build of a Dockerfile, or of the one in a folder, with the folder around it as its context."""
        path = Path(where).expanduser().absolute()
        path = path / "Dockerfile" if path.is_dir() else path
        return cls(path.parent, path.name)

    @property
    def path(self) -> Path:
        return Path(os.path.normpath(self.folder / self.dockerfile))

    @property
    def name_in_context(self) -> str:
        is_inside = self.inline is None and self.path.is_relative_to(self.folder)
        return self.path.relative_to(self.folder).as_posix() if is_inside else OUTSIDE

    def read_dockerfile(self) -> Dockerfile:
        from docker.utils.build import PatternMatcher

        if self.inline is not None:
            return Dockerfile("dockerfile_inline", self.inline, is_hidden=True)
        if not self.path.is_file():
            raise SetupError(
                f"There is no Dockerfile at {self.path}. Name one, or the folder that holds one."
            )
        name = self.name_in_context
        is_hidden = name == OUTSIDE or PatternMatcher(self.ignore_rules()).matches(name)
        return Dockerfile(str(self.path), _read(self.path), is_hidden)

    def ignore_rules(self) -> list[str]:
        files = filter(Path.is_file, (Path(f"{self.path}{IGNORE_FILE}"), self.folder / IGNORE_FILE))
        lines = next(map(_read, files), "").splitlines()
        return [line.strip() for line in lines if line.strip() and not line.startswith("#")]


@dataclass(frozen=True)
class BuildContext:
    build: Build
    dockerfile: Dockerfile
    files: Mapping[str, Path]

    @classmethod
    def read(cls, build: Build) -> Self:
        """The build's folder, less what its .dockerignore names."""
        from docker.utils.build import exclude_paths

        dockerfile, name, rules = build.read_dockerfile(), build.name_in_context, build.ignore_rules()
        files = {each: build.folder / each for each in sorted(exclude_paths(build.folder, rules, name))}
        return cls(build, dockerfile, files | ({} if name == OUTSIDE else {name: build.path.resolve()}))

    def digest(self, *more: object) -> str:
        """The same for the same names, contents and arguments, wherever and whenever they were written."""
        files = {name: _fingerprint(path) for name, path in self.files.items()}
        described = [self.build.name_in_context, files, dict(self.build.args), *more]
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()[:16]

    def write_archive(self, file: IO[bytes]) -> None:
        name = self.build.name_in_context
        texts = {name: self.dockerfile.for_engine()}
        if self.dockerfile.needs_classic_builder():  # it removes these two files if the second names them
            given = self.files.get(IGNORE_FILE)
            own = given.read_bytes() if given and not given.is_symlink() else IGNORE_FILE.encode()
            texts[IGNORE_FILE] = own + f"\n{name}\n".encode()
        with tarfile.open(fileobj=file, mode="w") as archive:
            top = tarfile.TarInfo(".")  # BuildKit knows an archive only by a plain first header
            top.type, top.mode = tarfile.DIRTYPE, 0o755
            archive.addfile(top)
            for name, text in texts.items():
                member = tarfile.TarInfo(name)
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text))
            for name, path in self.files.items():
                if name not in texts:
                    archive.add(path, name, recursive=False, filter=_owned_by_root)
        file.seek(0)


def _owned_by_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    """BuildKit would keep the host's owners."""
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _read(path: Path) -> str:
    return path.read_bytes().decode("utf-8-sig", errors="surrogateescape")


def _fingerprint(path: Path) -> str:
    mode = path.lstat().st_mode
    if stat.S_ISLNK(mode):
        return f"link to {os.readlink(path)}"
    if not stat.S_ISREG(mode):
        return f"kind {stat.S_IFMT(mode)}"
    with path.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return f"{'program' if mode & stat.S_IXUSR else 'file'} {content}"
