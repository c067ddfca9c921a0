import json

import pytest

from roundpen import Agent, ContextOverflowError, Request, ResponsesClient, ToolMessage, UserMessage
from tests.support.model_server import Call, Raw, Say
from tests.support.responses_server import ResponsesServer

HELLO = [UserMessage(content="Hello")]
REASONING = {"reasoning": [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "AA"}]}


@pytest.mark.parametrize(
    ("first", "edit", "kept"),
    [
        (Say(calls=[Call("f", '{"cut', id="")], extra=REASONING), {}, True),
        (Say(finish_reason="length", extra=REASONING), {}, False),
        (Say("Long text", extra=REASONING), {"content": "Edited"}, False),
    ],
)
async def test_the_history_stays_valid_after_a_cut_or_an_edit(first, edit, kept):
    with ResponsesServer([first, "Done"]) as server:
        client = ResponsesClient("m", base_url=server.url, reasoning_effort="low")
        message = (await client.generate(Request(HELLO))).message.model_copy(update=edit)
        results = [ToolMessage(call_id=call.id, name="f", content="Again") for call in message.tool_calls]
        await client.generate(Request([*HELLO, message, *results, *HELLO]))
    body = server.requests[1]
    assert ("rs_1" in str(body), "Long text" in str(body)) == (kept, False)
    assert (body["store"], body["reasoning"]) == (False, {"effort": "low"})


async def test_an_error_event_is_judged_like_any_other_failure():
    event = (
        b'data: {"type": "response.failed", "response": {"error": {"code": "context_length_exceeded"}}}\n\n'
    )
    with ResponsesServer([Raw(event, "text/event-stream")]) as server, pytest.raises(ContextOverflowError):
        await ResponsesClient("m", base_url=server.url, stream=True).generate(Request(HELLO))


def output(*messages):
    """A streamed response with a message for each pair of a phase and a text."""
    events = []
    for phase, text in messages:
        item = {"type": "message", "phase": phase, "content": [{"type": "output_text", "text": text}]}
        events.append({"type": "response.output_text.delta", "delta": text})
        events.append({"type": "response.output_item.done", "item": item})
    events.append({"type": "response.completed", "response": {"status": "completed"}})
    return Raw("".join(f"data: {json.dumps(event)}\n\n" for event in events).encode(), "text/event-stream")


@pytest.mark.parametrize(
    ("phases", "answer"), [(("commentary", "final_answer"), "42"), ((None, None), "Row 1\n\n42")]
)
async def test_messages_do_not_run_together_and_go_back_as_they_came(phases, answer):
    pieces = []
    with ResponsesServer([output(*zip(phases, ["Row 1", "42"], strict=True)), "Done"]) as server:
        client = ResponsesClient("m", base_url=server.url)
        reply = await client.generate(Request(HELLO, on_text=pieces.append))
        await client.generate(Request([*HELLO, reply.message, *HELLO]))
    assert (reply.message.content, reply.finish_reason, "".join(pieces)) == (answer, "stop", "Row 1\n\n42")
    assert tuple(item["phase"] for item in server.requests[1]["input"][1:3]) == phases


async def test_commentary_alone_is_not_the_answer():
    with ResponsesServer([output(("commentary", "I will load the file first.")), "42"]) as server:
        async with Agent(ResponsesClient("m", base_url=server.url), "lead", tools=[]).session() as session:
            assert (await session.run("Go")).answer == "42"


async def test_the_tokens_of_a_failed_response_are_counted():
    failed = {"error": {"code": "server_error"}, "usage": {"input_tokens": 80, "output_tokens": 9000}}
    with ResponsesServer([Raw(json.dumps(failed).encode()), "42"]) as server:
        client = ResponsesClient("m", base_url=server.url, retry_delays=[0], prices={"input": 1, "output": 1})
        reply = await client.generate(Request(HELLO))
    assert (reply.usage.input_tokens, reply.usage.output_tokens, reply.prompt_tokens) == (160, 9020, 80)
    assert reply.usage.cost == pytest.approx(9180e-6)
