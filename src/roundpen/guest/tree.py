"""Listing files for a transfer. The host and the guest both use this, so both follow the same rules."""

from __future__ import annotations

import errno
import glob
import os
import stat
from typing import Callable, Iterator, NamedTuple

CACHES = (
    "__pycache__",
    "node_modules",
    ".ipynb_checkpoints",
    ".mypy_cache",
    ".pytest_cache",
    ".ruff_cache",
)

#: SQLite and DuckDB keep a database's latest changes beside it, in a file whose name has one of these added.
JOURNALS = ("-wal", "-journal", ".wal")
#: The reasons for leaving out something that is not a file of the agent's work. Any other reason is a failure.
NOT_OUTPUTS = (
    "a cache",
    "a virtual environment",
    "a mount",
    "a special file",
    "a link that leads out",
    "a link to a folder",
    "a broken link",
)

#: Given a path and whether it is a folder, the reason to leave it out, if there is one.
Skip = Callable[[str, bool], str]


class Entry(NamedTuple):
    """A "file", a "folder", a "link" to `detail`, or something "omitted" for the reason in `detail`."""

    path: str
    kind: str
    size: int = 0
    mode: int = 0
    mtime_ns: int = 0
    ctime_ns: int = 0
    detail: str = ""


def expand(pattern: str, base: str) -> list[str]:
    """The absolute paths that a name or a glob stands for. A name that exists is never read as a glob.

    A database brings its journal, without which it would lack its latest rows.
    """
    path = os.path.normpath(os.path.join(base, pattern))
    if os.path.lexists(path):
        return [path, *_journals_of(path)]
    found: dict[str, None] = {}
    for match in sorted(map(os.path.normpath, _glob(base, pattern.replace(os.sep, "/").split("/")))):
        if not any(parent in found for parent in _parents(match)):
            found.update(dict.fromkeys([match, *_journals_of(match)]))
    if not found:
        reason = "Nothing matches" if any(mark in pattern for mark in "*?[") else os.strerror(errno.ENOENT)
        raise FileNotFoundError(errno.ENOENT, reason, pattern)
    return list(found)


def walk(root: str, boundary: str, skip: Skip, keep_links: bool = False) -> Iterator[Entry]:
    """`root`, with the path "", and all below it. A link counts as its target if that is within `boundary`."""
    pending = [("", root)]
    while pending:
        name, path = pending.pop()
        try:
            entry = _examine(name, path, boundary, keep_links and name != "")
            reason = skip(path, entry.kind == "folder") if name else ""
            if reason:
                entry = Entry(name, "omitted", detail=reason)
            elif entry.kind == "folder":
                children = sorted(os.listdir(path), reverse=True)
                pending += [(f"{name}/{child}" if name else child, f"{path}/{child}") for child in children]
        except OSError as error:
            entry = Entry(name, "omitted", detail=error.strerror or str(error))
        yield entry


def skip_caches(path: str, is_folder: bool) -> str:
    if is_folder and os.path.basename(path) in CACHES:
        return "a cache"
    if is_folder and any(os.path.exists(f"{path}/{sign}") for sign in ("pyvenv.cfg", "conda-meta")):
        return "a virtual environment"
    return ""


def is_within(path: str, folder: str) -> bool:
    if os.sep != "/":
        path, folder = path.replace(os.sep, "/"), folder.replace(os.sep, "/")
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def database_of(path: str) -> str | None:
    """The path of the database that this would be the journal of."""
    if not path.endswith(JOURNALS):
        return None
    return next(path[: -len(suffix)] for suffix in JOURNALS if path.endswith(suffix))


def _journals_of(path: str) -> list[str]:
    journals = [path + suffix for suffix in JOURNALS if os.path.isfile(path + suffix)]
    return journals if journals and _is_database(path) else []


def _is_database(path: str) -> bool:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with open(path, "rb") as file:
        header = file.read(16)
    return header in (b"", b"SQLite format 3\0") or header[8:12] == b"DUCK"


def _glob(base: str, parts: list[str]) -> Iterator[str]:
    """The standard library's `**` would follow links round in circles, with two of them for ever."""
    if "**" not in parts:
        yield from glob.glob(os.path.join(glob.escape(base), "/".join(parts)))
        return
    stars = parts.index("**")
    for top in _glob(base, [*parts[:stars], ""]):
        for folder in _folders_from(top):
            yield from _glob(folder, [".", *parts[stars + 1 :]])


def _folders_from(top: str) -> Iterator[str]:
    """`top` and the folders below it that are not hidden. A link is followed only to somewhere new."""
    reached = [os.path.realpath(top)]
    for folder, names, _ in os.walk(top, followlinks=True):
        if folder != top and os.path.islink(folder):
            target, here = os.path.realpath(folder), os.path.realpath(os.path.dirname(folder))
            if is_within(here, target) or any(is_within(target, each) for each in reached):
                names.clear()
                continue
            reached.append(target)
        names[:] = sorted(name for name in names if not name.startswith("."))
        yield folder


def _examine(name: str, path: str, boundary: str, keep_links: bool) -> Entry:
    status = os.lstat(path)
    is_link = stat.S_ISLNK(status.st_mode)
    if is_link and keep_links:
        return Entry(name, "link", detail=os.readlink(path))
    if (is_link or not name) and not is_within(os.path.realpath(path), boundary):
        return Entry(name, "omitted", detail="a link that leads out")
    if is_link and not os.path.exists(path):
        return Entry(name, "omitted", detail="a broken link")
    if is_link:
        status = os.stat(path)
    if stat.S_ISREG(status.st_mode):
        return Entry(
            name, "file", status.st_size, status.st_mode & 0o777, status.st_mtime_ns, status.st_ctime_ns
        )
    if not stat.S_ISDIR(status.st_mode):
        return Entry(name, "omitted", detail="a special file")
    return Entry(name, "omitted", detail="a link to a folder") if is_link and name else Entry(name, "folder")


def _parents(path: str) -> Iterator[str]:
    while path != (parent := os.path.dirname(path)):
        yield (path := parent)
