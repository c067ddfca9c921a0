import hashlib
import os

import pytest

from roundpen import Agent, DockerCodeExecToolProvider, LocalCodeExecToolProvider
from roundpen.testing import ScriptedClient, call
from tests.support.docker import base_image, non_root_image
from tests.support.e2b_stand_in import Account

pytestmark = pytest.mark.docker


def test_binary_files_pass_down_and_up_a_tree_of_three_backends(tmp_path):
    (tmp_path / "down.bin").write_bytes(down := os.urandom(3_000_000))
    make = "head -c 2500000 /dev/urandom >up.bin; sha256sum down.bin up.bin >sums"
    leaf = Agent(ScriptedClient([call("shell", command=make), "ok"]), "leaf", tools=[Account().provider()])

    def passing_on(name, sandbox, child):
        script = [call(child.name, task="Go.", input_files=["down.bin"]), "ok"]
        return Agent(ScriptedClient(script), name, tools=[sandbox, child.to_tool()])

    middle = passing_on("middle", DockerCodeExecToolProvider(non_root_image()), leaf)
    lead = passing_on("lead", LocalCodeExecToolProvider(), middle)
    lead.run_sync("Go.", input_files=tmp_path / "down.bin", output_dir=tmp_path / "out")

    folder = tmp_path / "out/middle-1/leaf-1"
    sums = (folder / "sums").read_text().split()[::2]
    assert sums == [hashlib.sha256(data).hexdigest() for data in (down, (folder / "up.bin").read_bytes())]


def test_a_child_whose_sandbox_does_not_start_is_the_parents_error(tmp_path):
    broken = DockerCodeExecToolProvider(non_root_image(), user="nobody-of-this-name")
    child = Agent(ScriptedClient(["ok"]), "child", tools=[broken])
    script = [call("child", task="Go."), lambda request: request.messages[-1].content]
    lead = Agent(ScriptedClient(script), "lead", tools=[LocalCodeExecToolProvider(), child.to_tool()])
    assert lead.run_sync("Go.", output_dir=tmp_path).answer.startswith("child was not started.")


def test_a_workspace_that_is_the_whole_system_is_not_forked(tmp_path):
    child = Agent(ScriptedClient(["ok"]), "child")
    script = [call("child", task="Go."), lambda request: request.messages[-1].content]
    tools = [DockerCodeExecToolProvider(base_image(), workdir="/"), child.to_tool(sandbox="fork")]
    answer = Agent(ScriptedClient(script), "lead", tools=tools).run_sync("Go.", output_dir=tmp_path).answer
    assert answer.startswith("child was not started. A fork copies the workspace")
