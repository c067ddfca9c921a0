"""Anthropic's Messages."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, ClassVar

from roundpen.clients.chat_format import Json, read_usage
from roundpen.clients.failures import ServerError
from roundpen.core.client import Reply
from roundpen.core.messages import AssistantMessage, Message, ToolCall
from roundpen.gateway.dialects.base import (
    COMMON_FIELDS,
    GREETING,
    Dialect,
    Stream,
    as_list,
    message_of,
    result_of,
    text_of,
)
from roundpen.gateway.policy import Policy

NOT_SPOKEN = ("tool_use", "tool_result", "thinking", "redacted_thinking")
#: The field of a block that each field of a delta adds to.
DELTAS = {"text": "text", "thinking": "thinking", "partial_json": "input"}


class Messages(Dialect):
    path = "/messages"
    counting_path = "/messages/count_tokens"
    policy = Policy(
        fields=f"{COMMON_FIELDS} messages system max_tokens stop_sequences thinking output_config output_format "
        "context_management".split(),
        parts={
            *NOT_SPOKEN,
            "text",
            "image",
            "document",
            "search_result",
            "tool_reference",
            "tool_addition",
            "tool_removal",
            "tool_definition",
            "base64",
            "content",
        },
        tools=r"custom|(bash|text_editor|computer|memory)_\d+",
    )
    probe: ClassVar[Json] = {"messages": GREETING, "max_tokens": 4096}

    def with_settings(self, body: Json, settings: Json) -> Json:
        body = body | settings
        if effort := body.pop("reasoning_effort", None):
            # A message can set the effort too, from there on.
            body["messages"] = [
                _with_effort(each, effort) if each.get("output_config") else each for each in body["messages"]
            ]
            body = _with_effort(body, effort)
        return body

    def read_messages(self, body: Json) -> Iterator[Message]:
        yield from (message_of("system", block) for block in as_list(body.get("system")))
        for message in body["messages"]:
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            for block in _of_type(blocks, "tool_result"):
                is_error = bool(block.get("is_error"))
                yield result_of(block["tool_use_id"], block.get("content"), is_error=is_error)
            if spoken := [block for block in blocks if block["type"] not in NOT_SPOKEN]:
                yield message_of(message["role"], spoken)
            yield from (AssistantMessage(tool_calls=(call,)) for call in _calls(blocks))

    def read_reply(self, reply: Any) -> Reply:
        match reply:
            case {"content": list(blocks)}:
                thoughts = [block["thinking"] for block in _of_type(blocks, "thinking")]
                message = AssistantMessage(
                    content=text_of(_of_type(blocks, "text")),
                    tool_calls=_calls(blocks),
                    reasoning="\n\n".join(thoughts) or None,
                )
                usage = read_usage(reply.get("usage"))
                return Reply(message=message, usage=usage, finish_reason=reply.get("stop_reason") or "")
            case {"error": error}:
                raise ServerError(error)
        raise ServerError(f"the response holds no message: {reply}")

    def new_stream(self) -> Stream:
        return StreamedMessage()


class StreamedMessage:
    """Puts the events of a stream together into the message that a plain call would have returned."""

    def __init__(self) -> None:
        self._blocks: dict[int, Json] = {}
        self._pieces: dict[tuple[int, str], list[str]] = defaultdict(list)
        self._usage: Json = {}
        self._stop_reason: str | None = None

    def add(self, event: Json | None) -> None:
        match event:
            case {"type": "message_start", "message": message}:
                self._usage = dict(message.get("usage") or {})
            case {"type": "content_block_start", "index": index, "content_block": block}:
                self._blocks[index] = dict(block)
            case {"type": "content_block_delta", "index": index, "delta": delta}:
                for name in delta.keys() & DELTAS.keys():
                    self._pieces[index, DELTAS[name]].append(delta[name])
            case {"type": "message_delta", "delta": delta} if event:
                self._stop_reason = delta.get("stop_reason") or ""
                self._usage |= {name: count for name, count in (event.get("usage") or {}).items() if count}
            case {"error": error}:
                raise ServerError(error, read_usage(self._usage))

    def completion(self) -> Json:
        if self._stop_reason is None:
            raise ConnectionError("the stream ended before the reply did")
        for (index, name), pieces in self._pieces.items():
            self._blocks[index][name] = "".join(pieces)
        return {"content": [*self._blocks.values()], "stop_reason": self._stop_reason, "usage": self._usage}


def _with_effort(fields: Json, effort: str) -> Json:
    return fields | {"output_config": (fields.get("output_config") or {}) | {"effort": effort}}


def _calls(blocks: list[Json]) -> tuple[ToolCall, ...]:
    uses = _of_type(blocks, "tool_use")
    return tuple(ToolCall.parse(use["name"], use.get("input"), id=use["id"]) for use in uses)


def _of_type(blocks: list[Json], kind: str) -> list[Json]:
    return [block for block in blocks if block["type"] == kind]
