"""What the gateway has to know of an API, and the parts of a conversation that all three write alike."""

import base64
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar, Protocol

from roundpen.clients.chat_format import Json
from roundpen.clients.thinking import split_thinking
from roundpen.core.client import Reply, ToolSpec
from roundpen.core.messages import (
    AssistantMessage,
    Image,
    Message,
    SystemMessage,
    ToolMessage,
    UserMessage,
    image_type,
)
from roundpen.gateway.policy import Policy

#: The fields that the requests of all three APIs may have.
COMMON_FIELDS = "model tools tool_choice temperature top_p top_k metadata cache_control"
#: Those that both of OpenAI's have.
OPENAI_FIELDS = (
    f"{COMMON_FIELDS} parallel_tool_calls stream_options top_logprobs reasoning user safety_identifier "
    "prompt_cache_key prompt_cache_options prompt_cache_retention"
)
#: What the gateway asks when it has to know whether a model answers at all.
GREETING = [{"role": "user", "content": "Reply with the word OK."}]


class Stream(Protocol):
    """Puts the events of a stream together."""

    def add(self, event: Json | None) -> None:
        """Take in an event, or None for [DONE]. Raises `ServerError` for an error."""

    def completion(self) -> Json:
        """Return the reply as a call without a stream gets it. Raises `ConnectionError` if it is not whole."""


class Dialect(ABC):
    """One API.

    Attributes:
        path: Its route that generates, below the base URL.
        counting_path: Its route that counts tokens, if it has one.
        policy: What its requests may hold.
        probe: The smallest request.
    """

    path: ClassVar[str]
    counting_path: ClassVar[str | None] = None
    policy: ClassVar[Policy]
    probe: ClassVar[Json]

    @abstractmethod
    def with_settings(self, body: Json, settings: Json) -> Json:
        """Return a request with the user's sampling settings in place of the agent's, and set up for metering."""

    @abstractmethod
    def read_messages(self, body: Json) -> Iterator[Message]:
        """Read a request's conversation."""

    @abstractmethod
    def read_reply(self, reply: Any) -> Reply:
        """Read a whole reply. Raises `ServerError` if it is an error, or no reply at all."""

    @abstractmethod
    def new_stream(self) -> Stream:
        """Return a collector for one streamed reply."""

    def is_unasked(self, event: Json, body: Json) -> bool:
        """Whether an event is one that `with_settings` asked for, and that the request `body` did not."""
        return False


def read_tools(body: Json) -> Iterator[ToolSpec]:
    """Read a request's tools, with those in a namespace and those that an item of its input adds."""
    for item in as_list(body.get("input")):
        yield from read_tools(item) if isinstance(item, dict) and "tools" in item else ()
    for tool in body.get("tools") or ():
        if tool.get("type") == "namespace":
            yield from read_tools(tool)
            continue
        spec = tool.get("function") or tool
        yield ToolSpec(
            name=spec.get("name") or tool["type"],
            description=spec.get("description") or "",
            parameters=spec.get("parameters") or spec.get("input_schema") or {},
        )


def message_of(role: str, content: Any) -> Message:
    if role == "assistant":
        return AssistantMessage(content=split_thinking(text_of(content))[1])
    if role in ("system", "developer"):
        return SystemMessage(content=text_of(content))
    return UserMessage(content=text_of(content), images=_images_in(content))


def result_of(call_id: str, content: Any, *, is_error: bool = False) -> ToolMessage:
    text, images = text_of(content), _images_in(content)
    return ToolMessage(call_id=call_id, name="", content=text, images=images, is_error=is_error)


def text_of(content: Any) -> str:
    """The text of a message's content. A part that is not text is only named, unless it is a command's output."""

    def read(part: Any) -> str:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                return text
            case {"type": str(kind)}:
                return f"[{kind}]"
        return json.dumps(part)

    return "\n".join(map(read, as_list(content)))


def _images_in(content: Any) -> tuple[Image, ...]:
    images = []
    for part in as_list(content):
        match part:
            case {"image_url": {"url": str(text)} | str(text)} | {"source": {"data": str(text)}}:
                with suppress(ValueError):
                    if media_type := image_type(data := base64.b64decode(text.rpartition(",")[2])):
                        images.append(Image(data=data, media_type=media_type))
    return tuple(images)


def as_list(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [content] if content else []
