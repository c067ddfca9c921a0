"""The host's side of `guest/loose_files.py`: files that are still open, and files outside the workspace."""

import re
from collections.abc import Collection, Iterable

import anyio
from pydantic import ValidationError

from roundpen.guest.tree import database_of
from roundpen.sandbox.files.output_folder import DATABASES
from roundpen.sandbox.files.systems import SandboxFiles, Snapshot
from roundpen.sandbox.replies import OPEN_FILES, PATHS, Flushed, OpenFiles

FLUSH_TIME = 30.0
#: Seconds for which the workspace is watched at a run's end, if something else still runs in the sandbox.
WATCH_TIME = 0.25
MAX_MENTIONS, MAX_NAMES, MAX_SEARCHED = 1000, 100, 100_000
STILL_OPEN = "still open in Python, and incomplete until it is closed"
FILE_NAME = re.compile(r"(?<![\w./-])[\w./-]{1,200}\.[a-zA-Z]\w{0,9}\b")
HAS_AN_ENDING = re.compile(r"\.(xls[xm]|docx|pptx|od[stp]|zip|npz|pdf|parquet|feather|arrow)$", re.IGNORECASE)
#: A file in one of these formats gets its index or its ending only when its writer is closed.
COMPLETED_BY_CLOSING = re.compile(
    r"\.(xls[xmb]?|docx|pptx|od[stp]|zip|npz|tar|t?gz|bz2|xz|zst|pdf|parquet|feather|arrow|orc|avro|h5|hdf5?|nc"
    r"|mp4|avi|gif|tiff?|wav)$",
    re.IGNORECASE,
)
#: A server may keep these open for as long as it runs, and they can be read at any moment.
NEVER_COMPLETE = re.compile(r"[/._-](logs?|out|err|pid|lock|shm)(\.txt)?$|/logs?/", re.IGNORECASE)
#: An absolute path in quotes, where it may have spaces, or else one that ends at a space or at punctuation.
MENTIONS = (
    re.compile(r"""[`"'(<](?:sandbox:|file://)?(~?/[^`"')>\n]{1,500})[`"')>]"""),
    re.compile(r"""(?:(?<![\w./~-])|(?<=file://))(~?/[^\s`"'()<>\[\]*,;，。、]{1,500})"""),  # noqa: RUF001
)


async def flush_open_files(files: SandboxFiles) -> tuple[OpenFiles, Flushed]:
    """Flush the kernel's files. The kernel is asked only if it has one open, so none is started for this."""
    found = await _list_open(files)
    if not found.needs_flush:
        return found, Flushed(unsaved=[])
    reply = await files.client.ask_between_cells("loose_files.flush", FLUSH_TIME)
    try:
        return found, Flushed.model_validate(reply.data)
    except ValidationError:
        return found, Flushed(unsaved=found.in_kernel)


async def find_incomplete(files: SandboxFiles, named: Collection[str]) -> dict[str, str]:
    """Flush the kernel's files, and return those that someone has yet to complete, by full path, with the reason.

    A `.out` file is taken for a log unless it is among the `named` outputs.
    """
    found, flushed = await flush_open_files(files)
    reasons = dict.fromkeys(
        [*filter(COMPLETED_BY_CLOSING.search, found.in_kernel), *flushed.unclosed], STILL_OPEN
    )
    reasons |= dict.fromkeys(flushed.unsaved, "its latest changes are not committed, or could not be written")
    reasons |= dict.fromkeys(
        await _still_abandoned(files), "its writer was interrupted, so it may be cut short"
    )
    if not files.client.number:  # in a shared sandbox, the other processes may be other agents'
        changing = await _changing(files) if found.has_background_jobs or flushed.has_threads else []
        for path in (*found.in_background, *changing):
            if _gets_complete(path) or (path in named and path.endswith(".out")):
                reasons[path] = "a background process is still writing it"
    return reasons


async def find_cut_short(files: SandboxFiles, paths: Iterable[str]) -> dict[str, str]:
    """The files whose contents show that their writer never closed them, with the reason."""
    if not (paths := list(filter(HAS_AN_ENDING.search, paths))):
        return {}
    async with files.client.call("loose_files.find_cut_short", paths=paths) as call:
        return dict.fromkeys(
            await call.receive_message(PATHS), "it is empty or cut short, so its writer was not closed"
        )


async def being_written(files: SandboxFiles) -> list[str]:
    """The files of the workspace that stay incomplete if its processes end now. This changes nothing."""
    found, inside = await _list_open(files), f"{files.workspace}/"
    paths = [
        *filter(COMPLETED_BY_CLOSING.search, found.in_kernel),
        *filter(_gets_complete, found.in_background),
    ]
    paths += await _still_abandoned(files)
    return sorted({path.removeprefix(inside) for path in paths if path.startswith(inside)})


async def abandon(files: SandboxFiles, paths: Collection[str]) -> list[str]:
    """Take note that the writers of these files are gone, unless the kernel has opened them again. Returns them."""
    if not paths:
        return []
    now, reopened = await files.snapshot(), (await _list_open(files)).in_kernel
    lost = [path for path in paths if path in now and f"{files.workspace}/{path}" not in reopened]
    files.client.abandoned.update({path: now[path] for path in lost})
    return lost


async def mentioned_in(
    text: str, files: SandboxFiles, baseline: Snapshot, *, in_workspace: bool
) -> list[str]:
    """The files that an answer names and that the agent wrote. Those `in_workspace` are looked for on request."""
    names = list(dict.fromkeys(FILE_NAME.findall(text[:MAX_SEARCHED])))[:MAX_NAMES]
    paths = [match[1].rstrip(".:!?") for pattern in MENTIONS for match in pattern.finditer(text)]
    inside = []
    if names and in_workspace:
        changed = await _changed_since(baseline, files)
        last_words = {name.rpartition("/")[2] for name in names}
        inside = [path for path in changed if _is_named(path, last_words, text)]
    if files.client.number:  # the parent of a shared sandbox reaches a file outside where it is
        return inside
    for name in names:  # the shell or the kernel may have moved to a folder outside
        paths += (await files.locate(name)).namesakes
    if not paths:
        return inside
    async with files.client.call(
        "loose_files.keep_written", paths=list(dict.fromkeys(paths))[:MAX_MENTIONS]
    ) as call:
        return list(dict.fromkeys([*inside, *await call.receive_message(PATHS)]))


async def find_twins(files: SandboxFiles, paths: Iterable[str], baseline: Snapshot) -> dict[str, str]:
    """The paths that lead to another new file from the shell's folder or the kernel's, each with that file."""
    found = [(path, twin) for path in paths for twin in (await files.locate(path)).namesakes]
    new = {f"{files.workspace}/{path}" for path in await _changed_since(baseline, files)} if found else set()
    return {path: twin for path, twin in found if twin in new}


async def _changed_since(before: Snapshot, files: SandboxFiles) -> list[str]:
    return [path for path, entry in (await files.snapshot()).items() if entry != before.get(path)]


def _is_named(path: str, last_words: Collection[str], text: str) -> bool:
    """A file in a folder has to be named with it, since a copied project may have any name in it."""
    return path.rpartition("/")[2].rpartition(" ")[2] in last_words and path in text


async def _list_open(files: SandboxFiles) -> OpenFiles:
    async with files.client.call("loose_files.list_open") as call:
        return await call.receive_message(OPEN_FILES)


async def _still_abandoned(files: SandboxFiles) -> list[str]:
    now = await files.snapshot() if files.client.abandoned else {}
    return [
        f"{files.workspace}/{path}"
        for path, entry in files.client.abandoned.items()
        if now.get(path) == entry
    ]


async def _changing(files: SandboxFiles) -> list[str]:
    """A thread, or a job that opens its file anew for each line, shows only by what it does."""
    before = await files.snapshot()
    await anyio.sleep(WATCH_TIME)
    await flush_open_files(files)
    return [f"{files.workspace}/{path}" for path in await _changed_since(before, files)]


def _gets_complete(path: str) -> bool:
    return not (NEVER_COMPLETE.search(path) or path.endswith(DATABASES) or database_of(path))
