"""OpenAI's Responses API. The server stores nothing: each call carries the history and its reasoning."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from roundpen.clients.chat_format import (
    Json,
    kept_for,
    named_schema,
    read_usage,
    with_unique_ids,
)
from roundpen.clients.failures import ServerError
from roundpen.clients.openai_sdk import OpenAIClient, post
from roundpen.clients.thinking import split_thinking
from roundpen.core.client import Reply, Request
from roundpen.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from roundpen.core.text import well_formed

if TYPE_CHECKING:
    from openai import AsyncOpenAI


class ResponsesClient(OpenAIClient):
    """A client for OpenAI's Responses API, or for a server that has the same API.

    The server is asked to store nothing, so each call carries the whole conversation and the model's encrypted
    reasoning. Messages that the model marks as commentary are not part of its answer. Keys and `base_url` work as
    they do for `ChatCompletionsClient`.

    Args:
        model: The server's name for the model, such as "gpt-6.1-sol".
        **options: Any of `ClientOptions`.

    Raises:
        SetupError: An option is wrong, or the server is OpenAI's and there is no key.
    """

    async def _call(self, link: "AsyncOpenAI", request: Request) -> Reply:
        return await ResponsesRoute(self.model_slug, self._sampling, self._extra_body).call(link, request)


@dataclass(frozen=True)
class ResponsesRoute:
    """Calls of one model at /responses. `ChatCompletionsClient` makes them too, for a model that needs it."""

    model: str
    sampling: Json
    extra_body: Json

    async def call(self, link: "AsyncOpenAI", request: Request) -> Reply:
        stream = StreamedResponse(request.on_text)
        response = await post(link, "/responses", self._body(request), stream.add)
        response = stream.completion() if response is None else response
        return read_response(response, request.messages, self._origin)

    @property
    def _origin(self) -> str:
        return f"responses/{self.model}"

    def _body(self, request: Request) -> Json:
        items = [item for message in request.messages for item in _write(message, self._origin)]
        body: Json = {"model": self.model, "input": items, "store": False, **sampling_fields(self.sampling)}
        if request.tools:  # strict, the default here, would make every optional parameter required
            body["tools"] = [{"type": "function", **dict(tool), "strict": False} for tool in request.tools]
        if request.response_format == "json":
            body["text"] = {"format": {"type": "json_object"}}
        elif request.response_format is not None:
            body["text"] = {
                "format": {"type": "json_schema", **named_schema(request.response_format), "strict": False}
            }
        if request.on_text:
            body["stream"] = True
        return body | self.extra_body


def sampling_fields(sampling: Json) -> Json:
    """A client's sampling options, by their names in this API."""
    fields = dict(sampling)
    if "max_tokens" in fields:
        fields["max_output_tokens"] = fields.pop("max_tokens")
    if "reasoning_effort" in fields:
        fields["reasoning"] = {"effort": fields.pop("reasoning_effort")}
    return fields


class StreamedResponse:
    """Puts the events of a stream together into the response that a plain call would have returned."""

    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        self._on_text = on_text
        self._items: list[Json] = []
        self._final: Json = {}
        self._separator = ""

    def add(self, event: Json | None) -> None:
        if event is None:
            return
        match event:
            case {"type": "response.output_text.delta", "delta": piece} if self._on_text:
                self._on_text(self._separator + well_formed(piece))
                self._separator = ""
            case {"type": "response.output_item.done", "item": item}:
                self._items.append(item)  # only here is a reasoning item's encrypted content complete
                self._separator = "\n\n" if item.get("type") == "message" else self._separator
            case {"type": "response.failed", "response": {"error": dict(error)} as response}:
                raise ServerError(error, read_usage(response.get("usage")))
            case {"type": "response.completed" | "response.incomplete" | "response.failed"}:
                self._final.update(event["response"], **({"output": self._items} if self._items else {}))
            case {"type": "error"} | {"error": dict()}:
                raise ServerError(event.get("error") or event)

    def completion(self) -> Json:
        if not self._final:
            raise ConnectionError("the stream ended before the reply did")
        return self._final


def _write(message: Message, origin: str) -> Iterator[Json]:
    if isinstance(message, AssistantMessage):
        yield from _write_assistant(message, message.provider_data.get(origin, []))
    elif isinstance(message, ToolMessage):
        yield {"type": "function_call_output", "call_id": message.call_id, "output": message.content}
    elif isinstance(message, UserMessage) and message.images:
        images = [{"type": "input_image", "image_url": i.data_url, "detail": "auto"} for i in message.images]
        yield {"role": "user", "content": [{"type": "input_text", "text": message.content}, *images]}
    else:
        yield {"role": message.role, "content": message.content}


def _write_assistant(message: AssistantMessage, items: list[Json]) -> Iterator[Json]:
    """The items as they came, unless the message was edited since. A call's id and arguments are ours."""
    calls = [
        {
            "type": "function_call",
            "call_id": call.id,
            "name": call.name,
            "arguments": json.dumps(call.arguments, ensure_ascii=False),
        }
        for call in message.tool_calls
    ]
    if items and _text(items) == message.content and len(_of_type(items, "function_call")) == len(calls):
        yield from (item | calls.pop(0) if item.get("type") == "function_call" else item for item in items)
        return
    if message.content or not calls:
        yield {"role": "assistant", "content": message.content}
    yield from calls


def read_response(response: Any, history: Sequence[Message], origin: str) -> Reply:
    usage = read_usage(response.get("usage") if isinstance(response, dict) else None)
    if not isinstance(response, dict) or response.get("error") or "output" not in response:
        error = response.get("error") if isinstance(response, dict) else None
        raise ServerError(error or f"the response holds no output: {response}", usage)
    items = list(response["output"] or ())
    calls = [
        ToolCall.parse(item.get("name") or "unknown", item.get("arguments"), id=item.get("call_id") or "")
        for item in _of_type(items, "function_call")
    ]
    tagged, content = split_thinking(_text(items))
    thoughts = [
        p.get("text", "")
        for i in _of_type(items, "reasoning")
        for p in i.get("summary") or i.get("content") or ()
    ]
    while items and items[-1].get("type") == "reasoning":  # refused as input without the item that it led to
        items.pop()
    message = AssistantMessage(
        content=content,
        tool_calls=with_unique_ids(calls, history),
        reasoning="\n\n".join(thoughts) or tagged,
        provider_data=kept_for(origin, items),
    )
    reason = (response.get("incomplete_details") or {}).get("reason")
    if reason == "content_filter" or _of_type(_parts(items), "refusal"):
        reason = "content_filter"
    elif response.get("status") == "incomplete":
        reason = reason or "length"
    elif (reason := response.get("status") or "completed") == "completed" and content and not _answers(items):
        reason = "tool_calls"  # commentary leads up to a call, and is never the answer
    return Reply(message=message, usage=usage, finish_reason=reason)


def _of_type(items: list[Json], kind: str) -> list[Json]:
    return [item for item in items if item.get("type") == kind]


def _parts(items: list[Json]) -> list[Json]:
    return [part for item in _of_type(items, "message") for part in item.get("content") or ()]


def _answers(items: list[Json]) -> list[Json]:
    return [item for item in _of_type(items, "message") if item.get("phase") != "commentary"]


def _text(items: list[Json]) -> str:
    """The answer, or else the commentary, with a blank line between messages."""
    texts = (
        "".join(part.get("text") or part.get("refusal") or "" for part in _parts([item]))
        for item in _answers(items) or items
    )
    return "\n\n".join(filter(None, texts))
