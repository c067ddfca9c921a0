"""OpenAI's Chat Completions."""

from collections.abc import Iterator
from typing import Any, ClassVar

from roundpen.clients.chat_format import Json, StreamedCompletion, read_completion
from roundpen.core.client import Reply, Request
from roundpen.core.messages import AssistantMessage, Message, ToolCall
from roundpen.gateway.dialects.base import GREETING, OPENAI_FIELDS, Dialect, Stream, message_of, result_of
from roundpen.gateway.policy import Policy

LIMITS = ("max_tokens", "max_completion_tokens")


class ChatCompletions(Dialect):
    path = "/chat/completions"
    policy = Policy(
        fields=f"{OPENAI_FIELDS} messages functions function_call max_tokens max_completion_tokens stop seed "
        "frequency_penalty presence_penalty repetition_penalty min_p logit_bias logprobs prediction "
        "response_format reasoning_effort thinking verbosity".split(),
        parts={"text", "refusal", "thinking", "redacted_thinking", "image_url", "file"},
        tools="function",
    )
    probe: ClassVar[Json] = {"messages": GREETING}

    def with_settings(self, body: Json, settings: Json) -> Json:
        if settings.keys() & LIMITS:
            body = {name: value for name, value in body.items() if name not in LIMITS}
        return body | settings | ({"stream_options": {"include_usage": True}} if body.get("stream") else {})

    def is_unasked(self, event: Json, body: Json) -> bool:
        is_asked = (body.get("stream_options") or {}).get("include_usage")
        return bool(event.get("usage")) and not (event.get("choices") or is_asked)

    def read_messages(self, body: Json) -> Iterator[Message]:
        for message in body["messages"]:
            if message["role"] == "tool":
                yield result_of(message.get("tool_call_id") or "", message.get("content"))
                continue
            yield message_of(message["role"], message.get("content"))
            for call in message.get("tool_calls") or ():
                name, arguments = call["function"]["name"], call["function"].get("arguments")
                yield AssistantMessage(tool_calls=(ToolCall.parse(name, arguments, id=call.get("id") or ""),))

    def read_reply(self, reply: Any) -> Reply:
        return read_completion(reply, Request(()), "")

    def new_stream(self) -> Stream:
        return StreamedCompletion(None)
