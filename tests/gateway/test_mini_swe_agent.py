"""The real mini-swe-agent, from pip's index, on the starter suite in containers that have no network."""

import json
import re
import shutil

import anyio
import pytest

from roundpen import DockerCodeExecToolProvider, load_run
from roundpen.bench import CommandAgent, load_job, load_tasks
from tests.support.cli import roundpen
from tests.support.docker import base_image
from tests.support.model_server import ModelServer, call

pytestmark = [pytest.mark.interop, pytest.mark.docker, pytest.mark.timeout(1800)]

KEY = "sk-real-0123456789abcdef"
COMMAND = (
    "MSWEA_CONFIGURED=true MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True "
    '/opt/venv/bin/mini --yolo --exit-immediately --model "openai/$ROUNDPEN_MODEL" --task "$ROUNDPEN_TASK"'
)
INTERFACES = "echo interfaces: $(tail -n +3 /proc/net/dev | cut -d: -f1); env"


@pytest.fixture
def starter(tmp_path):
    """The starter suite on a base that has the agent, which saves installing it in each of the ten images."""
    base_image()
    agent = CommandAgent(COMMAND, packages=["mini-swe-agent==2.4.6"])
    image = anyio.run(
        anyio.run(agent.prepare_sandbox, DockerCodeExecToolProvider("roundpen-minimal")).prepare
    )
    for task in load_tasks("starter"):
        dockerfile = (
            shutil.copytree(task.folder, tmp_path / "starter" / task.folder.name) / "environment/Dockerfile"
        )
        dockerfile.write_text(re.sub(r"(?m)^FROM .*", f"FROM {image}", dockerfile.read_text()))
    return tmp_path / "starter"


def test_it_solves_the_starter_suite_and_gets_tokens_cost_a_report_and_a_trajectory(starter, tmp_path):
    tasks = load_tasks("starter")
    solutions = {task.prompt.strip(): (task.folder / "solution/solve.sh").read_text() for task in tasks}

    def answer(body):
        [solution] = [text for prompt, text in solutions.items() if prompt in body["messages"][1]["content"]]
        script = f"bash <<'END_OF_SOLUTION'\n{solution}\nEND_OF_SOLUTION"
        commands = [INTERFACES, script, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
        return call("bash", command=commands[sum(each["role"] == "tool" for each in body["messages"])])

    with ModelServer(default=answer) as server:
        flags = ["--command", COMMAND, "--command-name", "mini"]
        flags += ["--gateway", "-m", "gpt-4o", "--base-url", server.url, "--api-key-env", "UPSTREAM_KEY"]
        flags += ["--concurrency", "4", "--timeout", "600", "-o", "job"]
        done = roundpen("bench", starter, *flags, cwd=tmp_path, env={"UPSTREAM_KEY": KEY})
    assert done.returncode == 0, done.stdout + done.stderr
    assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    assert KEY not in json.dumps(server.requests)

    trials = load_job(tmp_path / "job").trials
    assert len(trials) == len(tasks)
    for number, trial in enumerate(trials):
        assert (trial.status, trial.ending, trial.warnings) == ("passed", "finished", ()), trial
        assert (trial.usage.total_tokens, trial.usage.cost) == (300, pytest.approx(0.0012))
        run = load_run(tmp_path / "job" / trial.path)
        assert "END_OF_SOLUTION" in run.write_report().read_text()
        steps = json.loads(run.export("atif", tmp_path / f"atif-{number}").read_text())["steps"]
        assert [step["source"] for step in steps] == ["system", "user", "agent", "agent", "agent"]
        assert "interfaces: lo\\n" in steps[2]["observation"]["results"][0]["content"]
