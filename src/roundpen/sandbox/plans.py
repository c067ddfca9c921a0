"""Deciding what a transfer copies and where each file lands, before any byte moves."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import PurePosixPath

from roundpen.core.errors import SetupError, TransferLimitError
from roundpen.core.text import format_size
from roundpen.guest.tree import Entry, is_within
from roundpen.sandbox.places import MAX_FILES, Listing

MAX_BYTES = 64 * 1024**3


@dataclass(frozen=True)
class Plan:
    """`items` pairs each source path with an entry whose path is the destination."""

    items: list[tuple[str, Entry]] = field(default_factory=list)
    omitted: dict[str, str] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)

    def under(self, folder: str) -> "Plan":
        if folder == ".":
            return self
        folder = os.path.normpath(folder)
        items = [
            (source, entry._replace(path=os.path.join(folder, entry.path))) for source, entry in self.items
        ]
        return replace(self, items=items)


def plan_inputs(listing: Listing, workspace: str | None = None) -> Plan:
    """Each root lands under its own name, but a sandbox's whole `workspace` has none.

    Whatever is wrong is an error, as nothing has been done yet.
    """
    if sum(len(entries) for _, entries in listing) > MAX_FILES:
        raise TransferLimitError(f"The inputs hold over {MAX_FILES:,} files. Pack them, or use mounts=.")
    plan, roots = Plan(), dict[str, str]()
    for root, entries in dict(listing).items():
        name = "" if root == workspace else os.path.basename(root)
        if roots.setdefault(name, root) != root:
            raise SetupError(
                f"{roots[name]} and {root} would both be named {name}. Pass their folders instead."
            )
        if entries and entries[0].kind == "omitted":
            raise SetupError(f"Cannot use {root} as an input: {entries[0].detail}.")
        for source, entry in _named(root, entries, name):
            _add(plan, source, entry)
    if (total := sum(entry.size for _, entry in plan.items)) > MAX_BYTES:
        raise TransferLimitError(
            f"The inputs hold {format_size(total)}, and the limit is {format_size(MAX_BYTES)}. Use mounts=."
        )
    return plan


def plan_outputs(listing: Listing, workspace: str) -> Plan:
    """A root in the workspace keeps its relative path, and any other lands under its own name.

    What cannot be copied is left out and reported, so that it does not cost the rest.
    """
    found: dict[str, tuple[str, Entry]] = {}
    plan = Plan()
    for root, entries in listing:
        is_inside = is_within(root, workspace)
        name = root.removeprefix(workspace).lstrip("/") if is_inside else os.path.basename(root)
        for source, entry in _named(root, entries, name):
            if entry.path and found.setdefault(entry.path, (source, entry))[0] != source:
                plan.omitted[source] = f"another output is named {entry.path}"
    if sum(len(entries) for _, entries in listing) > MAX_FILES:
        plan.omitted["..."] = f"past the limit of {MAX_FILES:,} files"
    room = MAX_BYTES
    for source, entry in itertools.islice(found.values(), MAX_FILES):
        if entry.size > room:
            entry = Entry(entry.path, "omitted", detail=f"past the limit of {format_size(MAX_BYTES)}")
        room -= entry.size
        _add(plan, source, entry)
    return plan


def plan_changes(before: Mapping[str, Entry], after: Mapping[str, Entry], workspace: str) -> Plan:
    """The files that were created or changed between two snapshots."""
    changed = [
        entry
        for path, entry in after.items()
        if entry != before.get(path) and entry.kind != "folder" and entry.detail != "a cache"
    ]
    plan = plan_outputs([(workspace, changed)], workspace)
    if len(after) >= MAX_FILES:
        plan.omitted["..."] = f"past the limit of {MAX_FILES:,} files"
    return plan


def plan_for_host(plan: Plan, folder: str, originals: Iterable[str], mounts: Iterable[str]) -> Plan:
    """Place outputs in a host folder, so that none leaves it or replaces an input or anything under `.git`."""
    real_folder = os.path.realpath(folder)
    protected = _Protected(originals, mounts)
    placed = Plan(omitted=dict(plan.omitted))
    taken = {entry.path for _, entry in plan.items}
    realpath = cache(os.path.realpath)
    for source, entry in plan.items:
        parent, name = os.path.split(entry.path)
        real = realpath(f"{folder}/{parent}")
        path = os.path.join(real, name)[len(real_folder) :].lstrip("/")
        safe = "/".join("_git" if part.casefold() == ".git" else part for part in path.split("/"))
        if safe != path:
            real = realpath(os.path.dirname(f"{folder}/{safe}"))
        if not is_within(real, real_folder) or ".git" in real[len(real_folder) :].casefold().split("/"):
            placed.omitted[entry.path] = "a link in the output folder leads out of it"
            continue
        if entry.kind == "file" and (safe != path or protected(f"{real_folder}/{path}")):
            free = (
                each
                for each in _names_like(safe)
                if each not in taken and not protected(f"{real_folder}/{each}")
            )
            safe = placed.renamed[entry.path] = next(free)
            taken.add(safe)
        placed.items.append((source, entry._replace(path=os.path.join(folder, safe))))
    return placed


class _Protected:
    """Says whether a path is one of the inputs, by whatever name. Most outputs are new, and cost one stat."""

    def __init__(self, originals: Iterable[str], mounts: Iterable[str]) -> None:
        self._originals = originals
        self._mounts = [os.path.realpath(mount) for mount in mounts]
        self._identities: set[tuple[int, int] | None] | None = None

    def __call__(self, path: str) -> bool:
        if not (identity := _identity(path, follow=False)):
            return False
        if self._identities is None:
            self._identities = {
                _identity(each, follow) for each in self._originals for follow in (False, True)
            }
        return identity in self._identities or any(is_within(path, mount) for mount in self._mounts)


def _identity(path: str, follow: bool) -> tuple[int, int] | None:
    try:
        status = os.stat(path, follow_symlinks=follow)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _names_like(path: str) -> Iterator[str]:
    yield path
    pure = PurePosixPath(path)
    for number in itertools.count(1):
        yield str(pure.with_stem(f"{pure.stem}.output" + (f"-{number}" if number > 1 else "")))


def _named(root: str, entries: Iterable[Entry], name: str) -> Iterator[tuple[str, Entry]]:
    for entry in entries:
        if entry.path:
            yield f"{root}/{entry.path}", Entry(f"{name}/{entry.path}" if name else entry.path, *entry[1:])
        else:
            yield root, Entry(name, *entry[1:])


def _add(plan: Plan, source: str, entry: Entry) -> None:
    if entry.kind == "omitted":
        plan.omitted[entry.path] = entry.detail
    elif entry.path:
        plan.items.append((source, entry))
