import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import anyio
import psutil
import pytest

from roundpen import Agent, LocalCodeExecToolProvider, MCPToolProvider, RoundpenWarning, SetupError
from roundpen.testing import ScriptedClient, call
from roundpen.tools.mcp_client import safe_name
from tests.support.tools import results_of

ARGS = ["-P", str(Path(__file__).parents[1] / "support/mcp_server.py")]
STDIO = {"command": sys.executable, "args": ARGS}


@contextmanager
def http_server():
    with subprocess.Popen([sys.executable, *ARGS, "http"], stdout=subprocess.PIPE) as process:
        try:
            url = f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"
            yield {"url": url, "headers": {"Authorization": "Bearer open-sesame"}}
        finally:
            process.kill()


@pytest.fixture(scope="module")
def http():
    with http_server() as settings:
        yield settings


@pytest.fixture(params=["stdio", "http"])
def transport(request):
    return STDIO if request.param == "stdio" else request.getfixturevalue("http")


async def test_every_kind_of_result_reaches_the_model(transport):
    odd = ["files.read", "files/read", "x" * 100]
    echo, long, picture, data, fail, *renamed = await results_of(
        [MCPToolProvider("db", **transport)],
        call("db__echo", text="héllo"),
        call("db__echo", text="a" * 50_000),
        *(call(safe_name("db", name)) for name in ["picture", "data", "fail", *odd]),
    )
    assert (echo.content, echo.is_error) == ("héllo", False)
    assert "34,000 characters left out" in long.content
    assert [len(image.data) for image in picture.images] == [2**21 + 4]
    assert picture.content == "[Left out, as it cannot be shown: audio/wav, 3 B.]\nA note."
    assert (data.content, fail.content, fail.is_error) == ('{"rows": 3}', "fail", True)
    assert [result.content for result in renamed] == odd


async def test_code_gets_structured_content_as_data(http, tmp_path):
    code = "tools.db__data()['rows'], tools.map(tools.db__echo, [{'text': 'a'}, {'text': b'\\xff'}])[0]"
    tools = [LocalCodeExecToolProvider(), MCPToolProvider("db", **http)]
    agent = Agent(ScriptedClient([]), "lead", tools=tools, call_from_code=True)
    async with agent.session(output_dir=tmp_path) as session:
        value, note = (await session.run_cell(code)).text.splitlines()
        assert (value, "1 of db__echo" in note) == ("(3, 'a')", True)
        assert "tools.Error: fail" in (await session.run_cell("tools.db__fail()")).text


async def test_a_call_that_times_out_leaves_the_server_usable(http):
    server = MCPToolProvider("db", **http, timeout=1.5)
    hang, echo = await results_of([server], call("db__hang"), call("db__echo"))
    assert "did not answer within 1.5 s" in hang.content
    assert (hang.is_error, echo.content) == (True, "echo")


async def test_a_configs_server_gets_only_its_own_variables_and_ends_with_the_session(tmp_path, monkeypatch):
    monkeypatch.setenv("KEPT_BACK", "private")
    monkeypatch.setenv("SOURCE", "given")
    servers = {"db": {**STDIO, "env": {"GIVEN": "${SOURCE}"}, "cwd": tmp_path}, "off": {"disabled": True}}
    agent = Agent.from_config({"sandbox": False, "mcpServers": servers}, client=ScriptedClient([]))
    [about] = await results_of(agent.tools, call("db__about"))
    pid, *facts = about.content.split()
    assert facts == ["given", "None", str(tmp_path)]
    assert not psutil.pid_exists(int(pid))


async def test_allow_and_deny_choose_among_all_pages(http):
    client = ScriptedClient(["Done."])
    server = MCPToolProvider("db", **http, allow=["e*", "about"], deny="exit")
    async with Agent(client, "agent", tools=[server]).session() as session:
        await session.run("Go.")
    assert [tool.name for tool in client.requests[0].tools] == ["db__echo", "db__about", "finish"]


async def test_a_filter_that_matches_nothing_is_reported(http):
    with pytest.raises(SetupError, match=r"'eco', which matches no tool.* has: echo, files\.read"):
        await results_of([MCPToolProvider("db", **http, allow=["eco"])])
    with pytest.warns(RoundpenWarning, match="deny names 'exti'"):
        await results_of([MCPToolProvider("db", **http, deny=["exti"])])


async def test_a_server_that_dies_fails_its_calls_but_not_the_run():
    with http_server() as http:
        servers = [MCPToolProvider("a", **STDIO), MCPToolProvider("b", **http)]
        results = await results_of(servers, *map(call, ["a__exit", "a__echo", "b__exit", "b__echo"]))
    assert [result.is_error for result in results] == [True] * 4
    assert "out of luck" in results[0].content


async def test_a_cancellation_in_the_middle_of_a_call_ends_the_server():
    def cancel_at_the_second_call(event):
        if event.type == "tool_started" and event.call.name == "db__hang":
            scope.deadline = anyio.current_time() + 0.1

    client = ScriptedClient([call("db__about"), call("db__hang")])
    agent = Agent(client, "agent", tools=[MCPToolProvider("db", **STDIO)])
    with anyio.CancelScope() as scope:
        async with agent.session(on_event=cancel_at_the_second_call) as session:
            await session.run("Go.")
    assert scope.cancelled_caught
    assert not psutil.pid_exists(int(client.requests[1].messages[-1].content.split()[0]))


async def test_a_users_exception_leaves_the_session_as_itself(transport):
    agent = Agent(ScriptedClient([]), "agent", tools=[MCPToolProvider("db", **transport)])
    with pytest.raises(KeyError):
        async with agent.session():
            raise KeyError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"command": "no-such-server --flag"}, "No such file.*arguments go in args"),
        (
            {"command": "sh", "args": ["-c", "echo no $T here >&2"], "env": {"T": "a-long-secret"}},
            r"Its last output:\nno \*\*\* here",
        ),
        ({"command": "sh", "args": ["-c", "cat >/dev/null"], "start_timeout": 0.2}, "start_timeout of 0.2 s"),
        ({**STDIO, "args": [*ARGS, "endless"]}, "never ends"),
        (
            {**STDIO, "args": [*ARGS, "invalid"]},
            r"server .db.: its tool .files\.read. is not valid\. inputSchema",
        ),
        ({}, "needs a command or a url"),
        ({"url": "localhost/mcp"}, "must start with http"),
        ({"command": "a", "headers": {"A": "b"}}, "takes no headers"),
    ],
)
async def test_a_server_that_cannot_be_used_says_why_before_the_run(settings, message):
    with pytest.raises(SetupError, match=message):
        await results_of([MCPToolProvider("db", **settings)])


async def test_a_refused_login_names_its_status(http):
    with pytest.raises(SetupError, match="HTTP 401"):
        await results_of([MCPToolProvider("db", url=http["url"])])


def test_a_server_name_may_be_anything():
    assert safe_name("1 païs", "a").startswith("_1_pa_s__a_")
