"""One real exchange with a model: it calls a tool, gets the result, and has to repeat it."""

import secrets

from roundpen.clients.replies import judge
from roundpen.clients.text_calls import recover_calls
from roundpen.core.client import ClientAdapter, LLMClient, Reply, Request, ToolSpec
from roundpen.core.errors import ModelError
from roundpen.core.messages import Message, SystemMessage, ToolMessage, UserMessage
from roundpen.core.text import clip, printable
from roundpen.core.usage import Usage

TOOL = ToolSpec(
    name="get_code",
    description="Returns the code of a door.",
    parameters={"type": "object", "properties": {"door": {"type": "string"}}, "required": ["door"]},
)
OPENING = (
    SystemMessage(content="Use the tools that you are given."),
    UserMessage(content='Call get_code for the door "front", then tell me the code.'),
)


async def check_model(client: LLMClient) -> Usage:
    """Make the exchange, and return what it used.

    Raises:
        RoundpenError: The model cannot work as an agent with these settings. The message says what to change.
    """
    code = str(100_000 + secrets.randbelow(900_000))
    async with ClientAdapter(client).connected():
        first = await _ask(client, *OPENING)
        calls = first.message.tool_calls
        if not calls or any(call.name != TOOL.name or "door" not in call.arguments for call in calls):
            raise _failure(client, "made a wrong tool call" if calls else "called no tool", first)
        results = [ToolMessage(call_id=call.id, name=call.name, content=code) for call in calls]
        second = await _ask(client, *OPENING, first.message, *results)
    if code not in second.message.content.replace(",", ""):
        raise _failure(client, "called the tool, but did not repeat its result", second)
    return first.usage + second.usage


async def _ask(client: LLMClient, *messages: Message) -> Reply:
    """The reply is streamed and searched for calls as it is in a run, so that the same faults show."""
    reply = judge(await client.generate(Request(messages, tools=[TOOL], on_text=lambda _: None)), [TOOL])
    if reply.finish_reason == "length":
        raise ModelError("The reply was cut off. Raise --max-tokens, or lower --reasoning-effort.")
    if reply.finish_reason == "content_filter":
        raise ModelError("The provider's content filter stopped a harmless request. Try another model.")
    if not reply.is_complete:
        fault = (
            "could not parse the model's tool call"
            if reply.finish_reason == "bad_call"
            else "ended the reply early"
        )
        reason = printable(clip(reply.finish_detail or reply.finish_reason, 600))
        raise ModelError(f"The server {fault}: {reason}. Try again, or try another model.")
    return reply.model_copy(update={"message": recover_calls(reply.message, [TOOL])})


def _failure(client: LLMClient, fault: str, reply: Reply) -> ModelError:
    text = " ".join(reply.message.content.split())
    quote = f" It said: {clip(text, 200)!r}." if text else ""
    advice = (
        "Try --tool-calling text, or turn on tool calling in the server."
        if ClientAdapter(client).supports("tools")
        else "Try --tool-calling native, or a larger model."
    )
    return ModelError(f"The model {fault}.{quote} {advice}")
