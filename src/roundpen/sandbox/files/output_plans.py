"""Which files of a workspace are a run's outputs: those named or changed, and what they refer to."""

import posixpath
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import anyio

from roundpen.guest.tree import NOT_OUTPUTS, database_of, is_within
from roundpen.sandbox.files.loose_files import find_cut_short, find_incomplete
from roundpen.sandbox.files.plans import TransferPlan, plan_changes, plan_outputs
from roundpen.sandbox.files.references import DOCUMENTS, Reference, references_in
from roundpen.sandbox.files.systems import Entry, SandboxFiles, Snapshot

MAX_DOCUMENT = 64 * 1024**2
#: A link to a missing file of these kinds is a missing output. Any other link may be to a page or a site.
LINKED_OUTPUTS = (
    ".csv",
    ".tsv",
    ".xlsx",
    ".json",
    ".parquet",
    ".pdf",
    ".docx",
    ".zip",
    ".png",
    ".jpg",
    ".svg",
)


async def plan_for_ending(files: SandboxFiles, named: Sequence[str], baseline: Snapshot) -> TransferPlan:
    """Plan the named files, or all that changed if none in the workspace is named, with what they refer to."""
    workspace = files.workspace
    incomplete = await find_incomplete(files, {posixpath.join(workspace, path) for path in named})
    inside = [
        path for path in named if is_within(posixpath.normpath(posixpath.join(workspace, path)), workspace)
    ]
    plan = None
    with suppress(FileNotFoundError):  # gone since it was checked, so the changed files are the next best
        plan = plan_outputs(await files.scan(inside), workspace) if inside else None
    if plan is None:
        plan = plan_changes(baseline, await files.snapshot(), workspace)
        for path in inside:
            if not await _scan(files, path):
                plan.omitted[path] = "it was removed after it was named"
    for path in (path for path in named if path not in inside):
        await _add_from_outside(plan, files, path)
    await _add_references(plan, files, baseline, inside)
    written = [
        source for source, entry in plan.items if entry.kind == "file" and entry != baseline.get(entry.path)
    ]
    incomplete = await find_cut_short(files, written) | incomplete
    return _with_whole_files(plan, incomplete, can_rename=not files.client.number)


def undelivered(omitted: Mapping[str, str]) -> dict[str, str]:
    """The omissions that are failures. A cache or an environment is left out on purpose."""
    return {path: reason for path, reason in omitted.items() if reason not in NOT_OUTPUTS}


async def _scan(files: SandboxFiles, path: str) -> TransferPlan | None:
    try:
        return plan_outputs(await files.scan([path]), files.workspace)
    except FileNotFoundError:
        return None


async def _add_from_outside(plan: TransferPlan, files: SandboxFiles, path: str) -> None:
    """It lands under its own name, or under its whole path if another output has that name."""
    sources, names = {source for source, _ in plan.items}, {entry.path for _, entry in plan.items}
    if path not in sources and (found := await _scan(files, path)):
        if any(entry.path in names for _, entry in found.items):
            found = found.under(posixpath.dirname(path).lstrip("/") or "outside")
        plan.items.extend(found.items)
        plan.omitted.update(found.omitted)


async def _add_references(
    plan: TransferPlan, files: SandboxFiles, baseline: Snapshot, named: Sequence[str]
) -> None:
    """Add what the planned documents refer to. What a new report needs and cannot have goes into `omitted`."""
    workspace = files.workspace
    planned = {source for source, _ in plan.items}
    named_sources = {posixpath.normpath(posixpath.join(workspace, path)) for path in named}
    pending = deque(plan.items)
    while pending:
        source, document = pending.popleft()
        is_new = document.path not in baseline
        # The broken links of an input, or of a project that was unpacked or cloned, are not the model's to mend.
        is_report = source in named_sources or (
            is_new and document.path.count("/") <= 1 and f"{posixpath.dirname(source)}/.git" not in planned
        )
        for path, is_embedded in await _references_of(files, source, document):
            target = posixpath.normpath(posixpath.join(posixpath.dirname(source), path))
            name = target.removeprefix(f"{workspace}/")
            if path.startswith("/") and not path.startswith((f"{workspace}/", "/tmp/", "/mnt/")):
                continue  # it starts at the root of a web site
            if (
                path.endswith("/")
                or target == workspace
                or not (is_embedded or is_new or name not in baseline)
            ):
                continue
            problem = ""
            if not is_within(target, workspace) and not (target in planned and not path.startswith("/")):
                problem = "it is outside the workspace"
            elif target not in planned:
                found = await _scan(files, target)
                if found and found.items and found.items[0][0] == target:
                    if found.items[0][1].kind == "file":
                        new = [item for item in found.items if item[0] not in planned]
                        plan.items.extend(new)
                        pending.extend(new)
                        planned.update(source for source, _ in new)
                else:
                    problem = (
                        f"it is {found.omitted[name]}" if found and name in found.omitted else "it is missing"
                    )
            if path.startswith("/") and not problem:
                problem, name = "that path works only in the sandbox, so it has to be relative", path
            if problem and is_report and (is_embedded or path.lower().endswith(LINKED_OUTPUTS)):
                plan.omitted[name] = f"{document.path} refers to it, but {problem}"


async def _references_of(files: SandboxFiles, source: str, entry: Entry) -> list[Reference]:
    if entry.kind != "file" or not entry.size or not entry.path.lower().endswith(DOCUMENTS):
        return []
    try:
        data = await files.read(source, MAX_DOCUMENT)
    except OSError:  # it is too large to search, or else the copy will fail too and say why
        return []
    return await anyio.to_thread.run_sync(references_in, entry.path, data, abandon_on_cancel=True)


def _with_whole_files(plan: TransferPlan, incomplete: Mapping[str, str], *, can_rename: bool) -> TransferPlan:
    """Keep an incomplete file from passing for a whole one, and leave out a database's empty working files."""
    sources = {source for source, _ in plan.items}
    items = []
    for source, entry in plan.items:
        if source in incomplete:
            plan.omitted[entry.path] = incomplete[source]
        database = database_of(source) or source.removesuffix("-shm")
        is_beside_database = database != source and database in sources
        if is_beside_database and (not entry.size or source.endswith("-shm")):
            continue
        if (database if is_beside_database else source) not in incomplete:
            items.append((source, entry))
        elif entry.size and can_rename:
            ending = source.removeprefix(database) if is_beside_database else ""
            items.append((source, entry._replace(path=f"{entry.path.removesuffix(ending)}.partial{ending}")))
    return replace(plan, items=items)
