"""SIGKILL at seeded moments of a run with a sub-agent. Each resume has to end as the unbroken run does."""

import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from roundpen.runs.bundle import RunBundle
from tests.support.agents import tree_of
from tests.support.runs import TASK, events_of, team

MOMENTS = 20
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder, events = tmp_path_factory.mktemp("unbroken"), []
    (folder / "numbers.txt").write_text("1\n2\n3\n")
    result = team()[0].run_sync(
        TASK, input_files=folder / "numbers.txt", runs_dir=folder / "runs", on_event=events.append
    )
    outputs = tree_of(result.run_dir / "artifacts")
    assert (outputs["total.txt"], outputs["sub/word.txt"]) == (b"6 4", b"kept\nkept\n")
    return result, outputs, len(events)


def conversation(result):
    return [(each.role, each.content) for each in result.history[-1] if "was interrupted" not in each.content]


@pytest.mark.parametrize("seed", range(MOMENTS))
def test_a_killed_run_resumes_to_the_same_outputs(seed, unbroken, tmp_path):
    expected, outputs, event_count = unbroken
    chance = random.Random(seed)
    # One moment in each twentieth of the run: at an event, or in the work that follows it.
    event = 1 + int((seed + chance.random()) * event_count / MOMENTS)
    delay = chance.choice([0, chance.uniform(0, 0.02)])
    (tmp_path / "numbers.txt").write_text("1\n2\n3\n")
    command = [sys.executable, "-m", "tests.support.runs", tmp_path, str(event), str(delay)]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL

    [run_dir] = (tmp_path / "runs").iterdir()
    killed = RunBundle.open(run_dir).manifest
    assert killed.status == "interrupted"
    had_finished = any(each.agent == "lead/helper-1" for each in events_of(run_dir, "run_finished"))
    lead, helper = team()
    result = lead.run_sync(TASK, resume=run_dir, output_dir=tmp_path / "out")

    assert (result.status, result.answer) == ("finished", "6")
    assert tree_of(tmp_path / "out") == tree_of(run_dir / "artifacts") == outputs
    assert conversation(result) == conversation(expected)
    assert (
        killed.usage.calls + len(lead.client.requests) + len(helper.client.requests) == expected.usage.calls
    )
    assert result.usage_by_agent == RunBundle.open(run_dir).manifest.usage_by_agent == expected.usage_by_agent
    if had_finished:
        assert "lead/helper-1" not in {each.agent for each in events_of(run_dir, "call_redone")}
