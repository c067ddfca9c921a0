"""Deciding what a transfer copies and where each file lands, before any byte moves."""

import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from roundpen.core.errors import SetupError, TransferLimitError
from roundpen.core.text import format_size
from roundpen.guest.tree import Entry, database_of, is_within
from roundpen.sandbox.files.output_folder import OutputFolder
from roundpen.sandbox.files.systems import MAX_FILES, Listing

MAX_BYTES = 64 * 1024**3


@dataclass(frozen=True)
class TransferPlan:
    """`items` pairs each source path with an entry whose path is the destination.

    `output_folder` is set where the destination is a folder of the user's, whose files have to be kept.
    """

    items: list[tuple[str, Entry]] = field(default_factory=list)
    omitted: dict[str, str] = field(default_factory=dict)
    output_folder: OutputFolder | None = None

    def under(self, folder: str) -> "TransferPlan":
        if folder == ".":
            return self
        folder = posixpath.normpath(folder)
        items = [
            (source, entry._replace(path=posixpath.join(folder, entry.path))) for source, entry in self.items
        ]
        return replace(self, items=items)


def plan_inputs(listing: Listing, workspace: str | None = None) -> TransferPlan:
    """Each root lands under its own name, but a sandbox's whole `workspace` has none.

    Whatever is wrong is an error, as nothing has been done yet.
    """
    if sum(len(entries) for _, entries in listing) > MAX_FILES:
        raise TransferLimitError(f"The inputs hold over {MAX_FILES:,} files. Pack them, or use mounts=.")
    plan, roots = TransferPlan(), dict[str, str]()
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


def plan_outputs(listing: Listing, workspace: str) -> TransferPlan:
    """A root in the workspace keeps its relative path, and any other lands under its own name.

    What cannot be copied is left out and reported, so that it does not cost the rest.
    """
    found: dict[str, tuple[str, Entry]] = {}
    plan = TransferPlan()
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


def plan_changes(before: Mapping[str, Entry], after: Mapping[str, Entry], workspace: str) -> TransferPlan:
    """The files that were created or changed between two snapshots. A database changes with its journal."""
    paths = {path for path, entry in after.items() if entry != before.get(path)}
    paths.update([database for path in paths if (database := database_of(path)) and after[path].size])
    changed = [
        entry
        for path, entry in after.items()
        if (path in paths or database_of(path) in paths)
        and entry.kind != "folder"
        and entry.detail != "a cache"
    ]
    plan = plan_outputs([(workspace, changed)], workspace)
    if len(after) >= MAX_FILES:
        plan.omitted["..."] = f"past the limit of {MAX_FILES:,} files"
    return plan


def plan_for_host(
    plan: TransferPlan, folder: str, originals: Iterable[str], mounts: Iterable[str], move_aside: bool = True
) -> TransferPlan:
    """Place outputs in a host folder, so that none leaves it and no file that is there is destroyed."""
    output_folder = OutputFolder(folder, originals, mounts, move_aside)
    items = output_folder.choose_names(plan.items)
    return TransferPlan(items, plan.omitted | output_folder.omitted, output_folder)


def _named(root: str, entries: Iterable[Entry], name: str) -> Iterator[tuple[str, Entry]]:
    for entry in entries:
        if entry.path:
            yield f"{root}/{entry.path}", Entry(f"{name}/{entry.path}" if name else entry.path, *entry[1:])
        else:
            yield root, Entry(name, *entry[1:])


def _add(plan: TransferPlan, source: str, entry: Entry) -> None:
    if entry.kind == "omitted":
        plan.omitted[entry.path] = entry.detail
    elif entry.path:
        plan.items.append((source, entry))
