"""The one routine that moves files: between the host and a sandbox, or between two sandboxes."""

import os
import warnings
from contextlib import suppress

import anyio

from roundpen.core.errors import RoundpenWarning, TransferLimitError
from roundpen.sandbox.files.plans import TransferPlan, plan_for_host
from roundpen.sandbox.files.systems import FileSystem, HostFiles, SandboxFiles, Send
from roundpen.sandbox.results import CopiedFile, Transfer

GROWTH_ALLOWED = 64 * 1024**2


async def copy(
    plan: TransferPlan, source: FileSystem, destination: FileSystem, *, strict: bool = False
) -> Transfer:
    """Stream a plan's files. One that fails is reported as omitted, or with `strict` is raised."""
    files = [(path, entry) for path, entry in plan.items if entry.kind == "file"]
    room = sum(2 * entry.size + 64 for _, entry in files) + GROWTH_ALLOWED

    async def contents(send: Send) -> None:
        async def send_within_limit(data: bytes) -> None:
            nonlocal room
            if (room := room - len(data)) < 0:
                raise TransferLimitError("The files grew far past their listed size while they were copied.")
            await send(data)

        if files:
            await source.pack([path for path, _ in files], send_within_limit)

    if folder := plan.output_folder:
        destination = HostFiles(folder)
    failures = await destination.unpack([entry for _, entry in plan.items], contents) if plan.items else {}
    transfer = Transfer(omitted=dict(plan.omitted))
    if folder:
        transfer.renamed.update(folder.renamed)
        transfer.moved_aside.update(folder.moved_aside)
    placed = destination.paths if isinstance(destination, HostFiles) else {}
    for index, (path, entry) in enumerate(plan.items):
        if index in failures:
            number = failures[index] % 4096
            if strict:
                raise OSError(number, os.strerror(number), path, None, entry.path)
            transfer.omitted[entry.path] = os.strerror(number)
        elif entry.kind == "file":
            transfer.files.append(CopiedFile(path, placed.get(index, entry.path), entry.size))
    return transfer


async def upload(plan: TransferPlan, source: FileSystem, destination: SandboxFiles) -> Transfer:
    """Copy inputs into a sandbox: all of them, or it is an error."""
    if isinstance(source, HostFiles):
        destination.originals.update(path for path, _ in plan.items)
    transfer = await copy(plan, source, destination, strict=True)
    if isinstance(source, HostFiles) and (changed := await anyio.to_thread.run_sync(_changed_files, plan)):
        more = f" So did {len(changed) - 1:,} more file(s)." * (len(changed) > 1)
        warning = (
            f"{changed[0]} changed while it was copied, so the copy may be damaged.{more} Pass a backup."
        )
        warnings.warn(warning, RoundpenWarning, stacklevel=2)
    return transfer


def cannot_copy(error: OSError) -> str:
    return f"Cannot copy the input {error.filename}: {error.strerror}."


def _changed_files(plan: TransferPlan) -> list[str]:
    """A file that is written to while it is copied may arrive with parts from two moments."""
    changed = []
    for path, entry in plan.items:
        with suppress(OSError):
            if entry.kind == "file" and os.stat(path).st_mtime_ns != entry.mtime_ns:
                changed.append(path)
    return changed


async def deliver(
    plan: TransferPlan,
    source: SandboxFiles,
    folder: str,
    destination: SandboxFiles | None,
    *,
    move_aside: bool = False,
) -> Transfer:
    """Copy outputs to a folder of the host, or of another sandbox: as many of them as can be.

    Set `move_aside` for a folder of the user's, so that the files which outputs replace are kept.
    """
    if destination:
        return await copy(plan.under(folder), source, destination)
    mounts = map(str, source.client.settings.resolved_mounts().values())
    folder = os.path.abspath(os.path.expanduser(folder))  # noqa: ASYNC240
    plan = await anyio.to_thread.run_sync(
        plan_for_host, plan, folder, list(source.originals), mounts, move_aside
    )
    return await copy(plan, source, HostFiles())
