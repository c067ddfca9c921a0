import pytest

from roundpen import AISuiteClient, Request, SetupError, UserMessage
from tests.support.model_server import ModelServer


@pytest.mark.parametrize("name", ["ollama:org/qwen3:4b", "ollama/org/qwen3:4b"])
async def test_a_colon_or_a_slash_follows_the_provider(name):
    with ModelServer(["Hi"]) as server:
        await AISuiteClient(name, base_url=server.url).generate(Request([UserMessage(content="Hello")]))
    assert server.requests[0]["model"] == "org/qwen3:4b"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gpt-5", {}, "names no provider"),
        ("nobody:m", {}, "Use one of anthropic"),
        ("openai:gpt-5", {}, "OPENAI_API_KEY"),
        ("watsonx:m", {}, "needs the SDK of watsonx"),
        ("deepseek:m", {"base_url": "http://127.0.0.1:1"}, "takes no base URL"),
    ],
)
async def test_a_fault_of_set_up_shows_before_any_call(name, options, message):
    with pytest.raises(SetupError, match=message):
        async with AISuiteClient(name, **options).connected():
            pass
