"""The providers' own SDKs as the agent, each through a tool call and its result."""

import json

import anthropic
import openai
import pytest

from roundpen.events import AgentStarted, RunStarted
from roundpen.runs.transcript import read_transcript
from tests.gateway.requests import CHAT, KEY, MESSAGES, NAMES, RESPONSES, SERVERS
from tests.support.model_server import Say, call

SCHEMA = {"type": "object", "properties": {"command": {"type": "string"}}}
TASK = {"role": "user", "content": "List the files."}


async def with_chat(env, stream):
    async def reply():
        request = {"model": "theirs", "messages": messages, "tools": tools}
        if not stream:
            return (await sdk.chat.completions.create(**request)).choices[0].message
        async with sdk.chat.completions.stream(**request) as events:
            async for event in events:
                assert event.type != "chunk" or event.chunk.choices  # it did not ask for the chunk of usage
            return (await events.get_final_completion()).choices[0].message

    messages = [{"role": "system", "content": "Be brief."}, TASK]
    tools = [{"type": "function", "function": {"name": "bash", "parameters": SCHEMA}}]
    async with openai.AsyncOpenAI(base_url=env["OPENAI_BASE_URL"], api_key=env["OPENAI_API_KEY"]) as sdk:
        first = await reply()
        result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "a.txt"}
        messages += [first.model_dump(), result]
        return (await reply()).content


async def with_responses(env, stream):
    async def reply():
        answer = await sdk.responses.create(
            model="theirs", instructions="Be brief.", input=items, tools=tools, stream=stream
        )
        return [event async for event in answer][-1].response if stream else answer

    items, tools = [TASK], [{"type": "function", "name": "bash", "parameters": SCHEMA}]
    async with openai.AsyncOpenAI(base_url=env["OPENAI_BASE_URL"], api_key=env["OPENAI_API_KEY"]) as sdk:
        output = (await reply()).output
        items += [*output, {"type": "function_call_output", "call_id": output[-1].call_id, "output": "a.txt"}]
        return (await reply()).output_text


async def with_messages(env, stream):
    async def reply():
        request = {
            "model": "theirs",
            "max_tokens": 99,
            "system": "Be brief.",
            "messages": messages,
            "tools": tools,
        }
        if not stream:
            return await sdk.messages.create(**request)
        async with sdk.messages.stream(**request) as events:
            return await events.get_final_message()

    messages, tools = [TASK], [{"name": "bash", "input_schema": SCHEMA}]
    async with anthropic.AsyncAnthropic(
        base_url=env["ANTHROPIC_BASE_URL"], api_key=env["ANTHROPIC_API_KEY"]
    ) as sdk:
        blocks = (await reply()).content
        result = {"type": "tool_result", "tool_use_id": blocks[-1].id, "content": "a.txt"}
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": [result]}]
        return (await reply()).content[0].text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "agent"), [(CHAT, with_chat), (RESPONSES, with_responses), (MESSAGES, with_messages)]
)
async def test_a_conversation_is_passed_on_metered_and_recorded_once(serving, path, agent, stream):
    server = SERVERS[path]([Say("I will look.", calls=[call("bash", command="ls")]), "There is a.txt."])
    async with serving(server, NAMES[path]) as run:
        assert await agent(run.env, stream) == "There is a.txt."
    assert [request["model"] for request in server.requests] == ["real", "real"]
    sent = server.headers[0]
    expected = (KEY, None) if path == MESSAGES else (None, f"Bearer {KEY}")
    assert (sent["x-api-key"], sent["authorization"]) == expected
    assert KEY not in json.dumps(run.env)
    usage = run.gateway.usage
    assert (usage.input_tokens, usage.output_tokens, usage.calls) == (160, 40, 2)
    assert usage.cost == pytest.approx(0.00024)
    assert run.gateway.warnings == []

    start = AgentStarted(agent="agent", model="real", tools=(), sandbox=None, inputs=())
    events = [*run.gateway.journal.events()]
    record = read_transcript([start, RunStarted(agent="agent", task="?", max_turns=2), *events])
    told = [event.message.content for event in events if event.type == "message_added"]
    assert told == ["Be brief.", "List the files."]
    assert [turn.reply.message.content for turn in record.turns] == ["I will look.", "There is a.txt."]
    assert [(each.request.arguments, each.output) for each in record.calls] == [({"command": "ls"}, "a.txt")]
    assert record.usage == usage
    assert list(run.gateway.journal.tools) == ["bash"]
