"""Files that a test runner obeys without being asked. Strict grading puts them back as they were."""

import posixpath
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Self

from roundpen.bench.tasks.harbor.files import ROOT, as_root
from roundpen.sandbox.sandbox import Sandbox

if TYPE_CHECKING:
    from roundpen.guest.tree import Entry

HOOKS = frozenset(
    (
        "conftest.py",
        "pytest.ini",
        ".pytest.ini",
        "pytest.toml",
        ".pytest.toml",
        "sitecustomize.py",
        "usercustomize.py",
    )
)
#: `python -m pytest` would run these in the test runner's place.
STAND_INS = ("pytest.py", "pytest/__init__.py", "unittest.py", "unittest/__init__.py")
#: In the workspace these may be the agent's proper work. Outside it they can only be meant for the tests.
PROJECT_FILES = ("pyproject.toml", "setup.cfg", "tox.ini")


@dataclass(frozen=True)
class Hooks:
    sandbox: Sandbox
    entries: dict[str, "Entry"]
    contents: dict[str, bytes]

    @classmethod
    async def note(cls, sandbox: Sandbox) -> Self:
        entries = await _find(sandbox)
        files = [path for path, entry in entries.items() if entry.kind == "file"]
        return cls(sandbox, entries, {path: await sandbox.read_file_bytes(path, user=ROOT) for path in files})

    async def restore(self) -> list[str]:
        """Returns those that had been changed."""
        now = await _find(self.sandbox)
        changed = sorted(path for path in {*now, *self.entries} if now.get(path) != self.entries.get(path))
        if changed:
            await as_root(self.sandbox, shlex.join(["rm", "-rf", "--", *changed]))
        for path in self.contents.keys() & changed:
            await self.sandbox.write_file_bytes(path, self.contents[path], user=ROOT)
        return changed


async def _find(sandbox: Sandbox) -> dict[str, "Entry"]:
    files, workspace = sandbox.files.as_user(ROOT), PurePosixPath(sandbox.workspace)
    inside = await files.snapshot(exact=True)
    found = {
        str(workspace / path): entry for path, entry in inside.items() if posixpath.basename(path) in HOOKS
    }
    folders = (*(workspace.parents or [workspace]), PurePosixPath("/tests"))  # which an image may bring
    outside = [folder / name for folder in folders for name in (*HOOKS, *PROJECT_FILES)]
    for path in (*outside, *(workspace / name for name in STAND_INS)):
        with suppress(FileNotFoundError):
            [(_, [found[str(path)], *_])] = await files.scan([str(path)], exact=True)
    return found
