import pytest

from roundpen import Agent, Budget, LocalCodeExecToolProvider, SetupError, load_config, tool
from roundpen.testing import ScriptedClient, call
from tests.support.model_server import Fail, ModelServer

MODEL = {"name": "a", "base_url": "http://127.0.0.1:1/v1"}


def children(agent):
    return {each.name: each.agent for each in agent.tools if hasattr(each, "agent")}


def test_the_model_settings_reach_the_server_and_the_key_stays_out_of_the_config(monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-test-123")
    with ModelServer([Fail(503), "Hello."]) as server:
        monkeypatch.setenv("MY_URL", server.url)
        model = {"provider": "openai", "name": "mock", "base_url": "${MY_URL}", "api_key_env": "MY_KEY"}
        model |= {"temperature": 0, "retry_delays": [0]}
        config = load_config({"model": model, "sandbox": False, "system_prompt": "Keep ${THIS}."})
        assert Agent.from_config(config).run_sync("Hi").answer == "Hello."
    request = server.requests[1]
    assert (request["model"], request["temperature"], "top_p" in request) == ("mock", 0, False)
    assert "Keep ${THIS}." in request["messages"][0]["content"]
    assert "Bearer sk-test-123" in dict(server.headers[1]).values()
    assert "sk-test-123" not in config.model_dump_json()


def test_a_sub_agent_has_its_parents_model_and_sandbox_but_for_what_it_changes():
    kids = [
        {"name": "same"},
        {"name": "other", "model": "b", "sandbox": {"timeout": 3}, "budget": {"tokens": 5}},
        {"name": "bare", "sandbox": False, "model": "b"},
    ]
    sandbox = {"profile": "local", "env": {"A": "${UNSET_HERE:-b}"}}
    lead = Agent.from_config({"model": MODEL, "sub_agents": kids}, sandbox=sandbox)
    same, other, bare = children(lead).values()
    assert (same.client, same.sandbox) == (lead.client, lead.sandbox)
    assert repr(other.client) == "ChatCompletionsClient('b', base_url='http://127.0.0.1:1/v1')"
    assert (other.sandbox.timeout, other.sandbox.env, other.budget) == (3, {"A": "b"}, Budget(tokens=5))
    assert (bare.client, bare.sandbox) == (other.client, None)


def test_an_argument_wins_over_a_backends_own_table():
    config = {
        "model": MODEL,
        "sandbox": {"local": {"network": "open", "timeout": 3}, "docker": {"image": "a"}},
    }
    sandbox = Agent.from_config(config, sandbox={"profile": "local", "network": "none"}).sandbox
    assert (type(sandbox), sandbox.network, sandbox.timeout) == (LocalCodeExecToolProvider, "none", 3)


def test_a_program_can_pass_objects():
    @tool
    def nothing() -> None: ...

    client, sandbox = ScriptedClient([]), LocalCodeExecToolProvider(timeout=7)
    config = {"defaults": {"model": {"top_p": 1}}, "sub_agents": [{"name": "kid"}], "tools": "fetch_page"}
    lead = Agent.from_config(config, client=client, sandbox=sandbox, tools=["ask_user", nothing], ask=input)
    assert [each.name for each in lead.tools[1:]] == ["ask_user", "nothing", "kid"]
    assert (children(lead)["kid"].client, children(lead)["kid"].sandbox) == (client, sandbox)


def test_tools_come_from_a_file_beside_the_config(tmp_path):
    (tmp_path / "tools.py").write_text("def add(a: int, b: int):\n    return a + b\n")
    (tmp_path / "a.yaml").write_text("sandbox: false\ntools: tools.py:add")
    client = ScriptedClient([call("add", a=2, b=3), lambda request: request.messages[-1].content])
    assert Agent.from_config(tmp_path / "a.yaml", client=client).run_sync("Add.").answer == "5"


@pytest.mark.parametrize(
    ("setting", "is_stored"),
    [
        ({}, True),
        ({"redaction": "strict"}, False),
        ({"redaction": "none", "sub_agents": [{"name": "kid", "redaction": "metadata_only"}]}, False),
    ],
)
def test_redaction_reaches_the_sessions(tmp_path, setting, is_stored):
    agent = Agent.from_config({"sandbox": False, **setting}, client=ScriptedClient(["Fine."]))
    agent.run_sync("A private matter", runs_dir=tmp_path)
    [journal] = tmp_path.glob("*/events.jsonl")
    assert ("private matter" in journal.read_text()) == is_stored


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {provider: opnai}", "model: Unknown provider 'opnai'"),
        ("model: {api_key_env: UNSET_HERE}", "model: a needs an API key. Set UNSET_HERE."),
        ("sandbox: {profile: local, timout: 1}", "sandbox: The local backend has no setting 'timout'"),
        ("tools: [gone.py:add]", "tools[0]: Cannot load"),
        ("tools: ['os:sep']", "tools[0]: os:sep is not a Tool"),
        ("tools: [ask_user]", "tools[0]: ask_user needs a function"),
        ("skills: gone", "skills: "),
        ("mcpServers: {db: {command: '${UNSET_HERE}'}}", "mcpServers.db: The variable UNSET_HERE is not set"),
        ("sub_agents: [{name: a, mcpServers: {db: {}}}]", "sub_agents[0].mcpServers.db: The MCP server"),
        (
            "sub_agents: [{name: a, sandbox: fork}]",
            "sub_agents[0].sandbox: There is no sandbox 'fork'. For a sub",
        ),
        ("sub_agents: [{name: a}, {name: a}]", "Two tools are named 'a'"),
    ],
)
def test_what_cannot_be_built_is_traced_to_its_key(tmp_path, text, message):
    (path := tmp_path / "a.yaml").write_text(f"{text}\n")
    base = {"name": "a"} if "provider" in text else {"name": "a", "base_url": MODEL["base_url"]}
    with pytest.raises(SetupError) as caught:
        Agent.from_config(path, model=base)
    assert str(caught.value).startswith(f"{path}: {message}")
