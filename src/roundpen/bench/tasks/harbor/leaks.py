"""Signs that a task shows the agent its answer."""

import filecmp
from collections.abc import Iterator
from pathlib import Path

from roundpen.sandbox.sandbox import Sandbox

COMMITS_PAST_HEAD = "git -c safe.directory='*' rev-list --count --all --reflog --not HEAD"


def leaks_in_folder(folder: Path) -> Iterator[str]:
    shown = list((folder / "environment").rglob("*"))
    secrets = ("solution/solve.sh", "tests/test.sh", "tests/test_*.py")
    hidden = [path for above in ("", "steps/*/") for each in secrets for path in folder.glob(above + each)]
    for path in shown:
        name = path.relative_to(folder)
        if path.name == ".git":
            yield f"{name} gives the agent a history, which may hold the answer."
        for secret in hidden:
            if path.is_file() and secret.is_file() and filecmp.cmp(path, secret, shallow=False):
                yield f"{name} is a copy of {secret.relative_to(folder)}, which the agent should not see."


async def leaked_history(sandbox: Sandbox) -> str | None:
    count = (await sandbox.run_command(COMMITS_PAST_HEAD, cwd=".")).stdout.strip()
    if count in ("", "0"):
        return None
    return f"The workspace's git history has commits past HEAD ({count}), which may hold the answer."
