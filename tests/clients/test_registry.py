import inspect
import sys
import typing

import pytest

import roundpen
from roundpen import Request, SetupError, UserMessage, create_client, list_providers, parse_model_name
from tests.support.model_server import ModelServer
from tests.support.plugins import install_plugin

HELLO = Request([UserMessage(content="Hello")])


@pytest.mark.parametrize(
    ("name", "client"),
    [
        ("gpt-5", "ChatCompletionsClient('gpt-5', base_url='https://api.openai.com/v1')"),
        (" OpenAI/gpt-5\n", "ChatCompletionsClient('gpt-5', base_url='https://api.openai.com/v1')"),
        ("responses/gpt-5", "ResponsesClient('gpt-5', base_url='https://api.openai.com/v1')"),
        ("anthropic/claude-x", "LiteLLMClient('anthropic/claude-x')"),
        (
            "gemini/g",
            "ChatCompletionsClient('g', base_url='https://generativelanguage.googleapis.com/v1beta/openai')",
        ),
        (
            "openrouter/qwen/q:free",
            "ChatCompletionsClient('qwen/q:free', base_url='https://openrouter.ai/api/v1')",
        ),
        ("ollama/qwen3:4b", "ChatCompletionsClient('qwen3:4b', base_url='http://localhost:11434/v1')"),
        ("litellm/groq/x", "LiteLLMClient('groq/x')"),
        ("aisuite/groq:x", "AISuiteClient('groq:x')"),
    ],
)
def test_a_name_gives_its_client(name, client, monkeypatch):
    for provider in ("OPENAI", "GEMINI", "OPENROUTER"):
        monkeypatch.setenv(f"{provider}_API_KEY", "planted")
    assert repr(create_client(name, base_url=None, tool_calling=None, api_key_env=None)) == client


def test_a_missing_key_is_named():
    with pytest.raises(SetupError, match="Set OPENROUTER_API_KEY"):
        create_client("openrouter/qwen/q")


async def test_another_url_gets_neither_the_prefix_nor_the_providers_key(monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", "planted")
    with ModelServer(default="Hi") as server:
        for name in ("openrouter/Qwen/Qwen3", "Qwen/Qwen3"):
            await create_client(name, base_url=server.url).generate(HELLO)
    assert [body["model"] for body in server.requests] == ["Qwen/Qwen3"] * 2
    assert "planted" not in str(server.headers[0])


async def test_ollama_is_found_through_its_variable(monkeypatch):
    with ModelServer(["Hi"]) as server:
        monkeypatch.setenv("OLLAMA_HOST", server.origin.removeprefix("http://"))
        assert (await create_client("ollama/m").generate(HELLO)).message.content == "Hi"


@pytest.mark.parametrize(
    ("name", "message"),
    [("antropic/x", "Use one of aisuite, anthropic"), ("openai/", "names no model"), ("", "names no model")],
)
def test_a_bad_name_is_explained(name, message):
    with pytest.raises(SetupError, match=message):
        parse_model_name(name)


@pytest.mark.parametrize(
    ("name", "extra"), [("anthropic/m", "litellm"), ("aisuite/openai:m", "aisuite"), ("gguf/m", "local")]
)
def test_a_missing_extra_is_named(name, extra, monkeypatch):
    for module in ("litellm", "aisuite", "xllamacpp"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SetupError, match=rf"roundpen\[{extra}\]"):
        create_client(name)


def test_a_plugin_is_listed_without_being_imported_and_then_used(tmp_path, monkeypatch):
    module = install_plugin(
        tmp_path, monkeypatch, "roundpen.clients", "acme", "make = lambda model, **options: (model, options)"
    )
    assert "acme" in list_providers()
    assert parse_model_name("acme/big/v2") == ("acme", "big/v2")
    assert module not in sys.modules
    assert create_client("acme/big/v2", region="eu", top_p=None) == ("big/v2", {"region": "eu"})


@pytest.mark.parametrize(
    ("source", "cause"), [("import absent_sdk", "absent_sdk"), ("make = 1", "neither a class")]
)
def test_a_broken_plugin_is_reported_and_harms_no_other_name(tmp_path, monkeypatch, source, cause):
    module = install_plugin(tmp_path, monkeypatch, "roundpen.clients", "acme", source)
    with pytest.raises(SetupError, match=f"'acme' failed to load.*{cause}.*remove {module}"):
        create_client("acme/big")
    assert create_client("ollama/m").model_slug == "m"


@pytest.mark.parametrize(
    ("name", "provider"), [("claude-x", "anthropic"), ("Gemini-x", "gemini"), ("claudette", "openai")]
)
def test_a_bare_name_goes_to_its_maker_unless_a_server_is_given(name, provider, monkeypatch):
    assert parse_model_name(name) == (provider, name)
    assert parse_model_name(name, base_url="http://127.0.0.1:1/v1") == ("openai", name)
    monkeypatch.setenv("OPENAI_BASE_URL", "http://127.0.0.1:1/v1")
    assert parse_model_name(name) == ("openai", name)


def test_an_unknown_provider_is_pointed_to_litellm():
    with pytest.raises(SetupError, match="litellm/PROVIDER/MODEL"):
        create_client("groq/llama")


def test_the_type_hints_of_the_clients_and_the_step_agent_resolve():
    def is_here(value):
        return str(getattr(value, "__module__", "")).startswith(("roundpen.clients.", "roundpen.agent.step_"))

    for each in filter(is_here, (getattr(roundpen, name) for name in roundpen.__all__)):
        public = [value for name, value in inspect.getmembers(each) if name == "__init__" or name[0] != "_"]
        for function in [each, *filter(is_here, public)]:
            typing.get_type_hints(function)
    assert typing.get_type_hints(create_client)["options"] == typing.Unpack[roundpen.ClientOptions]
