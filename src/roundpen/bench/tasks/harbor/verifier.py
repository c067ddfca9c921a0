"""Running a task's tests, and reading the reward that they write."""

import json
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from roundpen.bench.base import Grade, TrialError
from roundpen.bench.tasks.harbor.config import Artifact
from roundpen.bench.tasks.harbor.files import ROOT, as_root, save_artifacts
from roundpen.sandbox.sandbox import Sandbox

LOGS = "/logs/verifier"
MAX_REWARD_BYTES = 2**16
OUTPUT = f"{LOGS}/test-stdout.txt"


async def clear_the_way(sandbox: Sandbox, *, keep_tests: bool, owner: str | None) -> None:
    """Remove whatever the agent put where the tests and the reward go. With `owner` no one else can write one."""
    private = f"mkdir -p {LOGS} && chmod 755 /logs && chown {shlex.quote(owner or '')} {LOGS}"
    tests = "" if keep_tests else "/tests"
    await as_root(sandbox, f"rm -rf {LOGS} {tests} && " + (private if owner else f"mkdir -pm 777 {LOGS}"))
    for name in ("reward.json", "reward.txt"):  # root may have changed what `rm` does, but not the guest
        if await _read(sandbox, name) is not None:
            raise TrialError(f"{name} was there before the tests ran. Grade with --strict.", final=True)


async def run_tests(
    sandbox: Sandbox, *, user: str, env: Mapping[str, str], timeout: float, folder: Path, grading: str
) -> Grade:
    result = await sandbox.run_command(f"/tests/test.sh >{OUTPUT} 2>&1", user=user, env=env, timeout=timeout)
    as_json, as_text = await _read(sandbox, "reward.json"), await _read(sandbox, "reward.txt")
    await save_artifacts(sandbox, [Artifact(source=LOGS, destination="verifier")], folder)
    if result.timed_out:
        raise TrialError(f"The tests did not end in {timeout:g} s.")
    if as_json is None and as_text is None:
        last_words = (await sandbox.run_command(f"tail -c 400 {OUTPUT}", user=user)).stdout
        raise TrialError(f"The tests wrote no reward to {LOGS}. {result.stderr}{last_words}".strip())
    rewards = _parse("reward.txt", as_text or "") if as_json is None else _parse("reward.json", as_json)
    return Grade(rewards["reward"] if "reward" in rewards else fmean(rewards.values()), grading, rewards)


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
