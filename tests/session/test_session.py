import asyncio
import threading

import anyio
import pytest

from roundpen import (
    Agent,
    AssistantMessage,
    Budget,
    LocalCodeExecToolProvider,
    RoundpenWarning,
    SandboxError,
    UserMessage,
    testing,
    tool,
)
from tests.support.agents import file_appears, play, tree_of
from tests.support.model_server import ModelServer, Say, call

LONG_JOB = "echo kept >partial.txt; touch /tmp/started; sleep 61"


def sleeper():
    return Agent(testing.ScriptedClient([testing.call("shell", command=LONG_JOB)]), "lead")


async def test_step_takes_one_turn(tmp_path):
    with ModelServer([call("shell", command="touch a"), "Done."]) as server:
        async with Agent(server.client(), "lead").session(output_dir=tmp_path) as session:
            with pytest.raises(RuntimeError, match="first step a task"):
                await session.step()
            assert await session.step("Go.") is None
            assert (session.usage.calls, session.messages[-1].role) == (1, "tool")
            assert (await session.step()).files == [tmp_path / "a"]


async def test_a_second_run_continues_the_conversation_and_reports_only_its_own_work(tmp_path):
    script = [
        call("python", code="x = 6; open('a', 'w')"),
        "One.",
        call("python", code="open('b', 'w').write(str(x))"),
    ]
    with ModelServer([*script, "Two."]) as server:
        async with Agent(server.client(), "lead", max_turns=2).session(output_dir=tmp_path) as session:
            await session.run("First.")
            result = await session.run("Second.")
    assert (result.answer, result.files, result.usage.calls, session.usage.calls) == (
        "Two.",
        [tmp_path / "b"],
        2,
        4,
    )
    assert {"First.", "One.", "Second."} <= {
        message["content"] for message in server.requests[-1]["messages"]
    }
    assert tree_of(tmp_path) == {"a": b"", "b": b"6"}


async def test_a_task_may_be_messages():
    task = [
        UserMessage(content="Hi."),
        AssistantMessage(content="Hello."),
        {"role": "user", "content": "Go."},
    ]
    played = await play(["ok"], task=task)
    assert [message["content"] for message in played.requests[0]["messages"][1:]] == ["Hi.", "Hello.", "Go."]


async def test_cancel_stops_the_work_keeps_finished_results_and_replays_nothing(tmp_path):
    turn = [call("shell", command=command) for command in ("echo a | tee -a log", LONG_JOB, "touch never")]
    with ModelServer([turn, "Resumed."]) as server:
        async with Agent(server.client(), "lead").session(output_dir=tmp_path) as session:
            running = asyncio.create_task(session.run("Go."))
            await file_appears(session.sandbox, "/tmp/started")
            session.cancel()
            assert (await running).status == "cancelled"
            assert tree_of(tmp_path) == {"log": b"a\n", "partial.txt": b"kept\n"}
            assert "sleep" not in (await session.sandbox.run_command("cat /proc/[0-9]*/comm")).stdout
            assert (await session.run("Go on.")).answer == "Resumed."
            assert await session.sandbox.read_file_bytes("log") == b"a\n"
    results = [message["content"] for message in server.requests[1]["messages"] if message["role"] == "tool"]
    assert results == ["a", "Interrupted: this call was cancelled as it ran.", "Interrupted: not run."]


async def test_cancel_from_another_thread_ends_a_wait_for_the_model():
    def cancel_meanwhile(request):
        assert threading.current_thread() is not threading.main_thread()
        session.cancel()
        return Say("Too late.", delay=60)

    with ModelServer([cancel_meanwhile, "In time."]) as server:
        async with Agent(server.client(), "lead", tools=[]).session() as session:
            assert (await session.run("Go.")).status == "cancelled"
            assert (await session.run("Again.")).answer == "In time."


@pytest.mark.parametrize("native", [True, False])
async def test_an_outside_cancellation_propagates_after_the_outputs_are_saved(tmp_path, native):
    session, scope, opened = sleeper().session(output_dir=tmp_path), anyio.CancelScope(), anyio.Event()

    async def run():
        with scope:
            async with session:
                opened.set()
                await session.run("Go.")

    task = asyncio.create_task(run())
    await opened.wait()
    await file_appears(session.sandbox, "/tmp/started")
    (task if native else scope).cancel()
    await asyncio.wait([task])
    assert task.cancelled() if native else scope.cancelled_caught
    assert tree_of(tmp_path) == {"partial.txt": b"kept\n"}


async def test_the_users_exception_leaves_as_itself_and_unfinished_work_is_saved(tmp_path):
    agent = Agent(testing.ScriptedClient([testing.call("shell", command="touch a")]), "lead")

    async def fail_midway():
        async with agent.session(output_dir=tmp_path) as session:
            await session.step("Go.")
            raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        await fail_midway()
    assert tree_of(tmp_path) == {"a": b""}


async def test_a_session_is_opened_used_and_closed_by_different_tasks_as_in_a_notebook(tmp_path):
    async def listen(event):
        seen.append(event.type)

    seen, client = [], testing.ScriptedClient([testing.call("shell", command="touch a"), "Done."])
    session = Agent(client, "lead").session(runs_dir=tmp_path, on_event=listen)
    await asyncio.create_task(session.__aenter__())
    result = await asyncio.create_task(session.run("Go."))
    await asyncio.create_task(session.__aexit__(None, None, None))
    assert ([file.name for file in result.files], seen[-1]) == (["a"], "run_finished")
    with pytest.raises(SandboxError):
        await session.sandbox.run_command("true")


def test_without_asyncio_the_error_says_what_to_use():
    opening = sleeper().session(runs_dir="unused").__aenter__()
    with pytest.raises(RuntimeError, match=r"needs asyncio.*run_sync"):
        opening.send(None)


async def test_a_session_refuses_misuse():
    session = Agent(testing.ScriptedClient(["ok"], delay=0.05), "lead", tools=[]).session()
    with pytest.raises(RuntimeError, match="not open"):
        await session.run("Go.")
    async with session:
        with pytest.raises(ValueError, match="empty"):
            await session.run(" ")
        running = asyncio.create_task(session.run("Go."))
        await anyio.sleep(0)
        with pytest.raises(RuntimeError, match="one task at a time"):
            await session.run("Too.")
        assert (await running).answer == "ok"


async def test_events_tell_the_run_in_order():
    played = await play([call("finish", answer="ok")])
    assert [event.type for event in played.events if event.type != "message_added"] == [
        *("agent_started", "run_started", "turn_started", "model_started", "model_replied"),
        *("tool_started", "tool_finished", "turn_finished", "run_finished"),
    ]
    assert {event.agent for event in played.events} == {"lead"}


async def test_streamed_text_arrives_as_events():
    played = await play(["A reply in several pieces."])
    pieces = [event.text for event in played.events if event.type == "text_streamed"]
    assert len(pieces) > 1
    assert "".join(pieces) == "A reply in several pieces."


@pytest.mark.parametrize("is_async", [True, False])
def test_a_listener_that_fails_gives_one_warning_and_the_run_goes_on(caplog, is_async):
    seen = []

    def listen(event):
        seen.append(event.type)
        raise RuntimeError("broken")

    async def listen_later(event):
        await anyio.sleep(0)
        listen(event)

    agent = Agent(testing.ScriptedClient(["ok"]), "lead", tools=[])
    with pytest.warns(RoundpenWarning, match=r"test_session.py:\d+, with RuntimeError: broken") as warned:
        assert agent.run_sync("Go.", on_event=listen_later if is_async else listen).status == "finished"
    assert len(warned) == 1
    assert seen[-1] == "run_finished"
    assert "A listener failed" in caplog.text


async def test_a_sync_tool_that_hangs_does_not_hold_the_run_past_its_time():
    release = threading.Event()

    @tool
    def hang():
        release.wait(60)

    played = await play([call("hang")], tools=[hang], budget=Budget(seconds=1.5))
    release.set()
    assert (played.result.status, played.result.error) == (
        "budget_exceeded",
        "The budget of 1.5 seconds is used up.",
    )


async def test_a_cancel_between_steps_does_not_swallow_the_next_task():
    client = testing.ScriptedClient([testing.call("missing"), "The second."])
    events = []
    async with Agent(client, "lead", tools=[]).session(on_event=events.append) as session:
        await session.step("First.")
        session.cancel()
        assert (await session.run("Second.")).answer == "The second."
    assert [each.status for each in events if each.type == "run_finished"] == ["cancelled", "finished"]


def test_a_module_among_the_inputs_can_be_preloaded(tmp_path):
    (tmp_path / "large.bin").write_bytes(bytes(50_000_000))
    (tmp_path / "mine.py").touch()
    script = [
        testing.call("python", code="import sys; 'mine' in sys.modules"),
        lambda request: request.messages[-1].content,
    ]
    agent = Agent(testing.ScriptedClient(script), "lead", tools=[LocalCodeExecToolProvider(preload=["mine"])])
    assert agent.run_sync("Go.", input_files=tmp_path / "*.*", output_dir=tmp_path / "out").answer == "True"
