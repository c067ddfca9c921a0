"""Lists what can be read in an input: the file itself, or the members of an archive."""

from __future__ import annotations

import bz2
import gzip
import lzma
import os
import tarfile
import zipfile
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import IO, Any, Callable, Iterator

from .host_files import HostFiles
from .tables import Source

MAX_MEMBERS = 2000
COMPRESSIONS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma}
#: A tar file has no index, so listing it means unpacking it.
MAX_TAR_SEARCHED = 32 * 1024**2


def sources_in(path: str, encoding: str | None, host: HostFiles | None) -> Iterator[Source | None]:
    """Yield each source, and then None if an archive has members that were not listed."""
    if host and path in host.sizes:
        for source in _sources(path, encoding, host.sizes[path], partial(host.open, path)):
            yield source and replace(source, is_on_host=True)
    else:
        yield from _sources(path, encoding, os.path.getsize(path), partial(_open, path))


def _sources(
    path: str, encoding: str | None, size: int, open_it: Callable[[], IO[bytes]]
) -> Iterator[Source | None]:
    stem, suffix = os.path.splitext(path.lower())
    if suffix == ".zip":
        archive = zipfile.ZipFile(open_it())
        members = [each for each in archive.infolist() if not each.is_dir()]
        for each in islice(members, MAX_MEMBERS):
            opener = f"zipfile.ZipFile({path!r}).open({each.filename!r})"
            yield from _member(path, each.filename, each.file_size, partial(archive.open, each), opener)
        if len(members) > MAX_MEMBERS:
            yield None
    elif suffix in (".tar", ".tgz") or stem.endswith(".tar"):
        tar = tarfile.open(fileobj=open_it())  # noqa: SIM115 (its members are read later)
        for count, entry in enumerate(tar):
            if entry.isfile():
                opener = f"tarfile.open({path!r}).extractfile({entry.name!r})"
                yield from _member(path, entry.name, entry.size, partial(tar.extractfile, entry), opener)
            if count == MAX_MEMBERS or (suffix != ".tar" and entry.offset + entry.size > MAX_TAR_SEARCHED):
                yield None
                break
    elif suffix in COMPRESSIONS:
        module = COMPRESSIONS[suffix]
        opener = f"{module.__name__}.open({path!r})"
        yield Source(path, path, os.path.splitext(stem)[1], None, lambda: module.open(open_it()), opener)
    else:
        yield Source(path, path, suffix, size, open_it, "", encoding)


def _open(path: str) -> IO[bytes]:
    return open(path, "rb")


def _member(path: str, name: str, size: int, open_it: Any, opener: str) -> Iterator[Source]:
    if not os.path.basename(name).startswith("."):  # such as the "._" copies that macOS adds
        yield Source(path, f"{path}/{name}", os.path.splitext(name.lower())[1], size, open_it, opener)
