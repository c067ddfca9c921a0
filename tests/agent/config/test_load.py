import json
from pathlib import Path

import pytest

from roundpen import Budget, LocalCodeExecToolProvider, SetupError, load_config

FILES = {
    "a.yaml": "name: lead\nmodel: {name: gpt-5, temperature: 0.2}\nbudget:\n  tokens: 1e6\nsystem_prompt: no\n",
    "a.json": '{"name": "lead", "model": {"name": "gpt-5", "temperature": 0.2},\n'
    '"budget": {"tokens": 1000000}, "system_prompt": "no"}',
    "a.TOML": 'name = "lead"\nsystem_prompt = "no"\nbudget.tokens = 1_000_000\n'
    '[model]\nname = "gpt-5"\ntemperature = 0.2\n',
}
SECRET = "sk-Abc123xyz"


@pytest.fixture
def write(tmp_path):
    def write(text, name="a.yaml"):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    return write


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n")])
def test_each_format_gives_the_same_config_however_it_was_saved(write, name, saved):
    path = write(saved(FILES[name]), name)
    assert load_config(path).given() == {
        "name": "lead",
        "model": {"name": "gpt-5", "temperature": 0.2},
        "budget": {"tokens": 1_000_000},
        "system_prompt": "no",
        "source": str(path),
    }


def test_arguments_win_over_the_file_and_the_file_over_its_defaults(write):
    path = write("""
        defaults: {max_turns: 5, model: {name: a, temperature: 0.1, top_p: 0.5, max_tokens: 9}}
        model: {temperature: 0.2, top_p: 0.6}
        budget: {tokens: 10, cost: 1}
        tools:
        sub_agents: [{name: kid, max_turns: 6, sub_agents: [{name: grandkid}]}]
    """)
    config = load_config(path, model={"top_p": 0, "name": None}, budget=Budget(cost=2), max_turns=None)
    assert config.model.given() == {"name": "a", "temperature": 0.2, "top_p": 0, "max_tokens": 9}
    assert config.budget.given() == {"tokens": 10, "cost": 2}
    [kid] = config.sub_agents
    assert (config.max_turns, kid.max_turns, kid.sub_agents[0].max_turns) == (5, 6, 5)
    assert kid.model.temperature == 0.1


OWN_SERVER = {"name": "a", "base_url": "http://127.0.0.1:1/v1", "api_key_env": "K", "context_window": 9}


@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        (OWN_SERVER, "b", {"name": "b", "base_url": OWN_SERVER["base_url"], "api_key_env": "K"}),
        (OWN_SERVER, {"base_url": "http://b"}, {"name": "a", "base_url": "http://b", "context_window": 9}),
        (OWN_SERVER, "ollama/b", {"provider": "ollama", "name": "b"}),
        ({"name": "a", "api_key_env": "K"}, {"base_url": "http://b"}, {"name": "a", "base_url": "http://b"}),
        (OWN_SERVER | {"provider": "OpenAI"}, "openai/a", OWN_SERVER | {"provider": "openai"}),
        (
            {"provider": "openai", "api_key_env": "K"},
            {"name": "a", "base_url": "http://b"},
            {"provider": "openai", "name": "a", "base_url": "http://b"},
        ),
        ("ollama/a", "b", {"provider": "ollama", "name": "b"}),
        ({"provider": "openrouter"}, "anthropic/b", {"provider": "openrouter", "name": "anthropic/b"}),
    ],
)
def test_what_belongs_to_one_server_does_not_follow_a_change_of_server(lower, upper, expected):
    assert load_config({"model": lower}, model=upper).model.given() == expected


@pytest.mark.parametrize(
    ("upper", "expected"),
    [
        ("local", {"profile": "local", "memory_mb": 99}),
        ("docker", {"profile": "docker", "memory_mb": 99, "dockerfile": "/Dockerfile"}),
        ({"image": "b"}, {"memory_mb": 99, "image": "b"}),
        ({"image": None}, {"memory_mb": 99, "dockerfile": "/Dockerfile"}),
        (False, False),
    ],
)
def test_another_sandbox_keeps_the_limits(upper, expected):
    config = load_config({"sandbox": {"dockerfile": "/Dockerfile", "memory_mb": 99}}, sandbox=upper)
    assert config.sandbox == expected


def test_paths_start_at_the_file_that_names_them_and_the_result_stands_alone(write, tmp_path):
    write("Be brief.\r\n", "kids/prompt.md")
    write(
        """
        system_prompt_file: prompt.md
        model: gguf/m.gguf
        skills: skills
        tools: [tools.py:add, "json:dumps"]
        sandbox: {profile: p.toml, mounts: [data], docker: {dockerfile: Dockerfile}}
        mcpServers: {db: {command: ./serve, args: [--port, 80], env: {DEBUG: true, DB_TOKEN: "${T}"}}}
        """,
        "kids/plotter.yaml",
    )
    config = load_config(write("sub_agents: [{file: kids/plotter.yaml, sandbox_mode: fork}]"))
    [kid], kids = config.sub_agents, tmp_path / "kids"
    assert (kid.name, kid.sandbox_mode, kid.system_prompt) == ("plotter", "fork", "Be brief.")
    assert (kid.model.name, kid.skills) == (f"gguf/{kids}/m.gguf", [f"{kids}/skills"])
    assert kid.tools == [f"{kids}/tools.py:add", "json:dumps"]
    assert kid.sandbox == {
        "profile": f"{kids}/p.toml",
        "mounts": [f"{kids}/data"],
        "docker": {"dockerfile": f"{kids}/Dockerfile"},
    }
    server = kid.mcpServers["db"]
    assert (server.cwd, server.args, server.env["DEBUG"]) == (str(kids), ["--port", "80"], "true")

    (kids / "plotter.yaml").unlink()
    again = load_config(json.loads(config.model_dump_json()))
    assert again.model_dump() == config.model_dump()
    assert again.format_version == 1


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("modle: a", "There is no key 'modle'. Did you mean 'model'?"),
        ("base_url: a", "There is no key 'base_url'. It goes under model."),
        ("default: {}", "Did you mean 'defaults'?"),
        ("prompt: a", "Did you mean 'system_prompt'?"),
        ("model: {temprature: 1}", "model: There is no key 'temprature'. Did you mean 'temperature'?"),
        ("model: {temperature: '0,2'}", "model.temperature: It should be a valid number"),
        ("model: [a]", "model: It should be a table"),
        ("max_turns: true", "max_turns: It should be a number"),
        ("budget: {cost: .nan}", "budget.cost: It should be"),
        ("redaction: all", "redaction: It should be 'none', 'metadata_only' or 'strict'. It is 'all'."),
        ("defaults: {max_turns: 0}", "defaults.max_turns: It should be greater than 0"),
        ("sub_agents: [{name: a b}]", "sub_agents[0].name: 'a b' is not a valid agent name"),
        ("sub_agents: [{max_turns: 1}]", "sub_agents[0]: A sub-agent needs a name"),
        ("sub_agents: {a: {}}", "sub_agents: It should be a list"),
        ("tools: [shell]", "tools[0]: There is no tool 'shell'"),
        ("sandbox: true", "sandbox: Give a backend's"),
        ("mcpServers: {a: {type: sse}}", "mcpServers.a.type: It should be 'stdio', 'http'"),
        ("system_prompt_file: gone.md", "system_prompt_file: gone.md: Cannot read the prompt"),
        ("format_version: 2\nnovelty: 1", "format_version is 2"),
        ("name: a\nname: b", "the key 'name' is given twice (at line 2)"),
        ("model:\n\tname: a", "(at line 2, column 1). Indent with spaces"),
        ("name: !!python/name:os.getcwd", "not valid YAML"),
        ("name: a\n---\nname: b", "not valid YAML"),
        ("a: &a [*a]", "aliases expand to more than 1 MiB"),
        ("# nothing", "is empty"),
        ("- name", "must be keys with values"),
        ("name: é".encode("utf-16"), "Save it as UTF-8"),
        pytest.param("a: " + "[" * 100, "nested too deep", id="deep"),
        pytest.param("#" * 2**19, "256 KiB at most", id="large"),
    ],
)
def test_an_error_names_the_file_the_key_and_the_fix(write, text, message):
    path = write(text)
    with pytest.raises(SetupError) as caught:
        load_config(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"model": {"name": "a", "name": "b"}}', "the key 'name' is given twice"),
        ("a.toml", 'name = "a"\nname = "b"\n', "line 2"),
        ("a.json", '{"name": "a",\n}', "Line 1 has a comma after the last item"),
        ("a.json", '{\n// mine\n"name": "a"}', "Line 2 has a comment"),
        ("a.toml", "name = \u201ca\u201d", "Line 1 has curly quotes"),
        ("a.yaml", "name:\u00a0a\nmodel: b", "Line 1 has a no-break space"),
        ("a.yaml", "```yaml\nname: a\n```", "Line 1 has a Markdown fence"),
        ("a.txt", "name: a", "ends in one of .yaml"),
    ],
)
def test_other_formats_are_held_to_the_same(write, name, text, message):
    with pytest.raises(SetupError, match=message):
        load_config(write(text, name))


@pytest.mark.parametrize("level", ["[{0}, {0}, {0}]", "{{<<: [{0}, {0}, {0}]}}"])
def test_aliases_work_until_they_multiply(write, level):
    assert load_config(write("model: &m {top_p: 1}\ndefaults: {model: {<<: *m, name: a}}")).model.name == "a"
    lines = ["a0: &a0 {x: y}", *(f"a{n + 1}: &a{n + 1} " + level.format(f"*a{n}") for n in range(40))]
    with pytest.raises(SetupError, match="aliases expand"):
        load_config(write("\n".join(lines)))


def test_files_that_name_each_other_are_refused(write):
    write("sub_agents: [../a.yaml]", "kids/b.yaml")
    with pytest.raises(SetupError, match=r"b.yaml: sub_agents\[0\]: .* circle: a.yaml > b.yaml > a.yaml"):
        load_config(write("sub_agents: [kids/b.yaml]"))


def test_files_cannot_multiply_agents_without_end(write):
    write("name: last", "f30.yaml")
    for number in reversed(range(30)):
        path = write(f"sub_agents: [f{number + 1}.yaml, f{number + 1}.yaml]", f"f{number}.yaml")
    with pytest.raises(SetupError, match="100 sub-agents at most"):
        load_config(path)


@pytest.mark.parametrize(
    "config",
    [
        {"model": {"api_key": SECRET}},
        {"model": {"api_key_env": SECRET}},
        {"model": {"base_url": f"http://me:{SECRET}@localhost"}},
        {"model": {"base_url": f"http://localhost?key={SECRET}"}},
        {"sandbox": {"e2b": {"api_key": SECRET}}},
        {"sandbox": {"env": {"HF_TOKEN": SECRET}}},
        {"mcpServers": {"a": {"command": "a", "env": {"DB_PASSWORD": SECRET}}}},
        {"mcpServers": {"a": {"command": "a", "args": ["--api-key", SECRET]}}},
        {"mcpServers": {"a": {"command": "a", "args": [f"postgres://me:{SECRET}@localhost"]}}},
        {"mcpServers": {"a": {"url": "http://localhost", "headers": {"Authorization": f"Bearer {SECRET}"}}}},
    ],
)
def test_a_secret_is_refused_and_not_repeated(config):
    with pytest.raises(SetupError, match="variable") as caught:
        load_config(config)
    assert SECRET not in str(caught.value)


def test_settings_that_only_resemble_secrets_are_kept():
    server = {"command": "a", "args": ["--no-cookie", "--max-tokens", "5"], "env": {"KEY_FILE": "k"}}
    assert load_config({"mcpServers": {"a": server}}).mcpServers["a"].env == {"KEY_FILE": "k"}


def test_a_mapping_may_hold_paths_but_no_live_objects():
    assert load_config({"skills": [Path("s")]}).skills == [str(Path.cwd() / "s")]
    with pytest.raises(SetupError, match="plain data"):
        load_config({}, sandbox=LocalCodeExecToolProvider())


@pytest.mark.parametrize(
    ("flags", "kept"),
    [({"base_url": "http://b"}, None), ({"name": "anthropic/b"}, None), ({"name": "b"}, "K")],
)
def test_a_sub_agents_key_does_not_follow_its_parent_to_another_server(flags, kept):
    apart = {"name": "apart", "model": {"base_url": "http://a", "api_key_env": "A"}}
    team = {
        "defaults": {"model": {"name": "a", "api_key_env": "K"}},
        "sub_agents": [{"name": "kid", "sub_agents": [{"name": "grandkid"}]}, apart],
    }
    kid, apart = load_config(team, model=flags).sub_agents
    assert [each.model.api_key_env for each in (kid, *kid.sub_agents, apart)] == [kept, kept, "A"]
