import pytest

from roundpen import ContextOverflowError, Request, ResponsesClient, ToolMessage, UserMessage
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
