"""OpenAI's Responses."""

import json
from collections.abc import Iterator
from typing import Any, ClassVar

from roundpen.clients.chat_format import Json
from roundpen.clients.responses import StreamedResponse, read_response, sampling_fields
from roundpen.core.client import Reply
from roundpen.core.messages import AssistantMessage, Message, ToolCall
from roundpen.gateway.dialects.base import GREETING, OPENAI_FIELDS, Dialect, Stream, message_of, result_of
from roundpen.gateway.policy import Policy

#: The calls that the agent runs itself. A tool search looks only through the agent's own tools.
CALLS = (
    "function_call",
    "custom_tool_call",
    "shell_call",
    "local_shell_call",
    "apply_patch_call",
    "computer_call",
    "tool_search_call",
)
RESULTS = (*(f"{kind}_output" for kind in CALLS), "tool_search_output")


class Responses(Dialect):
    path = "/responses"
    counting_path = "/responses/input_tokens"
    policy = Policy(
        fields=f"{OPENAI_FIELDS} input instructions include max_output_tokens max_tool_calls text truncation "
        "client_metadata".split(),
        parts={*CALLS, *RESULTS, "message", "reasoning", "reasoning_text", "additional_tools", "refusal"}
        | {"text", "input_text", "output_text", "input_image", "input_file", "computer_screenshot"}
        | {"agent_message", "encrypted_content"},
        tools="function|custom|namespace|shell|local_shell|apply_patch|computer|computer_use_preview|tool_search",
    )
    probe: ClassVar[Json] = {"input": GREETING}

    def with_settings(self, body: Json, settings: Json) -> Json:
        fields = sampling_fields(settings)
        if "reasoning" in fields:
            fields["reasoning"] = (body.get("reasoning") or {}) | fields["reasoning"]
        return body | fields | {"store": False}

    def read_messages(self, body: Json) -> Iterator[Message]:
        if body.get("instructions"):
            yield message_of("system", body["instructions"])
        given = body["input"]
        for item in [{"role": "user", "content": given}] if isinstance(given, str) else given:
            if item.get("type") in CALLS:
                call = _as_function_call(item)
                parsed = ToolCall.parse(call["name"], call.get("arguments"), id=call.get("call_id") or "")
                yield AssistantMessage(tool_calls=(parsed,))
            elif item.get("type") in RESULTS:
                yield result_of(item.get("call_id") or item["id"], item.get("output") or item.get("tools"))
            elif "content" in item and item.get("type") != "reasoning":  # one from another agent has no role
                yield message_of(item.get("role", "user"), item["content"])

    def read_reply(self, reply: Any) -> Reply:
        if isinstance(reply, dict) and reply.get("output"):
            reply = reply | {"output": [_as_function_call(item) for item in reply["output"]]}
        return read_response(reply, (), "")

    def new_stream(self) -> Stream:
        return StreamedResponse(None)


def _as_function_call(item: Json) -> Json:
    """A record has one kind of call, so the others are written as calls of a function."""
    if item.get("type") not in CALLS or item["type"] == "function_call":
        return item
    given = {name: item[name] for name in ("input", "action", "actions", "operation") if item.get(name)}
    arguments = item.get("arguments") or given
    name = item.get("name") or item["type"].removesuffix("_call")
    return item | {"type": "function_call", "name": name, "arguments": json.dumps(arguments)}
