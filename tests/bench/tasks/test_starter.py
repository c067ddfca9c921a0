import pytest

from roundpen import Agent
from roundpen.bench import load_tasks, run_job
from roundpen.testing import ScriptedClient, call
from tests.support.docker import base_image

pytestmark = [pytest.mark.docker, pytest.mark.timeout(600)]  # the first run builds the images


async def test_the_oracle_solves_every_task_and_doing_nothing_solves_none(tmp_path):
    base_image()
    job = await run_job("starter", ["oracle", "nop"], tmp_path, retries=0)
    assert [
        (trial.task, trial.error) for trial in job.trials if trial.reward != (trial.agent == "oracle")
    ] == []
    assert (len(job.trials), set(job.summary().grading), job.warnings) == (20, {"strict", "separate"}, [])


async def test_a_team_can_share_out_the_delegation_task(tmp_path):
    base_image()
    [task] = load_tasks("starter", only="category=delegation")
    solution = (task.folder / "solution/solve.sh").read_text()
    clerk = Agent(ScriptedClient([call("shell", command=solution), "Counted."]), "clerk")
    lead = Agent(
        ScriptedClient([call("clerk", task="Count."), "Done."]),
        "lead",
        tools=[*clerk.tools, clerk.to_tool(sandbox="shared")],
    )
    [trial] = (await run_job(task, lead, tmp_path)).trials
    assert (trial.status, trial.usage.calls) == ("passed", 4)
