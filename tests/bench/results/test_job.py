"""`version_1` is a job as the first release wrote it. It is never regenerated: it must always open."""

import json
import shutil
from pathlib import Path

import pytest

from roundpen import Agent, SetupError
from roundpen.bench import Question, compare, load_job, run_job
from roundpen.testing import ScriptedClient
from tests.bench.talkers import SUMS, talker

STORED = Path(__file__).parent / "version_1"
QUESTION = Question("times", "What is 6 times 7?", "42", scorer="numeric")


def test_the_stored_job_opens_compares_and_reports(tmp_path):
    job = load_job(shutil.copytree(STORED, tmp_path / "job"))
    assert [(each.agent, each.status, each.answer) for each in job.trials] == [
        ("guesser", "failed", "It is 41."),
        ("oracle", "passed", "42"),
    ]
    assert compare(job, job).better == {"times": (0, 1)}
    assert "trials/guesser/times/1/report.html" in job.write_report().read_text()


async def test_the_stored_job_goes_on_and_keeps_its_trials(tmp_path):
    guesser = Agent(ScriptedClient(["It is 42."]), "guesser", tools=[])
    job = await run_job(QUESTION, [guesser, "oracle"], shutil.copytree(STORED, tmp_path / "job"), epochs=2)
    assert job.trials[:2] == load_job(STORED).trials
    assert [each.status for each in job.trials[2:]] == ["passed", "passed"]


@pytest.mark.parametrize("damage", [{"agents": {}}, {"tasks": {}}, {"epochs": -1}])
async def test_a_plan_with_no_trials_is_called_damaged(tmp_path, damage):
    job = await run_job(SUMS[0], talker("yes"), tmp_path)
    (tmp_path / "job.json").write_text(json.dumps(job.plan.model_dump() | damage))
    with pytest.raises(SetupError, match="is damaged"):
        load_job(tmp_path)
