"""What Roundpen asks of a model client."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, Protocol

from pydantic import BaseModel, Field

from roundpen.core.messages import AssistantMessage, Message, Text
from roundpen.core.record import Record
from roundpen.core.usage import Usage

#: Any JSON object, JSON that fits a schema, or JSON that fits a pydantic model.
ResponseFormat = Literal["json"] | dict[str, Any] | type[BaseModel]


class ToolSpec(Record):
    """A tool as a model sees it. `parameters` is a JSON schema."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One model call. A client that streams gives `on_text` each piece of the answer as it arrives."""

    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[ToolSpec] = ()
    response_format: ResponseFormat | None = None
    on_text: Callable[[str], None] | None = None


class Reply(Record):
    """A model's answer.

    `finish_reason` is "stop" or "tool_calls" for a complete reply, "length" for one that was cut off,
    "content_filter" for one that the provider stopped, and "bad_call" where the provider could not parse the
    model's call. Any other value is the provider's own word, and the reply then counts as incomplete.
    """

    message: AssistantMessage
    usage: Usage = Field(default_factory=lambda: Usage(calls=1))
    finish_reason: str = "stop"
    latency: float | None = None
    #: The `model_slug` of the client that gave the reply. A client that wraps several passes it on.
    model: str | None = None
    #: The service that was called, such as "openai" or "gcp.gemini".
    provider: str | None = None
    #: The provider's explanation of a reply that was filtered or held a bad call.
    finish_detail: Text | None = None

    @property
    def is_complete(self) -> bool:
        return self.finish_reason in ("stop", "tool_calls")

    @property
    def prompt_tokens(self) -> int:
        """The size of the request. `usage` can cover several calls with it, as it does after a fallback."""
        return max(self.usage.input_tokens, self.usage.cached_tokens) // max(self.usage.calls, 1)


class LLMClient(Protocol):
    """A model. One client serves any number of sessions at once.

    `generate` raises `ContextOverflowError` when the request is too large. A client may also have
    `supports_tools`, `supports_images` and `supports_streaming`; where it has not, each counts as true.
    It may have `describe()`, which returns its settings as a dict of JSON values, with no keys in it.
    """

    @property
    def model_slug(self) -> str: ...

    @property
    def context_window(self) -> int: ...

    async def generate(self, request: Request) -> Reply: ...


def connection_of(client: LLMClient) -> AbstractAsyncContextManager[object]:
    """Keeps a client's connections open between calls, if it has any."""
    return (getattr(client, "connected", None) or nullcontext)()
