"""The real mini-swe-agent, from pip's index, on the starter suite in containers that have no network."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from roundpen import load_run
from roundpen.bench import CommandAgent, load_tasks, run_job
from tests.support.docker import base_image, engine
from tests.support.model_server import ModelServer, call

pytestmark = [pytest.mark.interop, pytest.mark.docker, pytest.mark.timeout(1800)]

KEY = "sk-real-0123456789abcdef"
COMMAND = (
    "MSWEA_CONFIGURED=true MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True "
    "PYTHONPATH=/mnt/mini python3 /mnt/mini/bin/mini --yolo --exit-immediately "
    '--model "openai/$ROUNDPEN_MODEL" --task "$ROUNDPEN_TASK"'
)
INTERFACES = "echo interfaces: $(tail -n +3 /proc/net/dev | cut -d: -f1); env"


@pytest.fixture
def installed(tmp_path):
    """The agent's folder. It holds 900 MB, so it is mounted, and not installed in each of the ten images."""
    with engine() as client:
        version = client.containers.run(base_image(), "python3 -V", network_mode="none", remove=True).split()[
            1
        ]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--only-binary=:all:"]
    target = ["--python-version", version.decode(), "--target", tmp_path / "mini"]
    subprocess.run([*pip, *target, "mini-swe-agent==2.4.6"], check=True)
    # A mount is read-only, so the modules that it needs are compiled here. That fails under another Python.
    env = {
        "PYTHONPATH": str(tmp_path / "mini"),
        "HOME": str(tmp_path),
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }
    imports = "import minisweagent.run.mini, minisweagent.models.litellm_model, openai.resources"
    subprocess.run([sys.executable, "-S", "-c", imports], env=env, cwd=tmp_path, check=False)
    return tmp_path / "mini"


async def test_it_solves_the_starter_suite_and_gets_tokens_cost_a_report_and_a_trajectory(
    installed, tmp_path, monkeypatch
):
    class Mini(CommandAgent):
        async def prepare_sandbox(self, provider):
            return replace(provider, mounts=[installed])

    def answer(body):
        [solution] = [text for prompt, text in solutions.items() if prompt in body["messages"][1]["content"]]
        script = f"bash <<'END_OF_SOLUTION'\n{solution}\nEND_OF_SOLUTION"
        commands = [INTERFACES, script, "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"]
        return call("bash", command=commands[sum(each["role"] == "tool" for each in body["messages"])])

    monkeypatch.setenv("UPSTREAM_KEY", KEY)
    tasks = load_tasks("starter")
    solutions = {task.prompt.strip(): (task.folder / "solution/solve.sh").read_text() for task in tasks}
    with ModelServer(default=answer) as server:
        model = {"name": "gpt-4o", "base_url": server.url, "api_key_env": "UPSTREAM_KEY"}
        agent = Mini(COMMAND, name="mini", model=model)
        job = await run_job(tasks, agent, tmp_path / "job", timeout=600, concurrency=5)
    assert len(job.trials) == len(tasks)
    for number, trial in enumerate(job.trials):
        assert (trial.status, trial.ending, trial.warnings) == ("passed", "finished", ()), trial
        assert (trial.usage.total_tokens, trial.usage.cost) == (300, pytest.approx(0.0012))
        run = load_run(job.path / trial.path)
        assert "END_OF_SOLUTION" in run.write_report().read_text()
        steps = json.loads(run.export("atif", tmp_path / f"{number}.atif.json").read_text())["steps"]
        assert [step["source"] for step in steps] == ["system", "user", "agent", "agent", "agent"]
        assert "interfaces: lo\\n" in steps[2]["observation"]["results"][0]["content"]
    assert {headers["Authorization"] for headers in server.headers} == {f"Bearer {KEY}"}
    assert KEY not in json.dumps(server.requests)
