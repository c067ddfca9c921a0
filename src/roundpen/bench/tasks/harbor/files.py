"""Copies a task's files into its containers, and its artifacts out of them. All copying is done as root."""

import posixpath
import tarfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import IO

import anyio

from roundpen.backends.docker.compose.project import Project
from roundpen.bench.base import TrialError
from roundpen.bench.digests import list_source
from roundpen.bench.tasks.harbor.config import MAIN, Artifact, read_task_file
from roundpen.core.concurrency import in_own_thread
from roundpen.sandbox.files.plans import MAX_BYTES, TransferPlan, plan_outputs
from roundpen.sandbox.files.systems import MAX_FILES, HostFiles
from roundpen.sandbox.files.transfer import copy, deliver
from roundpen.sandbox.sandbox import Sandbox

ROOT = "0"
#: An image's own PATH may start with a folder that the agent can write to.
SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
SCRIPTS = ("test.sh", "solve.sh")


async def as_root(sandbox: Sandbox, script: str) -> str:
    result = await sandbox.run_command(f"PATH={SYSTEM_PATH}:$PATH; {script}", user=ROOT)
    if result.exit_code:
        raise TrialError(f"`{script[:200]}` failed in the sandbox: {result.stderr.strip()[:500]}")
    return result.stdout


async def upload_folder(sandbox: Sandbox, folder: Path, to: str, *, task: Path | None = None) -> None:
    """Copy a folder or a file, less what the .harborignore of the `task` that it belongs to names."""
    is_ignored = await anyio.to_thread.run_sync(_read_rules, task and task / ".harborignore")
    name = folder.relative_to(task or folder).as_posix()
    items = [
        (
            str(folder / entry.path),
            entry._replace(path=posixpath.join(to, entry.path).rstrip("/") or "/", mode=mode),
        )
        for entry in await list_source(folder, exact=True)
        if not (entry.path and is_ignored(f"{name}/{entry.path}" + "/" * (entry.kind == "folder")))
        for mode in [0o755 if entry.path in SCRIPTS else entry.mode | 0o444]
    ]
    await copy(TransferPlan(items), HostFiles(), sandbox.files.as_user(ROOT), strict=True)


async def find_artifact(sandbox: Sandbox, artifact: Artifact) -> tuple[str, TransferPlan]:
    """Return an artifact's absolute path and a plan to copy it. The plan is empty if it does not exist."""
    source = posixpath.normpath(posixpath.join(sandbox.workspace, artifact.source))
    try:
        listing = await sandbox.files.as_user(ROOT).scan([source], exact=True)
    except FileNotFoundError:
        return source, TransferPlan()
    wanted = [
        (path, entry)
        for path, entry in plan_outputs(listing, "/").items
        if _is_wanted(artifact, posixpath.relpath(path, source), entry.detail)
    ]
    return source, TransferPlan(wanted)


def _is_wanted(artifact: Artifact, path: str, link: str) -> bool:
    inner = PurePosixPath(path)
    names = [*inner.parts, str(inner), *map(str, inner.parents[:-1])]
    # In a separate verifier, a link that leads out of the artifact would reach the verifier's own files.
    leads_out = link.startswith("/") or ".." in link.split("/")
    return not (leads_out or any(fnmatchcase(name, rule) for name in names for rule in artifact.exclude))


async def save_artifacts(
    sandbox: Sandbox, project: Project | None, artifacts: Iterable[Artifact], folder: Path
) -> None:
    for artifact in artifacts:
        if project and artifact.service != MAIN:
            place = artifact.destination or f"services/{artifact.service}{artifact.source}"
            await _fetch(project, artifact, folder / place.strip("/"))
            continue
        source, plan = await find_artifact(sandbox, artifact)
        base = (artifact.destination or source).strip("/")
        items = [
            (path, entry._replace(path=base + path[len(source) :] if path.startswith(source) else entry.path))
            for path, entry in plan.items
            if entry.kind == "file"
        ]
        if items:
            await deliver(TransferPlan(items), sandbox.files.as_user(ROOT), str(folder), None)


async def copy_artifacts(
    origin: Sandbox, project: Project | None, artifacts: Iterable[Artifact], verifier: Sandbox
) -> None:
    for artifact in artifacts:
        if project and artifact.service != MAIN:
            async with anyio.TemporaryDirectory(prefix="roundpen-") as folder:
                if await _fetch(project, artifact, fetched := Path(folder, "artifact")):
                    await upload_folder(verifier, fetched, artifact.source)
        else:
            _, plan = await find_artifact(origin, artifact)
            await copy(plan.under("/"), origin.files.as_user(ROOT), verifier.files.as_user(ROOT))


async def _fetch(project: Project, artifact: Artifact, place: Path) -> bool:
    """Copy a sidecar's artifact to `place`, without its symbolic links. Return whether there was anything.

    A sidecar has no guest and may have stopped, so its files come from the engine, as an archive.
    """

    def placed(name: str) -> str:
        return posixpath.join(place.name, name.partition("/")[2]).rstrip("/")

    def unpack(stream: IO[bytes]) -> None:
        size = 0
        with tarfile.open(fileobj=stream, mode="r|") as archive:
            for count, member in enumerate(archive):
                if (size := size + member.size) > MAX_BYTES or count >= MAX_FILES:
                    raise TrialError(f"The artifact {artifact.source} of {artifact.service} is too large.")
                link = placed(member.linkname)
                is_plain = (
                    member.isfile() or member.isdir() or (member.islnk() and (place.parent / link).is_file())
                )
                if is_plain and _is_wanted(artifact, member.name.partition("/")[2], ""):
                    moved = member.replace(name=placed(member.name), linkname=link, deep=False)
                    archive.extract(moved, place.parent, filter="data")

    with suppress(FileNotFoundError):
        async with project.archive(artifact.service, artifact.source.rstrip("/")) as stream:
            await in_own_thread(unpack, stream)
    return await anyio.Path(place).exists()


def _read_rules(path: Path | None) -> Callable[[str], bool]:
    if not (path and path.is_file()):
        return lambda name: False
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(read_task_file(path).splitlines()).match_file
