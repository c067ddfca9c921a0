"""Inspect's own checks of a sandbox, and a whole evaluation, through the plug-in."""

import json
import subprocess
import sys

import pytest

from roundpen import SetupError
from tests.support.docker import base_image

pytestmark = pytest.mark.interop
try:
    from inspect_ai.util._sandbox.self_check import *  # noqa: F403

    from roundpen.inspect_plugin.environment import RoundpenEnvironment
except ImportError:
    pytestmark = [pytest.mark.interop, pytest.mark.skip("Inspect is not installed")]

EVALUATION = """
import json

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash


def reply(messages, *_):
    if messages[-1].role == "tool":
        output = ModelOutput.from_content("mockllm", messages[-1].text)
    else:
        output = ModelOutput.for_tool_call("mockllm", "bash", {"command": "cat n.txt mark; pwd"})
    output.usage = ModelUsage()  # or else the mock would download a tokenizer
    return output


samples = [Sample("Go.", target=f"<{n}>", files={"n.txt": f"<{n}>"}, setup="echo set up >mark") for n in range(3)]
task = Task(samples, solver=[use_tools(bash()), generate()], scorer=includes(), sandbox="roundpen")
[log] = eval(task, model=get_model("mockllm/model", custom_outputs=reply), display="none")
assert log.status == "success", log.error
print(json.dumps([log.results.scores[0].metrics["accuracy"].value, log.samples[0].output.completion]))
"""


@pytest.fixture(params=["local", pytest.param("docker", marks=pytest.mark.docker)])
async def sandbox_env(request, tmp_path):
    check, config = request.node.originalname, request.param
    if config == "local" and check.endswith("as_user"):
        pytest.skip("The local sandbox has one user.")
    if config == "docker":  # some checks need root, and others need a user who is held to permissions
        user = "root" if check.endswith("as_user") else "nobody"
        (tmp_path / "profile.toml").write_text(
            f'image = "{base_image()}"\nuser = "{user}"\nroot_guest = true'
        )
        config = str(tmp_path / "profile.toml")
    environments = await RoundpenEnvironment.sample_init("task", config, {})
    yield environments["default"]
    await RoundpenEnvironment.sample_cleanup("task", config, environments, False)


def test_an_evaluation_finds_the_sandbox_by_name_and_scores_its_samples(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", EVALUATION], cwd=tmp_path, text=True)
    accuracy, answer = json.loads(printed)
    assert accuracy == 1
    assert answer.endswith("<0>set up\n/workspace\n")


async def test_a_compose_file_is_refused():
    with pytest.raises(SetupError, match="does not read a compose file"):
        await RoundpenEnvironment.task_init("task", "compose.yaml")
