"""The Chat Completions format, which LiteLLM and aisuite speak too.

What a provider adds to a message or a call is kept in `provider_data` under the model's name, and goes back
to that model only.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from roundpen.clients.failures import ServerError
from roundpen.clients.replies import is_known_fault, known_reason
from roundpen.clients.thinking import split_thinking
from roundpen.core.client import Reply, Request, ResponseFormat
from roundpen.core.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage
from roundpen.core.text import well_formed
from roundpen.core.usage import Usage

Json = dict[str, Any]

_MESSAGE_FIELDS = {"role", "content", "tool_calls", "refusal", "annotations", "audio", "function_call"}
_CALL_FIELDS = {"id", "type", "function", "index"}
# The text fields that a stream sends in pieces. Any other is sent whole.
_IN_PIECES = {"content", "refusal", "reasoning", "reasoning_content", "arguments", "text", "summary"}


def request_body(request: Request, model: str) -> Json:
    """A request's messages, tools and response format."""
    body: Json = {"messages": [_write(message, model) for message in request.messages]}
    if request.tools:
        body["tools"] = [{"type": "function", "function": dict(tool)} for tool in request.tools]
    if request.response_format == "json":
        body["response_format"] = {"type": "json_object"}
    elif request.response_format is not None:
        body["response_format"] = {
            "type": "json_schema",
            "json_schema": named_schema(request.response_format),
        }
    return body


def named_schema(response_format: ResponseFormat) -> Json:
    if isinstance(response_format, str):
        raise ValueError(
            f"response_format is 'json', a JSON schema or a pydantic model, not {response_format!r}"
        )
    schema = response_format if isinstance(response_format, dict) else response_format.model_json_schema()
    return {"name": re.sub(r"[^A-Za-z0-9_-]", "_", schema.get("title") or "answer")[:64], "schema": schema}


def _write(message: Message, model: str) -> Json:
    written: Json = {"role": message.role, "content": message.content}
    if isinstance(message, UserMessage) and message.images:
        text = [{"type": "text", "text": message.content}] if message.content else []
        written["content"] = [
            *text,
            *({"type": "image_url", "image_url": {"url": i.data_url}} for i in message.images),
        ]
    elif isinstance(message, ToolMessage):
        written["tool_call_id"] = message.call_id
    elif isinstance(message, AssistantMessage):
        written |= message.provider_data.get(model, {})
        if message.tool_calls:
            written["content"] = message.content or None
            written["tool_calls"] = [_write_call(call, model) for call in message.tool_calls]
    return written


def _write_call(call: ToolCall, model: str) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": call.id, "type": "function", "function": function, **call.provider_data.get(model, {})}


def read_completion(completion: Any, request: Request, model: str) -> Reply:
    """The reply in a completion. `request` is what it answers. The finish reason is "" if none was stated."""
    usage = read_usage(completion.get("usage") if isinstance(completion, dict) else None)
    if isinstance(completion, dict) and completion.get("error"):
        raise ServerError(completion["error"], usage)
    try:
        choice = completion["choices"][0]
        reason = _finish_reason(choice)
        raw = dict(choice["message"]) if known_reason(reason) == "stop" else choice.get("message") or {}
    except (LookupError, TypeError, AttributeError):
        raise ServerError(f"the response holds no message: {completion}", usage) from None
    if choice.get("error") or reason == "error":
        raise ServerError(choice.get("error") or "the provider failed in the middle of its reply", usage)
    legacy_call = raw.get("function_call") or {}
    calls = raw.get("tool_calls") or ([{"function": legacy_call}] if legacy_call.get("name") else [])
    tagged, content = split_thinking(_text(raw.get("content")) or raw.get("refusal") or "")
    thoughts = (raw.get("reasoning_content"), raw.get("reasoning"), _thinking(raw.get("content")), tagged)
    message = AssistantMessage(
        content=content,
        tool_calls=with_unique_ids([_read_call(call, model) for call in calls], request.messages),
        reasoning=next((thought for thought in thoughts if thought and isinstance(thought, str)), None),
        provider_data=_extras(raw, _MESSAGE_FIELDS, model),
    )
    return Reply(
        message=message,
        usage=usage,
        finish_reason="content_filter" if raw.get("refusal") else reason,
    )


def _finish_reason(choice: Json) -> str:
    """A gateway passes on the provider's own reason too, which may show a fault that the gateway's hides."""
    native = str(choice.get("native_finish_reason") or "")
    return native if is_known_fault(native) else str(choice.get("finish_reason") or "")


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if part.get("type") == "text")
    return content or ""


def _thinking(content: Any) -> str:
    parts = content if isinstance(content, list) else []
    return "".join(_text(part.get("thinking")) for part in parts)


def _read_call(raw: Json, model: str) -> ToolCall:
    function = raw.get("function") or {}
    return ToolCall.parse(
        function.get("name") or "unknown",
        function.get("arguments"),
        id=well_formed(str(raw.get("id") or "")),
        provider_data=_extras(raw, _CALL_FIELDS, model),
    )


def _extras(raw: Json, known: set[str], model: str) -> Json:
    return kept_for(
        model, {name: value for name, value in raw.items() if name not in known and value is not None}
    )


def kept_for(model: str, data: Any) -> Json:
    """`data` as `provider_data`, fit to be stored and sent again."""
    return {model: json.loads(well_formed(json.dumps(data, ensure_ascii=False)))} if data else {}


def with_unique_ids(calls: Sequence[ToolCall], history: Sequence[Message]) -> tuple[ToolCall, ...]:
    """Some servers give no ids, and some number each turn's calls from 0."""
    taken = {"", *(message.call_id for message in history if isinstance(message, ToolMessage))}
    unique = []
    for call in calls:
        fresh = ToolCall(**{k: v for k, v in call if k != "id"}) if call.id in taken else call
        taken.add(fresh.id)
        unique.append(fresh)
    return tuple(unique)


def read_usage(usage: Mapping[str, Any] | None) -> Usage:
    """Usage in any provider's words. Cached and reasoning tokens are counted once, within the totals."""

    def count(*paths: str) -> int:
        for path in paths:
            value: Any = usage
            for key in path.split("."):
                value = value.get(key) if isinstance(value, Mapping) else None
            if isinstance(value, int | float) and value > 0:
                return int(value)
        return 0

    read_apart, written_apart = count("cache_read_input_tokens"), count("cache_creation_input_tokens")
    cached = read_apart or count(
        "prompt_tokens_details.cached_tokens",
        "input_tokens_details.cached_tokens",
        "prompt_cache_hit_tokens",
        "cached_tokens",
        "num_cached_tokens",
    )
    written = written_apart or count(
        "prompt_tokens_details.cache_write_tokens", "input_tokens_details.cache_write_tokens"
    )
    # Anthropic's own count leaves the cache out, and so do some gateways to it.
    read = count("prompt_tokens") or count("input_tokens") + read_apart + written_apart
    read += cached + written if read < cached + written else 0
    reasoning = count(
        "completion_tokens_details.reasoning_tokens",
        "output_tokens_details.reasoning_tokens",
        "reasoning_tokens",
    )
    output = count("completion_tokens", "output_tokens")
    uncounted = count("total_tokens") - read - output if read else 0
    if uncounted == read_apart + written_apart != reasoning:
        read += uncounted
    elif uncounted > 0:  # xAI and Google leave thinking out of the output, and Google does not itemise it
        output, reasoning = output + uncounted, max(reasoning, uncounted)
    return Usage(
        input_tokens=read,
        cached_tokens=cached,
        cache_write_tokens=written,
        output_tokens=output,
        reasoning_tokens=reasoning,
        calls=1,
        cost=_billed(usage or {}),
    )


def _billed(usage: Mapping[str, Any]) -> float | None:
    """With the user's own key for the provider, OpenRouter's `cost` is only its fee."""
    parts: list[Any] = [usage.get("cost")]
    if usage.get("is_byok"):
        parts.append((usage.get("cost_details") or {}).get("upstream_inference_cost"))
    return sum(parts) if all(isinstance(part, int | float) and part >= 0 for part in parts) else None


class StreamedCompletion:
    """Puts the chunks of a stream together into the completion that a plain call would have returned."""

    def __init__(self, on_text: Callable[[str], None] | None) -> None:
        self._on_text = on_text
        self._message: Json = {}
        self._calls: list[Json] = []
        self._usage: Json | None = None
        self._finish_reason: str | None = None

    def add(self, chunk: Json | None) -> None:
        """Take in a chunk, or None for the [DONE] that ends a stream."""
        if chunk is None:
            self._finish_reason = self._finish_reason or ""
            return
        self._usage = chunk.get("usage") or (chunk.get("x_groq") or {}).get("usage") or self._usage
        choice = (chunk.get("choices") or [{}])[0]
        if error := chunk.get("error") or choice.get("error"):
            raise ServerError(error, read_usage(self._usage))
        if choice.get("finish_reason") and not is_known_fault(self._finish_reason or ""):
            self._finish_reason = _finish_reason(choice)
        delta = dict(choice.get("delta") or {})
        for call in delta.pop("tool_calls", None) or ():
            _merge(self._call_for(call), call)
        if thinking := _thinking(delta.get("content")):
            _merge(self._message, {"content_thinking": [thinking]})
        delta["content"] = _text(delta.get("content"))
        _merge(self._message, delta)
        if delta["content"] and self._on_text:
            self._on_text(well_formed(delta["content"]))

    def _call_for(self, piece: Json) -> Json:
        """A piece belongs to the last call with its index, unless it brings a new id and name."""
        call = next((c for c in reversed(self._calls) if c.get("index") == piece.get("index")), None)
        named = (piece.get("function") or {}).get("name")
        if call is None or (
            named and (piece.get("index") is None or piece.get("id") not in (None, "", call.get("id")))
        ):
            call = {}
            self._calls.append(call)
        return call

    def completion(self) -> Json:
        if self._finish_reason is None:
            raise ConnectionError("the stream ended before the reply did")
        message = _joined({**self._message, "tool_calls": self._calls})
        if thinking := message.pop("content_thinking", None):
            parts = [{"type": "thinking", "thinking": "".join(thinking)}]
            message["content"] = [*parts, {"type": "text", "text": message.get("content")}]
        return {"choices": [{"message": message, "finish_reason": self._finish_reason}], "usage": self._usage}


class _Pieces(list[str]):
    """A text that is still arriving. Adding to a string in a dict would copy it for every piece."""


def _merge(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        if isinstance(value, str) and name in _IN_PIECES:
            whole.setdefault(name, _Pieces()).append(value)
        elif isinstance(value, dict) and name != "arguments":
            _merge(whole.setdefault(name, {}), value)
        elif isinstance(value, list):
            items = whole.setdefault(name, [])
            for item in value:
                if not isinstance(item, dict):
                    items.append(item)
                    continue
                if not (items and _continues(items[-1], item)):
                    items.append({})
                _merge(items[-1], item)
        elif value not in (None, ""):
            whole[name] = value


def _continues(last: Json, item: Json) -> bool:
    """OpenRouter streams a reasoning block as many items with one index."""
    return (
        "index" in item and "data" not in item and all(last.get(k) == item.get(k) for k in ("index", "type"))
    )


def _joined(value: Any) -> Any:
    if isinstance(value, _Pieces):
        # A server that cuts text by UTF-16 units may split a character over two pieces.
        return "".join(value).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {name: _joined(item) for name, item in value.items()}
    return [_joined(item) for item in value] if isinstance(value, list) else value
