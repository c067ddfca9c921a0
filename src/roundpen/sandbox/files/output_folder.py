"""Putting outputs into a folder of the host without destroying anything that is already there."""

import filecmp
import itertools
import os
import posixpath
import tempfile
import threading
import time
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import PurePosixPath

from roundpen.core.errors import SetupError
from roundpen.core.host import can_name, with_slashes
from roundpen.guest.tree import JOURNALS, Entry, database_of, is_within
from roundpen.sandbox.files.ignore import REPLACED_FOLDER, IgnoreRules

DATABASES = (".db", ".sqlite", ".sqlite3", ".duckdb")

#: Sessions that run at once may share an output folder.
_placing = threading.Lock()


class OutputFolder:
    """The destination of one transfer. `choose_names` plans where the outputs go, and `place` puts one there.

    An output keeps its name, and a different file of that name is moved into a hidden folder. Where the name
    belongs to an input, a mount, a folder or `.git`, the output is renamed instead. Without `move_aside`, which
    suits Roundpen's own folders, the different file is replaced.
    """

    def __init__(self, folder: str, inputs: Iterable[str], mounts: Iterable[str], move_aside: bool) -> None:
        self._keeps_replaced = move_aside
        self.omitted: dict[str, str] = {}
        self.renamed: dict[str, str] = {}
        self.moved_aside: dict[str, str] = {}
        self._folder, self._real_folder = with_slashes(folder), _realpath(folder)
        self._is_protected = _Protected(self._real_folder, inputs, mounts)
        self._realpath = cache(_realpath)
        self._taken: set[str] = set()
        self._placed: dict[str, str] = {}
        self._usable_folders: dict[str, str] = {"": ""}

    def choose_names(self, items: list[tuple[str, Entry]]) -> list[tuple[str, Entry]]:
        """Give each entry its path on the host. One that would leave the folder is omitted."""
        self.omitted |= {e.path: "Windows does not allow its name" for _, e in items if not can_name(e.path)}
        items = [item for item in items if item[1].path not in self.omitted]
        located = {entry.path: found for _, entry in items if (found := self._locate(entry))}
        folders = {each.path for _, each in items if each.kind == "folder"}
        parents = {name if path in folders else os.path.dirname(name) for path, (name, _) in located.items()}
        used = {str(folder) for parent in parents for folder in PurePosixPath(parent, "_").parents}
        self._taken = used | {name for name, must_rename in located.values() if not must_rename}
        with_journal = {database_of(path) for path in located}
        chosen: dict[str, str] = {}
        for _, entry in sorted(items, key=lambda item: database_of(item[1].path) is not None):
            if entry.path not in located:
                self.omitted[entry.path] = "a link in the output folder leads out of it"
                continue
            name, must_rename = located[entry.path]
            if (database := database_of(entry.path)) in chosen:
                name = chosen[database] + entry.path.removeprefix(database)
            elif entry.kind == "file" and (
                must_rename
                or name in used
                or self._needs_another_name(name, entry, entry.path in with_journal)
            ):
                name = self.renamed[entry.path] = self._free_name(name)
            chosen[entry.path] = name
            used.add(name)
        self._taken.update(chosen.values())
        return [
            (source, entry._replace(path=posixpath.join(self._folder, chosen[entry.path])))
            for source, entry in items
            if entry.path in chosen
        ]

    def clear_the_way(self, entries: Sequence[Entry]) -> None:
        """Move aside each file that stands where the outputs need a folder."""
        folders = {self._relative(each.path) for each in entries if each.kind == "folder"}
        for parent in {os.path.dirname(each.path) for each in entries}:
            folders.update(map(str, PurePosixPath(self._relative(parent), "_").parents))
        for name in sorted(folders - {"", "."}):
            if _blocks_a_folder(f"{self._folder}/{name}"):
                with suppress(OSError):  # the outputs below it then fail, and are reported
                    self.move_aside(name)

    def place(self, written: str, path: str) -> str:
        """Move the complete file `written` to `path`, and return where it is. An identical file is left alone."""
        name = self._relative(path)
        with _placing:
            exists = os.path.lexists(path)
            is_same = exists and _has_same_contents(path, written)
            if exists and not is_same and (self._is_protected_name(name) or self._is_another_output(name)):
                name = self.renamed[self._relative(path)] = self._free_name(name)
                path = f"{self._folder}/{name}"
                exists = os.path.lexists(path)
            if (exists or name.endswith(DATABASES)) and not self._is_protected_name(name):
                self._move_journals_aside(name, keep_planned=is_same)
            if is_same:
                os.remove(written)
            else:
                if exists:
                    self.move_aside(name)
                os.replace(written, path)
            self._placed[_folded(name)] = name
        return path

    def _locate(self, entry: Entry) -> tuple[str, bool] | None:
        """Where the entry's path leads in the folder, and whether that had to be changed. None if it leads out."""
        parent, base = os.path.split(entry.path)
        real = self._realpath(f"{self._folder}/{parent}")
        if not is_within(real, self._real_folder):
            return None
        wanted = posixpath.join(real, base)[len(self._real_folder) :].lstrip("/")
        name = "/".join("_git" if part.casefold() == ".git" else part for part in wanted.split("/"))
        parent, base = os.path.split(name) if entry.kind == "file" else (name, "")
        name = posixpath.join(self._usable_folder(parent), base).rstrip("/")
        if name != wanted:
            real = self._realpath(os.path.dirname(f"{self._folder}/{name}"))
            inside = real[len(self._real_folder) :].casefold().split("/")
            if not is_within(real, self._real_folder) or ".git" in inside:
                return None
        return name, name != wanted

    def _needs_another_name(self, name: str, entry: Entry, has_journal: bool) -> bool:
        """An input that seems unchanged keeps its name for now, and `place` compares the contents."""
        try:
            status = os.lstat(f"{self._folder}/{name}")
        except OSError:
            return False
        is_unchanged = (status.st_size, status.st_mtime_ns) == (entry.size, entry.mtime_ns)
        return self._is_protected_name(name) and (has_journal or not is_unchanged)

    def _usable_folder(self, name: str) -> str:
        """The folder's own name, or another if an input that is a file has that name."""
        if name not in self._usable_folders:
            parent = ""
            for part in name.split("/"):
                candidates = _names_like(posixpath.join(parent, part))
                parent = next(
                    each
                    for each in candidates
                    if not (_blocks_a_folder(f"{self._folder}/{each}") and self._is_protected_name(each))
                )
            self._usable_folders[name] = parent
        return self._usable_folders[name]

    def _free_name(self, name: str) -> str:
        free = next(
            each
            for each in _names_like(name)
            if each not in self._taken
            and not (self._is_protected_name(each) or self._is_another_output(each))
        )
        self._taken.add(free)
        return free

    def _is_protected_name(self, name: str) -> bool:
        return self._is_protected(f"{self._real_folder}/{name}")

    def _is_another_output(self, name: str) -> bool:
        """Two names are one file behind a link, and where the file system ignores case."""
        earlier = self._placed.get(_folded(name))
        return earlier is not None and _identity(f"{self._folder}/{earlier}") == _identity(
            f"{self._folder}/{name}"
        )

    def _move_journals_aside(self, name: str, *, keep_planned: bool) -> None:
        """SQLite would apply an earlier database's journal to the new one."""
        for journal in (name + suffix for suffix in (*JOURNALS, "-shm")):
            is_wanted = _folded(journal) in self._placed or (keep_planned and journal in self._taken)
            if os.path.lexists(f"{self._folder}/{journal}") and not (
                is_wanted or self._is_protected_name(journal)
            ):
                self.move_aside(journal)

    def move_aside(self, name: str) -> None:
        if not self._keeps_replaced:
            os.remove(f"{self._folder}/{name}")
            return
        new_place = f"{self._aside}/{name}"
        os.makedirs(os.path.dirname(new_place), exist_ok=True)
        os.rename(f"{self._folder}/{name}", new_place)
        self.moved_aside[name] = new_place

    @cached_property
    def _aside(self) -> str:
        """Each transfer has a new folder, so that no earlier version replaces another."""
        os.makedirs(hidden := f"{self._folder}/{REPLACED_FOLDER}", exist_ok=True)
        return tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=hidden)

    def _relative(self, path: str) -> str:
        return path[len(self._folder) :].lstrip("/")


class _Protected:
    """Says whether a path has to stay where it is. Most outputs are new, and cost one stat."""

    def __init__(self, output_folder: str, inputs: Iterable[str], mounts: Iterable[str]) -> None:
        self._output_folder, self._inputs = output_folder, list(inputs)
        self._mounts = [_realpath(mount) for mount in mounts]
        self._rules = cache(IgnoreRules)

    def __call__(self, path: str) -> bool:
        if not (identity := _identity(path)):
            return False
        return (
            (os.path.isdir(path) and not os.path.islink(path))
            or identity in self._identities
            or any(is_within(path, mount) for mount in self._mounts)
            or self._was_withheld(path)
        )

    def _was_withheld(self, path: str) -> bool:
        """Whether the path is in a folder of inputs, and the rules for uploads kept it from the agent."""
        steps = [*map(str, reversed(PurePosixPath(path).parents)), path]
        root = next((step for step in steps if step in self._input_folders), None)
        if root is None:
            return False
        try:
            left_out = (s for s in steps if len(s) > len(root) and self._rules(root)(s, s != path))
            if first := next(left_out, None):
                # An output folder that is itself ignored still takes new outputs under their own names.
                return not is_within(self._output_folder, first)
            return os.path.islink(path)
        except SetupError:  # the ignore file cannot be read
            return True

    @cached_property
    def _identities(self) -> set[tuple[int, int] | None]:
        return {_identity(each, follow) for each in self._inputs for follow in (False, True)}

    @cached_property
    def _input_folders(self) -> set[str]:
        folders = {each if os.path.isdir(each) else os.path.dirname(each) for each in self._inputs}
        return set(map(_realpath, folders))


def _realpath(path: str) -> str:
    return with_slashes(os.path.realpath(path))


def _identity(path: str, follow: bool = False) -> tuple[int, int] | None:
    try:
        status = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _has_same_contents(path: str, written: str) -> bool:
    try:
        return filecmp.cmp(path, written, shallow=False)
    except OSError:
        return False


def _blocks_a_folder(path: str) -> bool:
    return os.path.lexists(path) and not os.path.isdir(path)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _names_like(path: str) -> Iterator[str]:
    yield path
    pure = PurePosixPath(path)
    for number in itertools.count(1):
        yield str(pure.with_stem(f"{pure.stem}.output" + (f"-{number}" if number > 1 else "")))
