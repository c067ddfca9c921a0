import asyncio
import os
import sys

import anyio
import pytest
from pydantic import BaseModel

from roundpen import (
    Agent,
    LocalCodeExecToolProvider,
    ModelError,
    SandboxLostError,
    SetupError,
    Tool,
    ToolContext,
    tool,
)
from roundpen.sandbox.files.transfer import copy
from roundpen.testing import ScriptedClient, call
from tests.support.agents import file_appears, tree_of
from tests.support.pythons import other_python

SANDBOX = LocalCodeExecToolProvider()


def shell(command, **more):
    return call("shell", command=command, **more)


def python(code):
    return call("python", code=code)


def agent(name, script, *children, tools=(SANDBOX,), **settings):
    return Agent(ScriptedClient(script), name, tools=[*tools, *children], **settings)


def results(result):
    return [message.content for message in result.history[-1] if message.role == "tool"]


def prompt(child):
    return child.client.requests[0].messages[0].content


def test_one_siblings_output_is_the_next_ones_input_byte_for_byte(tmp_path):
    (tmp_path / "in.bin").write_bytes(data := os.urandom(3_000_000))
    first = agent("first", [shell("mkdir d; cat in.bin in.bin >d/twice.png"), "Doubled."])
    second = agent("second", [shell("ls >seen; cp d/twice.png again.png"), "Copied."])
    script = [
        call("first", task="Go.", input_files="*.bin"),
        call("second", task="Go.", input_files=["first-1/d"]),
    ]
    lead = agent("lead", [*script, "ok"], first.to_tool(), second.to_tool())
    result = lead.run_sync("Go.", input_files=tmp_path / "in.bin", output_dir=tmp_path / "out")
    expected = {
        "first-1/d/twice.png": data * 2,
        "second-1/again.png": data * 2,
        "second-1/seen": b"d\nseen\n",
    }
    assert tree_of(tmp_path / "out") == expected
    assert results(result)[0].splitlines() == [
        "first-1 ended with status: finished",
        "Answer: Doubled.",
        "Its files, now in your workspace:",
        "- first-1/d/twice.png",
    ]
    _, history, metadata = result.metadata["first"][0]
    assert (history[0][1].content, metadata["shell"][0]["exit_code"]) == ("Go.", 0)


@pytest.mark.parametrize("mode", ["own", "shared", "fork"])
def test_a_missing_input_is_the_parents_error_and_costs_no_call(tmp_path, mode):
    child = agent("child", ["ok"])
    lead = agent(
        "lead", [call("child", task="Go.", input_files=["no.csv"]), "ok"], child.to_tool(sandbox=mode)
    )
    assert results(lead.run_sync("Go.", output_dir=tmp_path)) == [
        "child was not started. No file matches the input 'no.csv'."
    ]
    assert child.client.requests == []


def test_siblings_overwrite_neither_each_other_nor_the_parent(tmp_path):
    child = agent("child", [lambda request: shell(f"printf {request.messages[1].content} >result.csv"), "ok"])
    script = [
        shell("mkdir child-2; printf mine >child-2/result.csv"),
        [call("child", task=each) for each in "ab"],
        "ok",
    ]
    agent("lead", script, child.to_tool()).run_sync("Go.", output_dir=tmp_path)
    assert tree_of(tmp_path) == {
        "child-1/result.csv": b"a",
        "child-2/result.csv": b"mine",
        "child-2.2/result.csv": b"b",
    }


def test_a_typed_result_and_another_system_prompt():
    class Total(BaseModel):
        total: int

    finish = Tool("give", "", Total, lambda: None)
    child = agent("child", [call("give", total=3)], tools=[], finish_tool=finish, system_prompt="Old.")
    lead = agent("lead", [call("child", task="Go."), "ok"], child.to_tool(system_prompt="New."), tools=[])
    result = lead.run_sync("Go.")
    assert 'Answer: {"total":3}' in results(result)[0]
    assert result.metadata["child"][0].finish_params == Total(total=3)
    assert prompt(child).endswith("\n\nNew.")


@pytest.mark.parametrize(("second", "status"), [(ModelError("down"), "error"), (shell("true"), "max_turns")])
def test_a_child_that_fails_still_returns_its_files_history_and_usage(tmp_path, second, status):
    child = agent("child", [shell("touch half.csv"), second], max_turns=2)
    result = agent("lead", [call("child", task="Go."), "ok"], child.to_tool()).run_sync(
        "Go.", output_dir=tmp_path
    )
    (failed,) = result.metadata["child"]
    assert (result.status, failed.status, result.files) == (
        "finished",
        status,
        [tmp_path / "child-1/half.csv"],
    )
    assert f"status: {status}" in results(result)[0]
    assert result.usage.calls == 2 + failed.usage.calls > 2


def test_shared_children_have_the_parents_files_but_their_own_shells_and_kernels(tmp_path):
    def work(request):
        name = request.messages[1].content
        return [
            shell(f"mkdir {name}; cd {name}; export WHO={name}"),
            # One child's command has to outlive the timeout of the other's.
            shell("until [ -s ../b/seen ]; do sleep .02; done")
            if name == "a"
            else shell("sleep 600", timeout=0.5),
        ]

    report = [shell("cat ../note >seen; echo $WHO >>seen"), python("x"), python("import os; os._exit(3)")]
    child = agent("child", [work, report, "ok"], tools=[])
    setup = [shell("echo hi >note; cd /tmp; export WHO=lead"), python("x = 1")]
    script = [
        setup,
        [call("child", task=each) for each in "ab"],
        [shell("echo $WHO $PWD"), python("x")],
        "ok",
    ]
    result = agent("lead", script, child.to_tool(sandbox="shared")).run_sync("Go.", output_dir=tmp_path)
    assert tree_of(tmp_path) == {"note": b"hi\n", "a/seen": b"hi\na\n", "b/seen": b"hi\nb\n"}
    assert results(result)[-2:] == ["lead /tmp", "1"]
    a, b = map(results, result.metadata["child"])
    assert ("Timed out" in a[1], "Timed out" in b[1], "NameError" in a[3]) == (False, True, True)


PARENT_STATE = """
import os, socket, xml.dom.minidom
from dataclasses import dataclass
@dataclass
class Horse:
    name: str
    def greet(self): return greeting + self.name
def total(): return sum(rows) * factor
greeting, factor, rows = "Hi ", 2, [1, 2]
both, horse, stream = {"rows": rows}, Horse("Ed"), (n for n in rows)
open("table.csv", "w").write("parent"); os.symlink("table.csv", "latest"); os.mkdir("empty")
"""
CHILD_WORK = """
rows.append(7); factor = 10
open("table.csv", "w").write("child")
(total(), both["rows"] is rows, isinstance(horse, Horse), horse.greet(), xml.dom.minidom.__name__,
 os.readlink("latest"), os.listdir("empty"))
"""


def test_a_fork_has_the_parents_variables_and_files_and_gives_back_only_its_outputs(tmp_path):
    child = agent("child", [python(CHILD_WORK), "ok"])
    script = [
        python(PARENT_STATE),
        call("child", task="Go."),
        python("total(), open('table.csv').read()"),
        "ok",
    ]
    result = agent("lead", script, child.to_tool(sandbox="fork")).run_sync("Go.", output_dir=tmp_path)
    assert results(result.metadata["child"][0]) == [
        "(100, True, True, 'Hi Ed', 'xml.dom.minidom', 'table.csv', [])"
    ]
    assert results(result)[-1] == "(6, 'parent')"
    assert tree_of(tmp_path)["child-1/table.csv"] == b"child"
    assert "These variables did not survive: stream (cannot pickle 'generator' object)" in prompt(child)
    assert "horse" in prompt(child)


def test_a_fork_imports_a_module_in_the_environment_in_which_its_parent_did(tmp_path):
    child = agent("child", [python("zoneinfo.TZPATH"), "ok"])
    prepare = python("import os; os.environ['PYTHONTZPATH'] = '/mine'; import zoneinfo")
    lead = agent("lead", [prepare, call("child", task="Go."), "ok"], child.to_tool(sandbox="fork"))
    assert results(lead.run_sync("Go.", output_dir=tmp_path).metadata["child"][0]) == ["('/mine',)"]


def test_a_fork_preloads_a_module_of_the_workspace_only_once_that_is_copied(tmp_path, monkeypatch):
    async def slow_copy(*arguments):
        await anyio.sleep(0.3)
        return await copy(*arguments)

    monkeypatch.setattr("roundpen.session.subagents.io.copy", slow_copy)
    (module := tmp_path / "mine.py").write_text("")
    sandbox = LocalCodeExecToolProvider(preload=["mine"])
    child = agent("child", [python("import sys; 'mine' in sys.modules"), "ok"], tools=[sandbox])
    script = [python("import csv"), call("child", task="Go."), "ok"]
    lead = agent("lead", script, tools=[sandbox, child.to_tool(sandbox="fork")])
    result = lead.run_sync("Go.", input_files=module, output_dir=tmp_path / "out")
    assert results(result.metadata["child"][0]) == ["True"]


def test_a_fork_is_told_of_variables_that_are_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr("roundpen.session.subagents.io.MAX_FORK_BYTES", 1000)
    child = agent("child", [python("small"), "ok"])
    script = [python("big = bytes(5000); small = 4"), call("child", task="Go."), "ok"]
    result = agent("lead", script, child.to_tool(sandbox="fork")).run_sync("Go.", output_dir=tmp_path)
    assert "These variables did not survive: big (it is over the size limit)" in prompt(child)
    assert results(result.metadata["child"][0]) == ["4"]


def test_a_fork_on_another_python_gets_the_files_and_is_told_why_not_the_variables(tmp_path):
    child = agent("child", [shell("cat f"), "ok"], tools=[LocalCodeExecToolProvider(python=other_python())])
    script = [python("x = open('f', 'w').write('here')"), call("child", task="Go."), "ok"]
    result = agent("lead", script, child.to_tool(sandbox="fork")).run_sync("Go.", output_dir=tmp_path)
    assert f"x (it is from Python 3.{sys.version_info.minor}, and this is" in prompt(child)
    assert results(result.metadata["child"][0]) == ["here"]


@pytest.mark.parametrize("mode", ["own", "shared", "fork"])
def test_a_child_with_a_sandbox_under_a_parent_with_none_is_refused(mode):
    lead = agent("lead", [], agent("child", []).to_tool(sandbox=mode), tools=[])
    with pytest.raises(SetupError, match="its parent 'lead' has none"):
        lead.session()


def test_depth_is_limited_and_one_place_for_children_cannot_deadlock():
    alive, most = [], []

    @tool(parallel=True)
    async def work():
        alive.append(1)
        most.append(len(alive))
        await anyio.sleep(0.01)
        alive.pop()

    node = agent("n", [call("work"), "ok"], work, tools=[])
    for _ in range(3):
        node = agent("n", [[call("n", task="Go.")] * 2, "ok"], node.to_tool(), tools=[])
    with pytest.raises(SetupError, match="max_depth"):
        node.session(max_depth=2)
    assert len(node.run_sync("Go.", max_children=1).usage_by_agent) == 1 + 2 + 4 + 8
    assert most == [1] * 8
    node.run_sync("Go.")
    assert max(most) > 1


async def test_cancelling_the_root_ends_the_whole_tree_and_keeps_its_files(tmp_path):
    sandboxes, entered = [], anyio.Event()

    @tool
    async def enter(context: ToolContext):
        sandboxes.append(context.sandbox)
        entered.set()

    leaf = agent("leaf", [[call("enter"), shell("touch half; sleep 61")]], enter)
    middle = agent("middle", [call("leaf", task="Go.")], leaf.to_tool())
    async with agent("lead", [call("middle", task="Go.")], middle.to_tool()).session(
        output_dir=tmp_path
    ) as session:
        running = asyncio.create_task(session.run("Go."))
        await entered.wait()
        await file_appears(sandboxes[0], "half")
        session.cancel()
        result = await running
        with pytest.raises(SandboxLostError, match="closed"):
            await sandboxes[0].run_command("true")
    assert (result.status, result.files, result.usage.calls) == (
        "cancelled",
        [tmp_path / "middle-1/leaf-1/half"],
        3,
    )
    assert result.metadata["middle"][0].metadata["leaf"][0].status == "cancelled"


def test_the_whole_workspace_arrives_as_the_workspace(tmp_path):
    child = agent("child", [shell("find . -type f"), "ok"])
    script = [shell("mkdir d; touch d/f"), call("child", task="Go.", input_files=["."]), "ok"]
    result = agent("lead", script, child.to_tool()).run_sync("Go.", output_dir=tmp_path)
    assert results(result.metadata["child"][0]) == ["./d/f"]
