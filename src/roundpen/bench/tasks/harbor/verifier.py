"""Runs a task's tests where the agent's files cannot steer them, and reads the reward that they write."""

import json
import math
import posixpath
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Self

from roundpen.bench.base import TrialError
from roundpen.bench.tasks.harbor.config import Artifact
from roundpen.bench.tasks.harbor.files import ROOT, as_root, save_artifacts
from roundpen.guest.tree import Entry
from roundpen.sandbox.sandbox import Sandbox

LOGS = "/logs/verifier"
MAX_REWARD_BYTES = 2**16
OUTPUT = f"{LOGS}/test-stdout.txt"
#: Files that pytest or Python loads without being told to.
RUNNER_FILES = (
    "conftest.py",
    "pytest.ini",
    ".pytest.ini",
    "pytest.toml",
    ".pytest.toml",
    "sitecustomize.py",
    "usercustomize.py",
)
#: `python -m pytest` would run these in place of the test runner.
STAND_INS = ("pytest.py", "pytest/__init__.py", "unittest.py", "unittest/__init__.py")
#: The agent may have good reason to change these in the workspace. Outside it they can only be meant for the tests.
PROJECT_FILES = ("pyproject.toml", "setup.cfg", "tox.ini")


@dataclass(frozen=True)
class RunnerFiles:
    """The files that can steer a test runner, as they were before the agent ran. Strict grading restores them."""

    sandbox: Sandbox
    entries: dict[str, Entry]
    contents: dict[str, bytes]

    @classmethod
    async def save(cls, sandbox: Sandbox) -> Self:
        entries = await _find_runner_files(sandbox)
        files = [path for path, entry in entries.items() if entry.kind == "file"]
        return cls(sandbox, entries, {path: await sandbox.read_file_bytes(path, user=ROOT) for path in files})

    async def restore(self) -> list[str]:
        """Undo the agent's changes to these files, and return the paths that it had changed."""
        now = await _find_runner_files(self.sandbox)
        changed = sorted(path for path in {*now, *self.entries} if now.get(path) != self.entries.get(path))
        if changed:
            await as_root(self.sandbox, shlex.join(["rm", "-rf", "--", *changed]))
        for path in self.contents.keys() & changed:
            await self.sandbox.write_file_bytes(path, self.contents[path], user=ROOT)
        return changed


async def _find_runner_files(sandbox: Sandbox) -> dict[str, Entry]:
    files, workspace = sandbox.files.as_user(ROOT), PurePosixPath(sandbox.workspace)
    inside = await files.snapshot(exact=True)
    found = {
        str(workspace / path): entry
        for path, entry in inside.items()
        if posixpath.basename(path) in RUNNER_FILES
    }
    folders = (*(workspace.parents or [workspace]), PurePosixPath("/tests"))  # an image may have /tests
    outside = [folder / name for folder in folders for name in (*RUNNER_FILES, *PROJECT_FILES)]
    for path in (*outside, *(workspace / name for name in STAND_INS)):
        with suppress(FileNotFoundError):
            [(_, [found[str(path)], *_])] = await files.scan([str(path)], exact=True)
    return found


async def reset_test_folders(sandbox: Sandbox, *, only: Iterable[str] | None, owner: str | None) -> None:
    """Empty the folder where the reward goes, and remove /tests, or `only` these names in it.

    If `owner` is given, only that user can write a reward afterwards.
    """
    tests = ["/tests"] if only is None else [f"/tests/{name}" for name in only]
    access = f"chmod 755 /logs {LOGS} && chown {shlex.quote(owner)} {LOGS}" if owner else f"chmod 777 {LOGS}"
    # The folder may be a volume, which can be emptied and not removed.
    await as_root(
        sandbox, f"rm -rf {LOGS} 2>/dev/null; rm -rf {shlex.join(tests)} && mkdir -p {LOGS} && {access}"
    )
    # An agent that ran as root may have replaced `rm`, so check through the guest that the files are gone.
    for name in ("reward.json", "reward.txt"):
        if await _read(sandbox, name) is not None:
            raise TrialError(f"{name} was there before the tests ran. Grade with --strict.", final=True)


async def run_tests(
    sandbox: Sandbox, *, user: str, env: Mapping[str, str], timeout: float, folder: Path
) -> dict[str, float]:
    result = await sandbox.run_command(f"/tests/test.sh >{OUTPUT} 2>&1", user=user, env=env, timeout=timeout)
    as_json, as_text = await _read(sandbox, "reward.json"), await _read(sandbox, "reward.txt")
    await save_artifacts(sandbox, None, [Artifact(source=LOGS, destination="verifier")], folder)
    if result.timed_out:
        raise TrialError(f"The tests did not end in {timeout:g} s.")
    if as_json is None and as_text is None:
        tail = (await sandbox.run_command(f"tail -c 400 {OUTPUT}", user=user)).stdout
        raise TrialError(f"The tests wrote no reward to {LOGS}. {result.stderr}{tail}".strip())
    return _parse("reward.txt", as_text or "") if as_json is None else _parse("reward.json", as_json)


async def _read(sandbox: Sandbox, name: str) -> str | None:
    try:
        content = await sandbox.read_file_bytes(f"{LOGS}/{name}", max_bytes=MAX_REWARD_BYTES, user=ROOT)
    except FileNotFoundError:
        return None
    return content.decode("utf-8-sig", errors="replace")


def _parse(name: str, text: str) -> dict[str, float]:
    try:
        rewards = json.loads(text) if name.endswith(".json") else {"reward": float(text)}
        if rewards and all(math.isfinite(value) for value in rewards.values()):
            return {key: float(value) for key, value in rewards.items()}
    except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        pass
    expected = "an object of finite numbers" if name.endswith(".json") else "a finite number"
    raise TrialError(f"{name} should hold {expected}, and holds {text[:100]!r}.")
