import json
import os
import shutil

import pytest

from roundpen import (
    Agent,
    Budget,
    DockerCodeExecToolProvider,
    LocalCodeExecToolProvider,
    ModelError,
    SetupError,
    tool,
)
from roundpen.recording import checkpointer
from roundpen.runs.bundle import RunBundle
from roundpen.testing import call
from tests.support import model_server
from tests.support.agents import tree_of
from tests.support.docker import base_image
from tests.support.model_server import Fail, ModelServer, Say
from tests.support.pythons import other_python
from tests.support.runs import (
    TASK,
    agent_of,
    cut_journal,
    events_of,
    lines_of,
    python,
    results_of,
    shell,
    team,
)

DOWN = ModelError("The server is down.")


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "numbers.txt").write_text("1\n2\n3\n")


def broken_off(*script, settings=None, **options):
    """The folder of a run whose model failed after these turns."""
    result = agent_of(*script, DOWN, **(settings or {})).run_sync(TASK, runs_dir="runs", **options)
    assert result.status == "error"
    return result.run_dir


def resume(run_dir, done, *script, settings=None, **options):
    agent = agent_of(*[DOWN] * done, *script, "Done.", **(settings or {}))
    result = agent.run_sync(resume=run_dir, **options)
    assert result.status == "finished", result.error
    return result


def briefing(result):
    [text] = [each.content for each in result.history[-1] if "was interrupted" in each.content]
    return text


def test_variables_files_and_the_shell_come_back_without_running_anything_again():
    run_dir = broken_off(
        python("import os, random; secret = random.random(); os.mkdir('here'); os.chdir('here'); secret"),
        shell(
            "printf '#!/bin/sh\\necho hi' > go; chmod +x go; ln -s go link; rm numbers.txt; mkdir -p a/empty"
        ),
        shell("cd a; export WORD='two words'; printf x > \"$(printf 'caf\\351')\""),
        input_files="numbers.txt",
    )
    result = resume(
        run_dir,
        3,
        python("secret"),
        python("os.getcwd()"),
        shell("pwd; echo $WORD; ../link; ls ..; cat caf*; ls -d e*"),
    )
    before, _, _, after, folder, seen = results_of(result)
    assert (after, folder) == (before, "'/workspace/here'")
    assert seen.split("\n") == ["/workspace/a", "two words", "hi", "a", "go", "here", "link", "xempty"]
    assert events_of(run_dir, "call_redone") == []
    assert result.usage.calls == 7


def test_a_copy_that_outlasts_a_step_of_the_file_clock_is_kept(monkeypatch):
    monkeypatch.setattr(checkpointer, "CLOCK_STEP", 0)
    result = resume(broken_off(shell("echo kept > a.txt")), 1, shell("cat a.txt"))
    assert results_of(result)[1:] == ["kept"]


def test_the_model_is_told_what_did_not_survive(monkeypatch):
    monkeypatch.setattr(checkpointer, "MAX_FILE_BYTES", 1000)
    monkeypatch.setattr(checkpointer, "MAX_VARIABLE_BYTES", 1000)
    code = "lazy = (n for n in [1]); big = 'x' * 5000; small = 1; open('big.txt', 'w').write(big); open('ok.txt', 'w')"
    result = resume(broken_off(python(code)), 1, python("print(small)"), shell("ls"))
    assert all(name in briefing(result) for name in ("lazy (", "big (it is over", "big.txt (past"))
    assert results_of(result)[1:] == ["1", "ok.txt"]


def test_another_python_gets_the_files_and_is_told_that_the_variables_are_gone():
    run_dir = broken_off(python("x = 1; open('a.txt', 'w').write('kept')"))
    settings = {"sandbox": LocalCodeExecToolProvider(python=other_python())}
    result = resume(run_dir, 1, shell("cat a.txt"), python("'x' in dir()"), settings=settings)
    assert results_of(result)[1:] == ["kept", "False"]
    assert "x (it is from Python" in briefing(result)


@pytest.mark.docker
def test_a_run_goes_on_in_another_backend():
    run_dir = broken_off(shell("echo kept > a.txt; rm numbers.txt"), input_files="numbers.txt")
    result = resume(
        run_dir, 1, shell("cat *"), settings={"sandbox": DockerCodeExecToolProvider(base_image())}
    )
    assert results_of(result)[-1] == "kept"
    assert RunBundle.open(run_dir).manifest.sandbox["image_id"].startswith("sha256:")


@pytest.mark.docker
def test_a_workspace_that_is_the_whole_system_is_never_listed_and_still_resumes():
    settings = {"sandbox": DockerCodeExecToolProvider(base_image(), workdir="/", user="root")}
    run_dir = broken_off(shell("echo kept > /tmp/a.txt"), settings=settings)
    assert (RunBundle.open(run_dir).manifest.outputs, (run_dir / "checkpoints").exists()) == ((), False)
    assert results_of(resume(run_dir, 1, shell("cat /tmp/a.txt"), settings=settings))[-1] == "kept"


@pytest.mark.parametrize("why", ["turned off", "out of time", "damaged"])
def test_without_a_checkpoint_the_calls_are_run_again_and_a_new_result_is_told(why, monkeypatch):
    if why == "out of time":
        monkeypatch.setattr(checkpointer.OverheadLimit, "has_room", False)
    script = (
        python("import os; n = 1; os.urandom(8).hex()"),
        python("n += 1; open('n.txt', 'a').write(str(n))"),
    )
    run_dir = broken_off(*script, checkpoints=why != "turned off")
    assert (run_dir / "checkpoints").exists() == (why == "damaged")
    for stored in run_dir.glob("checkpoints/*/objects/*"):
        stored.write_text("rotten")
    result = resume(run_dir, 2, python("n, open('n.txt').read()"))
    assert results_of(result)[-1] == "(2, '2')"
    assert "in turn 1 was run again" in briefing(result)
    assert "turn 2" not in briefing(result)
    assert [line["type"] for line in lines_of(run_dir / "audit.jsonl")].count("call_redone") == 2


def test_variables_of_an_older_checkpoint_are_brought_up_to_the_files(tmp_path):
    step = python("n = globals().get('n', 0) + 1; open('n.txt', 'w').write(str(n))")
    run_dir = broken_off(step)
    shutil.copytree(run_dir / "checkpoints", tmp_path / "old")
    agent_of(DOWN, step, step, DOWN).run_sync(resume=run_dir)
    shutil.rmtree(run_dir / "checkpoints")
    shutil.copytree(tmp_path / "old", run_dir / "checkpoints")
    assert results_of(resume(run_dir, 3, python("n, open('n.txt').read()")))[-1] == "(3, '3')"
    assert len(events_of(run_dir, "call_redone")) == 2


def test_checkpoints_hold_only_the_changes_and_each_content_once():
    run_dir = broken_off(shell("echo old > a"), shell("echo new > a; cp a b"), input_files="numbers.txt")
    assert sorted(tree_of(run_dir / "checkpoints/lead/objects").values()) == [b"new\n", b"old\n"]


def test_a_finished_call_of_the_programs_own_tool_is_not_made_again():
    sent = []

    @tool
    def send(to: str):
        """Send an email."""
        sent.append(to)

    script = [call("send", to="a"), call("send", to="b")], "Done."
    run_dir = agent_of(*script, tools=[send]).run_sync(TASK, runs_dir="runs", checkpoints=False).run_dir
    cut_journal(run_dir, "tool_started", 2)
    sent.clear()
    assert agent_of(*script, tools=[send]).run_sync(resume=run_dir).answer == "Done."
    assert sent == ["b"]
    assert [line["outcome"] for line in lines_of(run_dir / "audit.jsonl")][-2:] == ["interrupted", "ok"]


@pytest.mark.parametrize("mode", ["own", "shared", "fork"])
def test_parallel_sub_agents_keep_their_names_and_their_work(mode, tmp_path):
    def lead():
        write = lambda request: shell(f"echo x >> {request.messages[1].content}")  # noqa: E731
        child = agent_of(write, write, "Written.", name="child").to_tool(sandbox=mode)
        tasks = [call("child", task=name) for name in "ab"]
        return agent_of(tasks, call("child", task="c"), "Done.", tools=[child])

    whole = lead().run_sync(TASK, runs_dir="runs", output_dir="whole", checkpoints=False)
    cut_journal(whole.run_dir, "turn_finished", 1, agent="lead/child-2")
    result = lead().run_sync(resume=whole.run_dir, output_dir="resumed")
    assert tree_of(tmp_path / "resumed") == tree_of(tmp_path / "whole")
    assert len(result.files) == 3
    assert result.usage_by_agent == whole.usage_by_agent


async def test_a_run_that_was_cancelled_in_a_sub_agent_goes_on_there(tmp_path):
    whole = team()[0].run_sync(TASK, input_files="numbers.txt", output_dir="whole")

    def cancel(event):
        if (event.type, event.agent, getattr(event, "turn", 0)) == ("turn_started", "lead/helper-1", 3):
            session.cancel()

    async with team()[0].session(input_files="numbers.txt", runs_dir="runs", on_event=cancel) as session:
        assert (await session.run(TASK)).status == "cancelled"
    async with team()[0].session(resume=session.run_dir) as resumed:
        result = await resumed.run()
    assert tree_of(resumed.run_dir / "artifacts") == tree_of(tmp_path / "whole")
    assert (resumed.run_id, result.usage) == (session.run_id, whole.usage)


def test_a_finished_run_gives_its_result_again_for_free_or_takes_a_further_task():
    script = python("x = 41"), "First.", python("x + 1"), "Second."
    run_dir = agent_of(*script).run_sync(TASK, runs_dir="runs").run_dir
    agent = agent_of(*script)
    assert (agent.run_sync(resume=run_dir).answer, agent.client.requests) == ("First.", [])
    result = agent.run_sync("And then?", resume=run_dir)
    assert (result.answer, results_of(result)[-1], result.usage.calls) == ("Second.", "42", 2)
    assert RunBundle.open(run_dir).manifest.usage.calls == 4


def test_turns_and_budgets_count_on_and_can_be_raised():
    script = *[shell("true")] * 4, "Done."
    run_dir = agent_of(*script, max_turns=2).run_sync(TASK, runs_dir="runs").run_dir
    assert agent_of(*script, max_turns=2).run_sync(resume=run_dir).usage.calls == 2
    result = agent_of(*script, budget=Budget(tool_calls=3)).run_sync(resume=run_dir)
    assert (result.status, result.usage.calls) == ("budget_exceeded", 4)
    assert agent_of(*script).run_sync(resume=run_dir).answer == "Done."


def test_opaque_reasoning_goes_back_unchanged_after_a_summary_and_a_resume():
    def signed(text, length):
        tool_call = model_server.call("echo", text="word " * length)
        tool_call.extra = {"extra_content": {"google": {"thought_signature": text}}}
        return Say(
            calls=[tool_call], extra={"reasoning_details": [{"type": "reasoning.encrypted", "data": text}]}
        )

    echo = tool(lambda text: text, name="echo", description="Echo.")
    script = [
        signed("Zmlyc3Q=", 300),
        signed("c2Vjb25k/+==", 1),
        Fail.overflow(2000, 2500),
        "Summary.",
        Fail(400),
        "Done.",
    ]
    with ModelServer(script) as server:
        agent = Agent(server.client(), "lead", tools=[echo])
        first = agent.run_sync(TASK, runs_dir="runs")
        result = agent.run_sync(resume=first.run_dir)
    *_, before, after = (request["messages"] for request in server.requests)
    assert (first.status, result.answer, server.rejected) == ("error", "Done.", [])
    assert after == before
    assert json.dumps(after).count("c2Vjb25k/+==") == 2
    assert result.history[:-1] == first.history[:-1] != []


@pytest.mark.parametrize(("tokens", "status", "calls"), [(None, "finished", 6), (350, "budget_exceeded", 4)])
async def test_usage_and_one_budget_cover_a_failed_child_a_summary_and_a_resume(tokens, status, calls):
    echo = model_server.call("echo", text="word " * 100)
    script = [
        model_server.call("child", task="Try."),
        echo,
        echo,
        echo,
        Fail(400),
        Fail.overflow(2000, 2500),
        "Summary.",
        "Done.",
    ]

    def interrupt(event):
        if event.type == "turn_finished" and event.turn == 2:
            session.cancel()

    with ModelServer(script) as server:
        child = Agent(
            server.client(), "child", tools=[tool(lambda text: text, name="echo", description="Echo.")]
        )
        lead = Agent(server.client(), "lead", tools=[child.to_tool()], budget=Budget(tokens=tokens))
        async with lead.session(runs_dir="runs", on_event=interrupt) as session:
            assert (await session.run(TASK)).usage.total_tokens == 300
        async with lead.session(resume=session.run_dir) as resumed:
            result = await resumed.run()
    assert result.status == status
    split = {agent: usage.total_tokens for agent, usage in result.usage_by_agent.items()}
    assert split == {"lead": 100 * calls - 300, "lead/child-1": 300}
    assert (
        resumed.usage.total_tokens
        == RunBundle.open(session.run_dir).manifest.usage.total_tokens
        == 100 * calls
    )


def test_a_changed_or_missing_input_is_refused_and_a_moved_one_can_be_named(tmp_path):
    run_dir = broken_off(shell("true"), input_files="numbers.txt")
    before = tree_of(run_dir)
    os.renames("numbers.txt", "moved/numbers.txt")
    with pytest.raises(SetupError, match=r"'numbers\.txt' is not found"):
        resume(run_dir, 1)
    (tmp_path / "numbers.txt").write_text("1\n2\n4\n")
    with pytest.raises(SetupError, match=r"numbers\.txt' has changed"):
        resume(run_dir, 1)
    assert tree_of(run_dir) == before
    assert results_of(resume(run_dir, 1, shell("cat *"), input_files="moved/*"))[-1] == "1\n2\n3"


def test_files_that_joined_an_input_folder_since_stay_out(tmp_path):
    os.renames("numbers.txt", "data/numbers.txt")
    run_dir = broken_off(shell("true"), input_files="data")
    (tmp_path / "data/later.txt").touch()
    assert results_of(resume(run_dir, 1, shell("ls data")))[-1] == "numbers.txt"


async def test_one_run_cannot_be_resumed_twice_at_once():
    run_dir = broken_off(shell("true"))
    async with agent_of().session(resume=run_dir):
        with pytest.raises(SetupError, match="Another process is running"):
            resume(run_dir, 1)
    resume(run_dir, 1)


def test_a_torn_last_line_is_dropped_before_the_journal_goes_on():
    run_dir = broken_off(shell("true"))
    with (run_dir / "events.jsonl").open("a") as journal:
        journal.write('{"type":"model_repl')
    resume(run_dir, 1)
    assert lines_of(run_dir / "events.jsonl")[-1]["status"] == "finished"


def test_a_link_in_a_bundle_is_never_written_through(tmp_path):
    run_dir = broken_off(shell("true"))
    (run_dir / "audit.jsonl").unlink()
    (run_dir / "audit.jsonl").symlink_to(tmp_path / "numbers.txt")
    with pytest.raises(SetupError, match=r"audit\.jsonl is a link"):
        resume(run_dir, 1)
    assert (tmp_path / "numbers.txt").read_text() == "1\n2\n3\n"


def test_the_wrong_agent_is_refused():
    run_dir = broken_off(shell("true"))
    with pytest.raises(SetupError, match="a run of the agent 'lead'"):
        agent_of(name="other").session(resume=run_dir)
    with pytest.raises(SetupError, match="needs one"):
        Agent(agent_of().client, "lead", tools=[]).session(resume=run_dir)


def told(result):
    return " ".join(each.content for each in result.history[-1] if each.role == "user")


@pytest.mark.parametrize("checkpoints", [True, False])
def test_a_new_input_is_uploaded_recorded_and_named_and_is_no_output(checkpoints, tmp_path):
    (tmp_path / "june.txt").write_text("99\n")
    script = shell("ls > first"), "Done.", shell("cat june.txt > second"), "Done.", shell("cat *"), "Done."
    options = {"checkpoints": checkpoints}
    run_dir = agent_of(*script).run_sync(TASK, input_files="numbers.txt", runs_dir="runs", **options).run_dir
    with pytest.raises(SetupError, match=r"'june\.txt' needs a task"):
        agent_of(*script).run_sync(resume=run_dir, input_files="june.txt")
    second = agent_of(*script).run_sync("Now June.", resume=run_dir, input_files="june.txt", **options)
    assert [(path.name, path.read_text()) for path in second.files] == [("second", "99\n")]
    assert "june.txt" in told(second)
    inputs = RunBundle.open(run_dir).manifest.inputs
    assert [(file.path, file.after_turns) for file in inputs] == [("numbers.txt", 0), ("june.txt", 2)]
    third = agent_of(*script).run_sync("Show all.", resume=run_dir)
    assert results_of(third)[-1].split() == ["first", "numbers.txt", "99", "1", "2", "3", "99"]


def test_a_run_that_stopped_short_takes_a_new_input_too(tmp_path):
    result = resume(broken_off(shell("true")), 1, shell("cat numbers.txt"), input_files="numbers.txt")
    assert (results_of(result)[-1], result.files) == ("1\n2\n3", [])
    assert "numbers.txt" in briefing(result)


def test_the_same_task_on_a_new_input_is_a_further_task():
    script = "First.", shell("cat numbers.txt"), "Second."
    run_dir = agent_of(*script).run_sync(TASK, runs_dir="runs").run_dir
    result = agent_of(*script).run_sync(TASK, resume=run_dir, input_files="numbers.txt")
    assert (result.answer, results_of(result)) == ("Second.", ["1\n2\n3"])


@pytest.mark.parametrize("old", ["Use miles.", None])
def test_new_instructions_replace_the_old_and_last(old):
    def system_message(agent):
        return agent.client.requests[0].messages[0].content

    run_dir = broken_off(shell("true"), settings={"system_prompt": old})
    second = agent_of(DOWN, DOWN, system_prompt="Use kilometres.")
    second.run_sync(resume=run_dir)
    assert "Use kilometres." in system_message(second)
    assert "miles" not in system_message(second)
    third = agent_of(DOWN, "Done.", system_prompt="Use kilometres.")
    third.run_sync(resume=run_dir)
    assert system_message(third) == system_message(second)
    assert sum("new system prompt" in each.text for each in events_of(run_dir, "notice")) == 1


def test_an_empty_input_folder_is_there_again(tmp_path):
    (tmp_path / "project/results").mkdir(parents=True)
    result = resume(broken_off(shell("true"), input_files="project"), 1, shell("ls project"))
    assert results_of(result)[-1] == "results"
