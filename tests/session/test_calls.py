import json
import threading

import anyio
import pytest
from pydantic import BaseModel

from roundpen import (
    Agent,
    Budget,
    Image,
    LocalCodeExecToolProvider,
    ModelStuckError,
    Tool,
    ToolContext,
    ToolResult,
    testing,
    tool,
)
from tests.support.agents import play, tree_of
from tests.support.model_server import Say, call

PICTURE = Image(data=b"\x89PNG fake")


@tool
def double(n: int = 1) -> int:
    return 2 * n


@tool
def draw():
    return ToolResult(["Here.", PICTURE], metadata={"width": 3})


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ({"n": 4}, "8"),
        ("", "2"),
        (None, "2"),
        ("null", "2"),
        ("[]", "2"),
        (json.dumps('{"n": 4}'), "8"),
        ('{"n": "5"}', "10"),
        ('{"n": "five"}', "Invalid arguments for double. n: Input should be a valid integer"),
        ('{"m": 5}', "Invalid arguments for double. m: Extra inputs are not permitted"),
        ("[4]", "This call was not run"),
    ],
)
async def test_arguments_are_normalised_or_answered_by_field(arguments, answer):
    played = await play([call("double", arguments), "ok"], tools=[double])
    assert played.results[0].startswith(answer)
    assert played.result.status == "finished"


@pytest.mark.parametrize(
    "reply",
    [
        call("shell", '{"command":"touch ran; echo ab'),
        Say(calls=[call("shell", command="touch ran; echo ab")], finish_reason="length"),
    ],
)
async def test_a_cut_off_call_is_not_run_and_the_history_stays_valid(tmp_path, reply):
    played = await play([reply, "ok"], out=tmp_path)
    assert "cut off" in played.results[0]
    assert (played.result.status, tree_of(tmp_path)) == ("finished", {})
    assert (
        "touch ran; echo ab" in next(e for e in played.events if e.type == "tool_started").model_dump_json()
    )


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>{"name":"double","arguments":{"n":3}}</tool_call>',
        '{"name":"double","arguments":{"n":3}}',
        "<function=double><parameter=n>3</parameter></function>",
    ],
)
async def test_a_call_written_as_text_is_recovered(text):
    assert (await play([text, "ok"], tools=[double])).results == ["6"]


async def test_prose_that_quotes_a_call_runs_nothing():
    text = 'You could write `{"name":"double","arguments":{"n":3}}` to call it.'
    played = await play([text], tools=[double])
    assert (played.results, played.result.answer) == ([], text)


async def test_an_unknown_tool_is_answered_with_the_known_ones_and_its_neighbour_runs():
    played = await play([[call("doubel"), call("double", n=2)], "ok"], tools=[double])
    assert played.results == [
        "Unknown tool 'doubel'. Did you mean double? The tools are: double, finish.",
        "4",
    ]


async def test_a_model_that_repeats_a_failing_call_is_told_and_then_stopped():
    played = await play([], default=call("run_shel"))
    assert "same call" in played.last_words(2)
    assert (played.result.status, len(played.requests)) == ("error", 5)
    assert isinstance(played.result.exception, ModelStuckError)


@pytest.mark.parametrize("error", [KeyError("nope"), SystemExit("nope")])
async def test_a_tool_that_raises_is_a_message(error):
    @tool
    def broken():
        raise error

    played = await play([call("broken"), "ok"], tools=[broken])
    assert played.results == [f"broken failed. {type(error).__name__}: {error}"]
    assert played.result.status == "finished"


@pytest.mark.parametrize("in_thread", [True, False])
async def test_sync_tools_run_in_a_thread_unless_told_not_to(in_thread):
    where = Tool("where", "", None, lambda: threading.current_thread() is not threading.main_thread())
    played = await play([call("where"), "ok"], tools=[where], run_sync_in_thread=in_thread)
    assert played.results == [json.dumps(in_thread)]


async def test_a_tool_that_asks_gets_the_sandbox_the_path_and_the_budget(tmp_path):
    class Name(BaseModel):
        name: str

    async def stamp(parameters: Name, context: ToolContext):
        await context.sandbox.write_file_bytes(
            parameters.name, f"{context.agent_path} {context.budget.tokens}".encode()
        )

    tools = [LocalCodeExecToolProvider(), Tool("stamp", "", Name, stamp)]
    await play([call("stamp", name="s"), "ok"], tools=tools, out=tmp_path, budget=Budget(tokens=999))
    assert tree_of(tmp_path) == {"s": b"lead 999"}


async def test_metadata_is_kept_by_tool():
    result = (await play([[call("draw"), call("draw"), call("double")], "ok"], tools=[draw, double])).result
    assert result.metadata == {"draw": [{"width": 3}] * 2, "double": [], "token_usage": result.usage}


async def test_images_follow_all_the_results_in_a_user_message():
    played = await play([[call("draw"), call("double")], "ok"], tools=[draw, double])
    assert [message["role"] for message in played.requests[1]["messages"][-3:]] == ["tool", "tool", "user"]
    assert played.last_words(1)[-1]["image_url"]["url"] == PICTURE.data_url


async def test_images_can_stay_in_the_result():
    client = testing.ScriptedClient([testing.call("draw"), "ok"])
    Agent(client, "lead", tools=[draw], text_only_tool_responses=False).run_sync("Go.")
    last = client.requests[1].messages[-1]
    assert (last.role, last.images) == ("tool", (PICTURE,))


async def test_a_model_that_cannot_see_gets_no_images():
    played = await play([call("draw"), "ok"], tools=[draw], client={"supports_images": False})
    assert played.last_words(1) == "Here.\n[Images are left out, as you cannot see them.]"


async def test_parallel_neighbours_overlap_while_the_rest_keep_their_order_and_finish_is_last():
    log, second_is_done = [], anyio.Event()

    @tool(parallel=True)
    async def together(name: str):
        if name == "first":
            await second_is_done.wait()
        log.append(name)
        second_is_done.set()
        return name

    @tool
    async def alone(name: str):
        await anyio.sleep(0.05)
        log.append(name)
        return name

    names = [("alone", "before"), ("together", "first"), ("together", "second"), ("alone", "after")]
    turn = [call("finish", answer="done"), *(call(each, name=name) for each, name in names)]
    played = await play([turn], tools=[together, alone])
    assert log == ["before", "second", "first", "after"]
    assert played.results == ["Finished.", "before", "first", "second", "after"]
