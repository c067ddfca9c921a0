import anyio
import pytest
from pydantic import BaseModel

from roundpen import Agent, LocalCodeExecToolProvider, RoundpenWarning, SetupError, Tool, tool
from roundpen.testing import ScriptedClient, call
from tests.support.agents import tree_of

CLIENT = ScriptedClient(["done"])


@tool
def ping():
    return "pong"


class Count(BaseModel):
    count: int


@pytest.mark.parametrize("name", ["", "two words", "9lives", "a" * 65, "é", "line\n", "token_usage"])
def test_a_name_that_some_provider_rejects_is_refused(name):
    with pytest.raises(SetupError, match="name"):
        Agent(CLIENT, name)
    with pytest.raises(SetupError, match="name"):
        Tool(name, "", None, lambda: "")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tools": [ping, ping]}, "Two tools are named 'ping'"),
        (
            {"tools": [LocalCodeExecToolProvider(), Tool("shell", "", None, str)]},
            "Two tools are named 'shell'",
        ),
        ({"tools": [Tool("finish", "", Count, str)]}, "Two tools are named 'finish'"),
        ({"tools": [LocalCodeExecToolProvider(), LocalCodeExecToolProvider()]}, "one sandbox"),
        ({"tools": [len]}, "@tool"),
        ({"tools": [Agent(CLIENT, "child")]}, "to_tool"),
        ({"tools": ping}, "must be a list"),
        ({"budget": {"cost": 5}}, "must be a Budget"),
        ({"approve": True}, "approve must be a function"),
        ({"max_turns": 0}, "max_turns"),
        ({"context_summarization_cutoff": 70}, "share of the window"),
    ],
)
def test_wrong_settings_are_refused_at_once(settings, message):
    with pytest.raises(SetupError, match=message):
        Agent(CLIENT, "lead", **settings)


def test_a_listener_that_cannot_be_called_is_refused():
    with pytest.raises(SetupError, match="on_event must be a function"):
        Agent(CLIENT, "lead", tools=[]).session(on_event=[print])


def test_inputs_need_a_sandbox():
    with pytest.raises(SetupError, match="no sandbox"):
        Agent(CLIENT, "lead", tools=[]).session(input_files=__file__)


def test_a_sandbox_with_nowhere_to_save_warns():
    with pytest.warns(RoundpenWarning, match="output_dir"):
        Agent(CLIENT, "lead").session()


def test_faults_of_set_up_raise_before_the_model_is_called(tmp_path):
    client = ScriptedClient(["done"])
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "x.csv").touch()
    agent, out = Agent(client, "lead"), tmp_path / "out"
    with pytest.raises(FileNotFoundError, match=r"No file matches the input '.*\*\.tsv'"):
        agent.run_sync("Go.", input_files=tmp_path / "*.tsv", output_dir=out)
    with pytest.raises(SetupError, match=r"would both be named x\.csv"):
        agent.run_sync("Go.", input_files=tmp_path / "*" / "x.csv", output_dir=out)
    with pytest.raises(SetupError, match="it is a file"):
        agent.run_sync("Go.", output_dir=tmp_path / "a" / "x.csv")
    assert client.requests == []


def test_run_sync_returns_the_files_and_prints_nothing(tmp_path, capfd):
    agent = Agent(ScriptedClient([call("shell", command="echo hi >a.txt"), "Saved."]), "lead")
    result = agent.run_sync("Go.", output_dir=tmp_path)
    assert (result.status, result.answer, result.files) == ("finished", "Saved.", [tmp_path / "a.txt"])
    assert tree_of(tmp_path) == {"a.txt": b"hi\n"}
    assert capfd.readouterr() == ("", "")


async def test_run_sync_works_inside_a_running_loop():
    assert Agent(CLIENT, "lead", tools=[]).run_sync("Go.").answer == "done"


async def test_fifty_sessions_of_one_agent_keep_their_files_apart(tmp_path):
    arrived, everyone = [], anyio.Event()

    async def wait_for_everyone(request):
        arrived.append(request)
        if len(arrived) == 50:
            everyone.set()
        await everyone.wait()
        return call("python", code="import os; open('seen.txt', 'w').write(mine + str(sorted(os.listdir())))")

    agent = Agent(
        ScriptedClient([call("python", code="mine = open('id.txt').read()"), wait_for_everyone, "ok"]), "a"
    )

    async def run(number):
        folder = tmp_path / str(number)
        folder.mkdir()
        (folder / "id.txt").write_text(str(number))
        async with agent.session(input_files=folder / "id.txt", output_dir=folder / "out") as session:
            await session.run("Go.")

    async with anyio.create_task_group() as group:
        for number in range(50):
            group.start_soon(run, number)
    for number in range(50):
        assert tree_of(tmp_path / str(number) / "out") == {
            "seen.txt": f"{number}['id.txt', 'seen.txt']".encode()
        }


def test_a_client_with_no_context_window_is_refused_before_the_run():
    class Mine:
        model_slug = "mine"

        async def generate(self, request):
            raise AssertionError("It was called.")

    with pytest.raises(SetupError, match="Mine needs a context_window"):
        Agent(Mine(), "lead", tools=[]).run_sync("Go.")
