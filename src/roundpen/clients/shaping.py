"""Shaping a request into what a server takes. Only the request changes: the history stays as it is.

A client starts with the rules that its model is known to have. When a server refuses a request, the refusal
may show another rule, which the client then keeps for all later calls.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from roundpen.clients.failures import Failure
from roundpen.clients.images import ImageLimits, images_in
from roundpen.clients.schemas import portable
from roundpen.clients.text_calls import as_text_request
from roundpen.core.client import Request
from roundpen.core.messages import (
    AssistantMessage,
    Image,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)

#: What the assistant is made to say between tool results and a user message, where roles must alternate.
ACKNOWLEDGEMENT = "I have read the results."
#: The key in `provider_data` for the digest of all that was sent before a message with signed thinking.
PREFIX_KEY = "roundpen.prefix"

_IMAGE_COUNTS = {"groq": 3, "mistral_ai": 8}
_MISTRAL = re.compile(r"(?:mi|mini|magi|dev|code)stral|[mp]ixtral")
_CLAUDE_VERSION = re.compile(r"claude-[a-z]+-(\d+)(?:[-.](\d{1,2})(?!\d))?")
_ROLE_ORDER = re.compile(
    r"\broles?\b|alternat|consecutive|successive|\buser\W? (?:message|turn)", re.IGNORECASE
)
_CALL_ID = re.compile(r"tool.call.ids? .*(?:length|alphanumeric)", re.IGNORECASE)
_STALE_THINKING = re.compile(r"invalid\W+signature\W+in\W+thinking", re.IGNORECASE)
# Google's documented stand-in for the signature of a call that Gemini did not make itself.
_NO_SIGNATURE = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What the server of one model demands of a request."""

    model: str
    images: ImageLimits = field(default_factory=ImageLimits)
    #: A user message may follow neither a tool result nor another user message.
    roles_alternate: bool = False
    #: A call's id must be nine letters or digits.
    short_call_ids: bool = False
    #: The first call of each reply must have a thought signature.
    calls_are_signed: bool = False
    #: A thinking block is valid only while all that came before it is unchanged.
    thinking_is_bound: bool = False
    #: Digests of the thinking that the server has refused all the same.
    refused_thinking: frozenset[str] = frozenset()

    @classmethod
    def known(cls, model: str, provider: str) -> Self:
        name = model.lower()
        is_mistral = provider == "mistral_ai" or _MISTRAL.search(name) is not None
        claude = _CLAUDE_VERSION.search(name)
        return cls(
            model=model,
            images=ImageLimits(count=_IMAGE_COUNTS.get(provider, ImageLimits.count)),
            roles_alternate=is_mistral,
            short_call_ids=is_mistral,
            calls_are_signed=provider == "gcp.gemini",
            thinking_is_bound=claude is not None and (int(claude[1]), int(claude[2] or 0)) >= (5, 1),
        )

    def after(self, failure: Failure, sent: Request) -> Self:
        """These rules, with any other that the server's refusal of `sent` shows."""
        # llama.cpp refuses with 500 and 501. A higher status is an outage, whatever its words are.
        if failure.network or failure.status == 429 or (failure.status or 0) > 501:
            return self
        if _STALE_THINKING.search(failure.message):
            if not self.thinking_is_bound:
                return replace(self, thinking_is_bound=True)
            refused = filter(None, map(self._signed_thinking, sent.messages))
            return replace(self, refused_thinking=self.refused_thinking.union(map(_digest, refused)))
        if (images := self.images.after(failure, sent.messages)) != self.images:
            return replace(self, images=images)
        if failure.overflow:
            return self
        if "thought_signature" in failure.message:
            return replace(self, calls_are_signed=True)
        if _CALL_ID.search(failure.message):
            return replace(self, short_call_ids=True)
        if _ROLE_ORDER.search(failure.message) and _alternating(sent.messages) != list(sent.messages):
            return replace(self, roles_alternate=True)
        return self

    def shape(self, request: Request, *, native_tools: bool, vision: bool) -> Request:
        """The request as it is to be sent. This may scale images, so call it in a thread if there are any."""
        limits = self.images if vision else ImageLimits(count=0)
        tools = [portable(tool) for tool in request.tools]
        request = replace(request, messages=limits.apply(request.messages), tools=tools)
        if not native_tools:
            request = as_text_request(request)
        messages = list(_lift_images(request.messages))
        if self.roles_alternate:
            messages = _alternating(messages)
        if self.short_call_ids:
            messages = list(map(_with_short_ids, messages))
        if self.calls_are_signed:
            messages = list(map(self._with_signed_call, messages))
        request = replace(request, messages=messages)
        if self.thinking_is_bound:
            request = replace(request, messages=list(self._without_stale_thinking(request)))
        return request

    def with_prefix(self, message: AssistantMessage, sent: Request) -> AssistantMessage:
        """Note in a reply with signed thinking what it followed, so that any client can tell when it is stale."""
        if not self._signed_thinking(message):
            return message
        *_, prefix = _prefixes(sent)
        return message.model_copy(update={"provider_data": message.provider_data | {PREFIX_KEY: prefix}})

    def _without_stale_thinking(self, request: Request) -> Iterator[Message]:
        for message, prefix in zip(request.messages, _prefixes(request), strict=False):
            if isinstance(message, AssistantMessage) and (thinking := self._signed_thinking(message)):
                has_moved = message.provider_data.get(PREFIX_KEY, prefix) != prefix
                if has_moved or (self.refused_thinking and _digest(thinking) in self.refused_thinking):
                    yield message.model_copy(update={"provider_data": {}})
                    continue
            yield message

    def _signed_thinking(self, message: Message) -> Any:
        """Claude's thinking blocks, under LiteLLM's name for them or OpenRouter's."""
        data = message.provider_data.get(self.model) if isinstance(message, AssistantMessage) else None
        if not isinstance(data, dict):
            return None
        is_claude = self.thinking_is_bound or "claude" in self.model.lower()
        return data.get("thinking_blocks") or (is_claude and data.get("reasoning_details"))

    def _with_signed_call(self, message: Message) -> Message:
        if not isinstance(message, AssistantMessage) or not message.tool_calls:
            return message
        first, *others = message.tool_calls
        if self.model in first.provider_data:
            return message
        first = first.model_copy(update={"provider_data": {self.model: _NO_SIGNATURE}})
        return message.model_copy(update={"tool_calls": (first, *others)})


def mark_for_cache(messages: list[dict[str, Any]], *, on_messages: bool) -> None:
    """Mark the system prompt and the end of the history, since Claude caches a prompt only up to a mark.

    `messages` are in the Chat Completions format. A mark goes on the last part of the content. With
    `on_messages` it goes on the message itself where the content is plain text, as LiteLLM expects.
    """
    system = [message for message in messages[:-1][:1] if message["role"] == "system"]
    last = next(([message] for message in reversed(messages[len(system) :]) if message["content"]), [])
    for message in (*system, *last):
        if isinstance(message["content"], str) and message["content"] and not on_messages:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if message["content"]:
            marked = message if isinstance(message["content"], str) else message["content"][-1]
            marked["cache_control"] = {"type": "ephemeral"}


def _lift_images(messages: Iterable[Message]) -> Iterator[Message]:
    """Only a user message may hold images, and it may not come between the results of one turn."""
    held: tuple[Image, ...] = ()
    for message in (*messages, None):
        if isinstance(message, ToolMessage):
            held += message.images
            yield message.model_copy(update={"images": ()}) if message.images else message
            continue
        if held:
            yield UserMessage(content="The images from the results above:", images=held)
            held = ()
        if message is not None:
            yield message


def _alternating(messages: Iterable[Message]) -> list[Message]:
    """Join neighbours of one role, and let the assistant speak between tool results and the user."""
    result: list[Message] = []
    for message in messages:
        last = result[-1] if result else None
        if isinstance(message, SystemMessage) and last and last.role != "system":
            message = UserMessage(content=message.content)
        if last and last.role == message.role != "tool":
            joined: dict[str, Any] = {"content": f"{last.content}\n\n{message.content}"}
            if images := images_in([last, message]):
                joined["images"] = tuple(images)
            result[-1] = message.model_copy(update=joined)
        elif isinstance(last, ToolMessage) and isinstance(message, UserMessage):
            result += [AssistantMessage(content=ACKNOWLEDGEMENT), message]
        else:
            result.append(message)
    return result


def _with_short_ids(message: Message) -> Message:
    def short(id: str) -> str:
        return id if re.fullmatch(r"[A-Za-z0-9]{9}", id) else _digest(id)[:9]

    if isinstance(message, ToolMessage):
        return message.model_copy(update={"call_id": short(message.call_id)})
    if isinstance(message, AssistantMessage):
        calls = tuple(call.model_copy(update={"id": short(call.id)}) for call in message.tool_calls)
        return message.model_copy(update={"tool_calls": calls})
    return message


def _prefixes(request: Request) -> Iterator[str]:
    """A digest of all that comes before each message, and last one of the whole request. Thinking is left out."""
    running = hashlib.sha256(json.dumps([dict(tool) for tool in request.tools]).encode())
    for message in request.messages:
        yield running.hexdigest()
        calls: Sequence[ToolCall] = message.tool_calls if isinstance(message, AssistantMessage) else ()
        said = [message.role, message.content, [(call.id, call.name, call.arguments) for call in calls]]
        running.update(json.dumps(said).encode())
        for image in images_in([message]):
            running.update(image.data)
    yield running.hexdigest()


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
