"""The conversation, in a form that belongs to no provider."""

import base64
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field

from roundpen.core.record import Record
from roundpen.core.text import well_formed

Text = Annotated[str, AfterValidator(well_formed)]

_SIGNATURES = {"png": rb"\x89PNG", "jpeg": rb"\xff\xd8\xff", "gif": rb"GIF8", "webp": rb"(?s)RIFF....WEBP"}


class Image(Record):
    """A picture, for a message or a tool's result.

    Attributes:
        data: The contents of a PNG, JPEG, GIF or WebP file.
        media_type: Its format, such as "image/png".
        path: Its file in the sandbox, if it has one.
    """

    data: bytes = Field(repr=False)
    media_type: str = "image/png"
    path: Text | None = None

    @property
    def data_url(self) -> str:
        """The picture as a `data:` URL."""
        return f"data:{self.media_type};base64,{base64.b64encode(self.data).decode()}"


def image_type(data: bytes) -> str | None:
    """The media type, if this is a picture of a kind that models take."""
    return next((f"image/{kind}" for kind, start in _SIGNATURES.items() if re.match(start, data)), None)


class ToolCall(Record):
    """One call that a model asked for.

    Attributes:
        name: The tool's name.
        arguments: The arguments, by name.
        id: What ties the call to its result.
        malformed: The arguments as text, if they were not a JSON object. `arguments` is then empty, and the call
            is never run.
        provider_data: What the provider wants back unchanged with this call.
    """

    name: Text
    arguments: dict[str, Any] = Field(default_factory=dict)
    id: str = Field(default_factory=lambda: f"call_{secrets.token_hex(8)}")
    malformed: Text | None = None
    provider_data: dict[str, Any] = Field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, name: str, arguments: object, **fields: Any) -> Self:
        """Make a call from arguments as servers send them.

        Args:
            name: The tool's name.
            arguments: An object, its JSON, that JSON encoded once more, or nothing.
            **fields: Other fields of the call, such as `id`.

        Returns:
            The call. Arguments that cannot be read are in its `malformed`.
        """
        value = arguments
        try:
            while isinstance(value, str) and value.strip():
                value = json.loads(value, strict=False)
            if value is None or value == [] or isinstance(value, str):
                value = {}
            if isinstance(value, dict):
                clean = well_formed(json.dumps(value, ensure_ascii=False, allow_nan=False))
                return cls(name=name, arguments=json.loads(clean), **fields)
        except (ValueError, RecursionError):
            pass
        return cls(name=name, malformed=str(arguments), **fields)


class SystemMessage(Record):
    """Instructions for the model, as `content`."""

    role: Literal["system"] = "system"
    content: Text


class UserMessage(Record):
    """What the user says: text as `content`, and any `images`."""

    role: Literal["user"] = "user"
    content: Text
    images: tuple[Image, ...] = ()


class AssistantMessage(Record):
    """What a model said.

    Attributes:
        content: Its text.
        tool_calls: The calls that it asks for.
        reasoning: Its thinking, for people to read.
        provider_data: What the provider wants back unchanged, such as signed thinking blocks. It is JSON, and only
            the client that wrote it reads it.
    """

    role: Literal["assistant"] = "assistant"
    content: Text = ""
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: Text | None = None
    provider_data: dict[str, Any] = Field(default_factory=dict, repr=False)


class ToolMessage(Record):
    """The result of a tool call.

    Attributes:
        call_id: The `id` of the call.
        name: The tool's name.
        content: The result's text.
        images: The result's pictures.
        is_error: Whether the call failed or was not run.
    """

    role: Literal["tool"] = "tool"
    call_id: str
    name: Text
    content: Text
    images: tuple[Image, ...] = ()
    is_error: bool = False


Message = Annotated[SystemMessage | UserMessage | AssistantMessage | ToolMessage, Field(discriminator="role")]

#: A task, as text or as messages.
Prompt = str | Sequence[Message | Mapping[str, Any]]
