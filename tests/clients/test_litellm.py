import subprocess
import sys

import pytest

from roundpen import LiteLLMClient, Request, SetupError, SystemMessage, ToolMessage, ToolSpec, UserMessage
from roundpen.clients.litellm import _import_litellm
from tests.support.anthropic_server import AnthropicServer
from tests.support.model_server import ModelServer, Say, call, usage


@pytest.mark.parametrize("stream", [False, True])
async def test_anthropic_prompts_are_cached(stream):
    billed = usage(130, 5, prompt_tokens_details={"cached_tokens": 100, "cache_write_tokens": 20})
    tools = [ToolSpec(name="f", description="", parameters={"type": "object", "properties": {}})]
    history = [SystemMessage(content="Rules"), UserMessage(content="Go")]
    with AnthropicServer([call("f"), Say("Done", usage=billed)]) as server:
        client = LiteLLMClient("anthropic/claude-haiku-4-5", base_url=server.origin, stream=stream)
        message = (await client.generate(Request(history, tools=tools))).message
        history += [message, ToolMessage(call_id=message.tool_calls[0].id, name="f", content="ok")]
        used = (await client.generate(Request(history, tools=tools))).usage
    body = server.requests[1]
    marked = [body["system"][-1], *(message["content"][-1] for message in body["messages"])]
    assert ["cache_control" in block for block in marked] == [True, False, False, True]
    assert (used.input_tokens, used.cached_tokens, used.cache_write_tokens) == (130, 100, 20)


@pytest.mark.parametrize(
    ("model", "message"),
    [("anthropic/claude-haiku-4-5", "Set ANTHROPIC_API_KEY"), ("nobody/m", "knows no provider")],
)
async def test_a_fault_of_set_up_shows_on_connecting(model, message, capsys):
    with pytest.raises(SetupError, match=message):
        async with LiteLLMClient(model).connected():
            pass
    assert capsys.readouterr() == ("", "")


async def test_a_beta_that_litellm_does_not_know_reaches_anthropic():
    with AnthropicServer(["Hi"]) as server:
        headers = {"anthropic-beta": "brand-new-2027-01-01"}
        client = LiteLLMClient("anthropic/claude-sonnet-5-5", base_url=server.origin, headers=headers)
        await client.generate(Request([UserMessage(content="Go")]))
    assert server.headers[0].get_all("anthropic-beta") == ["brand-new-2027-01-01"]


def test_an_import_that_was_cut_short_starts_afresh(tmp_path):
    """The package here stands in for LiteLLM, and is interrupted after it has loaded a part of itself."""
    (tmp_path / "litellm").mkdir()
    (tmp_path / "litellm/part.py").write_text("print('loaded')")
    (tmp_path / "litellm/__init__.py").write_text("import litellm.part\nraise KeyboardInterrupt")
    program = """
from contextlib import suppress
from roundpen.clients.litellm import _import_litellm
for _ in range(2):
    with suppress(KeyboardInterrupt):
        _import_litellm()
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.split() == ["loaded", "loaded"]


async def test_a_failure_of_litellms_own_is_not_reported_as_an_unknown_provider(monkeypatch):
    sdk = _import_litellm()

    def fail(model):
        raise sdk.BadRequestError("GetLLMProvider Exception - no attribute 'utils'", model, "")

    monkeypatch.setattr(sdk, "get_llm_provider", fail)
    with pytest.raises(SetupError, match=r"LiteLLM failed to set up .*no attribute 'utils'"):
        async with LiteLLMClient("groq/m").connected():
            pass


@pytest.mark.parametrize("stream", [False, True])
async def test_json_that_litellm_gets_through_a_tool_is_a_complete_answer(stream):
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    with ModelServer([call("json_tool_call", a=1)]) as server:
        client = LiteLLMClient("groq/m", base_url=server.url, stream=stream)
        reply = await client.generate(Request([UserMessage(content="Go")], response_format=schema))
    assert (reply.finish_reason, reply.message.content) == ("stop", '{"a": 1}')
