"""What Roundpen asks of a model client."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, SupportsInt

from pydantic import BaseModel, Field

from roundpen.core.errors import SetupError
from roundpen.core.messages import AssistantMessage, Message, Text
from roundpen.core.record import Record
from roundpen.core.usage import Usage

#: Any JSON object, JSON that fits a schema, or JSON that fits a pydantic model.
ResponseFormat = Literal["json"] | dict[str, Any] | type[BaseModel]


class ToolSpec(Record):
    """A tool as a model sees it.

    Attributes:
        name: The tool's name.
        description: What it is for.
        parameters: A JSON schema of its arguments.
    """

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One model call.

    Args:
        messages: The conversation so far.
        tools: The tools that the model may call.
        response_format: "json", a JSON schema or a pydantic model, to have the model answer in JSON.
        on_text: A function that gets each piece of the answer as it arrives, if the client streams.
    """

    messages: Sequence[Message]
    _: KW_ONLY
    tools: Sequence[ToolSpec] = ()
    response_format: ResponseFormat | None = None
    on_text: Callable[[str], None] | None = None


class Reply(Record):
    """A model's answer to one call.

    Attributes:
        message: What it said.
        usage: The tokens and cost of the call.
        finish_reason: "stop" or "tool_calls" for a complete reply, "length" for one that was cut off,
            "content_filter" for one that the provider stopped, and "bad_call" for a call that could not be read.
            Any other value is the provider's own word, and the reply then counts as incomplete.
        latency: Seconds that the call took, including retries.
        model: The `model_slug` of the client that gave the reply. A client that wraps several passes it on.
        provider: The service that was called, such as "openai" or "gcp.gemini".
        finish_detail: The provider's explanation of a reply that was filtered or held a bad call.
    """

    message: AssistantMessage
    usage: Usage = Field(default_factory=lambda: Usage(calls=1))
    finish_reason: str = "stop"
    latency: float | None = None
    model: str | None = None
    provider: str | None = None
    finish_detail: Text | None = None

    @property
    def is_complete(self) -> bool:
        return self.finish_reason in ("stop", "tool_calls")

    @property
    def prompt_tokens(self) -> int:
        """The size of the request. `usage` can cover several calls with it, as it does after a fallback."""
        return max(self.usage.input_tokens, self.usage.cached_tokens) // max(self.usage.calls, 1)


class LLMClient(Protocol):
    """A connection to a model. Any object with these members is one, and serves any number of sessions at once.

    A client may also have these members:

    - `supports_tools`, `supports_images` and `supports_streaming`. A missing one counts as true.
    - `connected()`, an async context manager that keeps connections open while a session runs.
    - `describe()`, which returns its settings as a dict of JSON values, with no keys in it.

    Attributes:
        model_slug: The model's name.
        context_window: How many tokens the model can read.
    """

    if TYPE_CHECKING:  # a real property here would keep a subclass from setting the attribute

        @property
        def model_slug(self) -> str: ...

        @property
        def context_window(self) -> int: ...

    async def generate(self, request: Request) -> Reply:
        """Call the model once.

        Args:
            request: The messages and the tools.

        Returns:
            The model's reply.

        Raises:
            ContextOverflowError: The request is too large. An agent then shortens it, and calls again.
            ModelError: The call failed.
        """
        ...


@dataclass(frozen=True)
class ClientAdapter:
    """Reads a client's optional members. A user's client may lack them, or use their names for something else."""

    client: LLMClient

    def check_window(self) -> None:
        """Call this once the client is connected, since it may learn its window from its server."""
        window = getattr(self.client, "context_window", None)
        if not (isinstance(window, SupportsInt) and int(window) > 0):
            raise SetupError(f"{type(self.client).__name__} needs a context_window: its model's, in tokens.")

    def supports(self, feature: Literal["tools", "images", "streaming"]) -> bool:
        return bool(getattr(self.client, f"supports_{feature}", True))

    def connected(self) -> AbstractAsyncContextManager[object]:
        return self._optional("connected", AbstractAsyncContextManager) or nullcontext()

    def describe(self) -> dict[str, Any] | None:
        description: dict[str, Any] | None = self._optional("describe", dict)
        return description

    def secrets(self) -> list[str]:
        return self._optional("_secrets_to_redact", list) or []

    async def generate(self, request: Request) -> Reply:
        """The client's reply, which counts as at least one call and names its model."""
        reply: object = await self.client.generate(request)
        if not isinstance(reply, Reply):
            raise SetupError(
                f"{type(self.client).__name__}.generate returned a {type(reply).__name__}. It must return a Reply, "
                "such as Reply(message=AssistantMessage(content=text))."
            )
        usage = reply.usage if reply.usage.calls else reply.usage.model_copy(update={"calls": 1})
        model = reply.model or getattr(self.client, "model_slug", None)
        return reply.model_copy(update={"usage": usage, "model": model})

    def _optional(self, name: str, kind: type) -> Any:
        """What the method of this name returns, if it takes no arguments and returns that kind of thing."""
        method = getattr(self.client, name, None)
        if not callable(method) or inspect.iscoroutinefunction(method):
            return None
        try:
            inspect.signature(method).bind()
        except TypeError:
            return None
        return value if isinstance(value := method(), kind) else None
