"""Copies a task's files into its containers, and its artifacts out of them. All copying is done as root."""

import posixpath
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import anyio

from roundpen.bench.base import TrialError
from roundpen.bench.digests import list_source
from roundpen.bench.tasks.harbor.config import Artifact, read_task_file
from roundpen.sandbox.files.plans import TransferPlan, plan_outputs
from roundpen.sandbox.files.systems import HostFiles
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


async def upload_folder(sandbox: Sandbox, folder: Path, to: str, *, ignore_file: Path | None = None) -> None:
    is_ignored = await anyio.to_thread.run_sync(_read_rules, ignore_file)
    items = [
        (
            str(folder / entry.path),
            entry._replace(path=posixpath.join(to, entry.path).rstrip("/") or "/", mode=mode),
        )
        for entry in await list_source(folder, exact=True)
        if not (entry.path and is_ignored(f"{folder.name}/{entry.path}" + "/" * (entry.kind == "folder")))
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
    found = plan_outputs(listing, "/")

    def is_wanted(path: str, link: str) -> bool:
        inner = PurePosixPath(posixpath.relpath(path, source))
        names = [*inner.parts, str(inner), *map(str, inner.parents[:-1])]
        # In a separate verifier, a link that leads out of the artifact would reach the verifier's own files.
        leads_out = link.startswith("/") or ".." in link.split("/")
        is_excluded = any(fnmatchcase(name, rule) for name in names for rule in artifact.exclude)
        return not (leads_out or is_excluded)

    wanted = [(path, entry) for path, entry in found.items if is_wanted(path, entry.detail)]
    return source, TransferPlan(wanted)


async def save_artifacts(sandbox: Sandbox, artifacts: Iterable[Artifact], folder: Path) -> None:
    for artifact in artifacts:
        source, plan = await find_artifact(sandbox, artifact)
        base = (artifact.destination or source).strip("/")
        items = [
            (path, entry._replace(path=base + path[len(source) :] if path.startswith(source) else entry.path))
            for path, entry in plan.items
            if entry.kind == "file"
        ]
        if items:
            await deliver(TransferPlan(items), sandbox.files.as_user(ROOT), str(folder), None)


async def copy_artifacts(origin: Sandbox, artifacts: Iterable[Artifact], verifier: Sandbox) -> None:
    for artifact in artifacts:
        _, plan = await find_artifact(origin, artifact)
        await copy(plan.under("/"), origin.files.as_user(ROOT), verifier.files.as_user(ROOT))


def _read_rules(path: Path | None) -> Callable[[str], bool]:
    if not (path and path.is_file()):
        return lambda name: False
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(read_task_file(path).splitlines()).match_file
